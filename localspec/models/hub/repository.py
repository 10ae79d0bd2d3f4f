"""What a Hub repository holds, with the local cache standing in when the Hub does not answer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from json import JSONDecodeError
from pathlib import Path

import huggingface_hub as hub
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from localspec.errors import SourceUnavailableError
from localspec.models.gguf.filenames import choose_files, quant_tag, stays_inside
from localspec.models.hub.failures import explained_failures

TIMEOUT_SECONDS = 20
_PLAIN_ID = re.compile(r"[\w-]+")


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str
    name: str
    size: int
    path: Path
    blob: Path
    repo_type: str = "model"

    @property
    def url(self) -> str:
        return hub.hf_hub_url(
            self.repo, self.name, repo_type=self.repo_type, revision=self.revision
        )

    @property
    def missing_bytes(self) -> int:
        if self.path.exists() or self.blob.exists():
            return 0
        partial = partial_path(self.blob)
        return max(0, self.size - (partial.stat().st_size if partial.exists() else 0))


def range_headers(start: int, end: int) -> dict[str, str]:
    return build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


def partial_path(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.localspec.incomplete")


class Repository:
    def __init__(self, repo: str, revision: str, repo_type: str = "model") -> None:
        self.repo = repo
        self.revision = revision
        self._type = repo_type
        self._cached: dict[str, HubFile] = {}
        self.license: str | None = None
        self.failure: SourceUnavailableError | None = None
        """If this is set, the Hub gave no listing, and `names` are only those in the cache."""
        try:
            listed, self.license = self._list()
            self.names = list(listed)
            self.sizes = {name: size for name, size in listed.items() if size}
        except SourceUnavailableError as failure:
            self.failure = failure
            self._cached = self._scan_cache()
            self.names = list(self._cached)
            self.sizes = {name: file.size for name, file in self._cached.items()}

    def choose(self, selector: str | None) -> list[str]:
        with self.blaming_the_hub_first():
            return choose_files(self.repo, self.names, selector)

    def selector_for(self, shards: list[str]) -> str:
        """Return the quant tag if that selects these shards, or else the path of the first."""
        tag = quant_tag(shards[0])
        with suppress(SourceUnavailableError):
            if tag and self.choose(tag) == shards:
                return tag
        return shards[0]

    @contextmanager
    def blaming_the_hub_first(self) -> Iterator[None]:
        """A file lacking from a listing of the cache is no news; why the Hub gave none is."""
        try:
            yield
        except SourceUnavailableError as lacking:
            raise self.failure or lacking from None

    def file(self, name: str) -> HubFile:
        if name in self._cached:
            return self._cached[name]
        if not stays_inside(name):
            raise self._malformed(f"lists a file that would leave the cache: {name}")
        with explained_failures(self.repo):
            url = hub.hf_hub_url(self.repo, name, repo_type=self._type, revision=self.revision)
            found = hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
        commit, etag = found.commit_hash or "", found.etag or ""
        if found.size is None or not (_PLAIN_ID.fullmatch(commit) and _PLAIN_ID.fullmatch(etag)):
            raise self._malformed(f"gives no size, hash or commit for {name}")
        folder = _cache_folder() / repo_folder_name(repo_id=self.repo, repo_type=self._type)
        path, blob = folder / "snapshots" / commit / name, folder / "blobs" / etag
        return HubFile(self.repo, self.revision, name, found.size, path, blob, self._type)

    def _list(self) -> tuple[dict[str, int | None], str | None]:
        describe = hub.dataset_info if self._type == "dataset" else hub.model_info
        with explained_failures(self.repo):
            try:
                info = describe(
                    self.repo, revision=self.revision, timeout=TIMEOUT_SECONDS, files_metadata=True
                )
                sizes = {file.rfilename: file.size for file in info.siblings or ()}
                listed = msgspec.convert(sizes, dict[str, int | None])
            except (AttributeError, KeyError, TypeError, JSONDecodeError, msgspec.ValidationError):
                raise self._malformed("is answered by something that is not the Hub") from None
        card = info.card_data if isinstance(info, hub.ModelInfo) else None
        return listed, card.license if card else None

    def _malformed(self, problem: str) -> SourceUnavailableError:
        return SourceUnavailableError(
            f"{self.repo} {problem}.", "Check HF_ENDPOINT, or choose another repository."
        )

    def _scan_cache(self) -> dict[str, HubFile]:
        snapshots = [
            snapshot
            for repo in cached_repositories().repos
            if repo.repo_type == self._type and repo.repo_id.lower() == self.repo.lower()
            for snapshot in repo.revisions
            if self.revision in (*snapshot.refs, snapshot.commit_hash)
        ]
        files = {}
        for snapshot in snapshots:
            for file in snapshot.files:
                name = file.file_path.relative_to(snapshot.snapshot_path).as_posix()
                size, path, blob = file.size_on_disk, file.file_path, file.blob_path
                files[name] = HubFile(self.repo, self.revision, name, size, path, blob, self._type)
        return files


def _cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def cached_repositories() -> hub.HFCacheInfo:
    try:
        return hub.scan_cache_dir(_cache_folder())
    except errors.CacheNotFound:
        return hub.HFCacheInfo(
            size_on_disk=0, repos=frozenset(), incomplete_files=frozenset(), warnings=[]
        )
