"""Fetching a large file over several connections at once.

The pieces are written in order, so what is on disk is always the start of the file, and an
interrupted download continues from its length. The client's own Xet transfer would start again.
"""

import threading
from collections import deque
from contextlib import suppress
from itertools import islice
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import BinaryIO

import httpx2
from huggingface_hub.utils import http_stream_backoff  # type: ignore[attr-defined]

from localspec.models.hub.repository import TIMEOUT_SECONDS, HubFile, range_headers
from localspec.reporting import Advance

_STREAMS = 8
PIECE_BYTES = 16 * 2**20  # Each is one request, and the Hub limits their rate.
_FRAME_SECONDS = 0.1
_PAUSES = (0, 0.25, 0.5, 1)  # seconds before each try in a row that brings nothing


def append_pieces(file: HubFile, content: BinaryIO, advance: Advance) -> None:
    """Stop at a piece that does not arrive. One stream can go on from there, or say why not."""
    starts = iter(range(content.tell(), file.size, PIECE_BYTES))
    url, stopped = file.url, threading.Event()
    pending = deque[tuple[bytearray, AsyncResult[bool]]]()
    with ThreadPool(_STREAMS) as pool:  # Unlike an executor's, its threads do not hold up Ctrl-C.
        try:
            while True:
                for start in islice(starts, _STREAMS - len(pending)):
                    piece, end = bytearray(), min(file.size, start + PIECE_BYTES)
                    pending.append(
                        (piece, pool.apply_async(_fill, (piece, url, start, end, stopped)))
                    )
                if not pending:
                    return
                piece, result = pending[0]
                result.wait(_FRAME_SECONDS)
                advance(content.tell() + sum(len(each) for each, _ in pending))
                if result.ready():
                    if not result.get():
                        return
                    content.write(pending.popleft()[0])
        finally:
            stopped.set()


def _fill(piece: bytearray, url: str, start: int, end: int, stopped: threading.Event) -> bool:
    """Return whether the piece arrived. The client waits out a limit on requests."""
    failures = 0
    while failures < len(_PAUSES) and not stopped.wait(_PAUSES[failures]):
        first = start + len(piece)
        with (
            suppress(httpx2.HTTPError),
            http_stream_backoff(
                "GET",
                url,
                headers=range_headers(first, end),
                timeout=TIMEOUT_SECONDS,
                retry_on_exceptions=(),
                retry_on_status_codes=httpx2.codes.TOO_MANY_REQUESTS,
            ) as response,
        ):
            if response.is_server_error:
                response.raise_for_status()
            if response.status_code != httpx2.codes.PARTIAL_CONTENT:  # A mirror may ignore ranges.
                return False
            for chunk in response.iter_bytes():
                piece += chunk
                if stopped.is_set() or len(piece) > end - start:
                    return False
        if len(piece) == end - start:
            return True
        failures = 0 if start + len(piece) > first else failures + 1
    return False
