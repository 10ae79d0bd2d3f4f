"""Explaining llama.cpp's aborts, which end the process whatever Python does."""

import re
import socket
import sys
import time
from collections.abc import Callable

from localspec.errors import LocalspecError

LACKS_INSTRUCTIONS = "it needs instructions that this processor lacks"
KILLED = "the system ended it, as it does when the memory runs out"
# Python gives a signal as a negative status. Windows has statuses of its own.
_STATUSES = {-4: LACKS_INSTRUCTIONS, 0xC000001D: LACKS_INSTRUCTIONS, -9: KILLED}
_ANSWER_SECONDS = 2
_CLOSING_SECONDS = 0.5  # A dying process closes its connection before its port.

workers: list[str] = []
"""These RPC workers are connected."""
handler: Callable[[LocalspecError], None] | None = None
"""The handler may end the process in its own way. It is called on any thread."""


def report(message: str, *, is_out_of_memory: bool) -> None:
    if workers and "RPC server" in message:
        time.sleep(_CLOSING_SECONDS)
        lost = " and ".join(each for each in workers if not _is_listening(each))
        error = LocalspecError(
            f"The RPC worker at {lost or ' or '.join(workers)} has stopped answering.",
            "Start it again, check the network, and run the command again.",
        )
    elif is_out_of_memory:
        fix = "Close other programs that use it, or lower --ctx or --gpu-layers."
        error = LocalspecError("The GPU ran out of memory.", fix)
    else:
        reason = _without_position(message).strip().rstrip(".")
        error = LocalspecError(f"llama.cpp gave up: {reason}.", "Please report it, with --verbose.")
    if handler:
        handler(error)
    print(error if workers or is_out_of_memory else message, file=sys.stderr, flush=True)


def why_it_ended(status: int, last_words: str) -> str:
    return _STATUSES.get(status) or _without_position(last_words).rstrip(".") or f"status {status}"


def _without_position(message: str) -> str:
    """ggml begins its last words with a source file and a line."""
    return re.sub(r"^\S+:\d+: ", "", message)


def _is_listening(worker: str) -> bool:
    host, _, port = worker.rpartition(":")
    try:
        socket.create_connection((host, int(port)), _ANSWER_SECONDS).close()
    except OSError:
        return False
    return True
