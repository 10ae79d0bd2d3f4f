"""Reading a Hub model's headers with range requests, and none of its weights."""

from contextlib import suppress

import huggingface_hub as hub
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from localspec.errors import SourceUnavailableError
from localspec.models.gguf.filenames import choose_files, model_name, mtp_sidecars, quant_tag
from localspec.models.gguf.head_kinds import head_kind
from localspec.models.gguf.header import parse_header
from localspec.models.gguf.model import RemoteModel
from localspec.models.gguf.validation import check_chat_model
from localspec.models.hub.failures import explained_failures
from localspec.models.hub.repository import TIMEOUT_SECONDS, HubFile, Repository, range_headers
from localspec.reporting import Reporter

_FIRST_REQUEST = 2**20  # Each later one doubles what has been read.


class FileStart:
    def __init__(self, file: HubFile) -> None:
        self._file = file
        self.data = b""

    def at_least(self, length: int) -> bytes:
        if min(length, self._file.size) > len(self.data):
            end = min(self._file.size, max(length, 2 * len(self.data), _FIRST_REQUEST))
            self.data += self._fetch(len(self.data), end)
        return self.data

    def _fetch(self, start: int, end: int) -> bytes:
        file = self._file
        if file.path.exists():
            with file.path.open("rb") as cached:
                cached.seek(start)
                return cached.read(end - start)
        headers = range_headers(start, end)
        with (
            explained_failures(file.repo),
            hub.get_session().stream(
                "GET", file.url, headers=headers, timeout=TIMEOUT_SECONDS
            ) as response,
        ):
            hf_raise_for_status(response)
            # A mirror may ignore the range and send the whole file.
            skipped, received = 0 if response.status_code == 206 else start, bytearray()
            for piece in response.iter_bytes():
                received += piece
                if len(received) >= skipped + end - start:
                    return bytes(received[skipped : skipped + end - start])
        raise SourceUnavailableError(
            f"{file.repo} sent less of {file.name} than it lists.", "Run the command again."
        )


def read_remote_model(
    name: str,
    selector: str | None,
    repository: Repository,
    reporter: Reporter,
    *,
    as_draft: bool = False,
) -> RemoteModel:
    shards = repository.choose(selector)
    files = [repository.file(shard) for shard in shards]
    headers, starts = [], []
    with reporter.task(f"Reading the header of {shards[0]}") as advance:
        for file in files:
            start = FileStart(file)
            headers.append(parse_header(f"{name}:{file.name}", file.size, start.at_least))
            starts.append(start.data)
            advance(len(starts) / len(files))
    reference = f"{name}:{repository.selector_for(shards)}"
    tensors = check_chat_model(reference, headers, as_draft=as_draft)
    return RemoteModel(
        name=model_name(shards[0], reference, is_head=bool(head_kind(headers[0], tensors))),
        reference=reference,
        header=headers[0],
        tensors=tensors,
        starts=tuple(starts),
        sizes=tuple(file.size for file in files),
        repo=repository.repo,
        sidecars=tuple(mtp_sidecars(repository.names)),
    )


def quant_sizes(repository: Repository) -> dict[str, int]:
    sizes = {}
    for tag in {tag for name in repository.names if (tag := quant_tag(name))}:
        with suppress(SourceUnavailableError, KeyError):  # ambiguous, incomplete or of no size
            shards = choose_files(repository.repo, repository.names, tag)
            if quant_tag(shards[0]) == tag:
                sizes[tag] = sum(repository.sizes[shard] for shard in shards)
    return dict(sorted(sizes.items(), key=lambda item: item[::-1]))
