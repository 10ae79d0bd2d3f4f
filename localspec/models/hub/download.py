"""Downloads into the Hugging Face cache that continue where they stopped.

`hf_hub_download` throws away a partial file when it is interrupted. So the content is fetched
into a partial file that stays, checked, and put in the cache. `hf_hub_download` then finds it, and
only links it and records the revision.
"""

import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.file_download import are_symlinks_supported, http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from localspec.errors import LocalspecError, writing_under
from localspec.models.hub import streams
from localspec.models.hub.failures import announced_waits, explained_failures
from localspec.models.hub.repository import HubFile, partial_path
from localspec.reporting import Advance, Reporter, format_size
from localspec.store.files import exclusive, put_in_place

LARGE_DOWNLOAD_BYTES = 2 * 10**9
_QUIET_BYTES = 10**7  # smaller files get no progress bar
_SHA256, _SHA1 = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{40}")


def approve_download(
    files: Sequence[HubFile], reporter: Reporter, *, also_writes: tuple[Path, int] | None = None
) -> None:
    """Check the disks, counting what a conversion `also_writes`, and ask if much is to come."""
    missing = sum(file.missing_bytes for file in files)
    needed: dict[int, int] = {}  # by device, since the two folders may share one
    for destination, size in [(files[0].blob, missing), *([also_writes] if also_writes else [])]:
        folder = next(parent for parent in destination.parents if parent.exists())
        device = folder.stat().st_dev
        needed[device] = needed.get(device, 0) + size
        if needed[device] > (free := shutil.disk_usage(folder).free):
            raise LocalspecError(
                f"{files[0].repo} needs {format_size(needed[device])} of disk space, and {folder} "
                f"has {format_size(free)} free.",
                "Free some space, or move HF_HOME and LOCALSPEC_HOME to a larger disk.",
            )
    if missing > LARGE_DOWNLOAD_BYTES:
        reporter.confirm(f"download {format_size(missing)} from {files[0].repo}")


def download(file: HubFile, reporter: Reporter) -> None:
    """Make `file.path` exist."""
    if file.path.exists():
        return
    shown = reporter if file.size > _QUIET_BYTES else Reporter()
    repo_folder = file.blob.parents[1]
    lock = repo_folder.parent / ".locks" / repo_folder.name / f"{file.blob.name}.localspec.lock"
    with (
        writing_under("HF_HOME"),
        exclusive(lock, reporter),
        explained_failures(file.repo),
        announced_waits(reporter),
        shown.task(f"Downloading {file.name}", total_bytes=file.size) as advance,
    ):
        # Above the limit the Hub serves a file only through Xet, which the client must drive.
        fetch_here = file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
        if fetch_here and not (file.path.exists() or file.blob.exists()):
            _fetch_blob(file, advance)
        # Without links, as is usual on Windows, the client would make a second copy.
        if file.blob.exists() and not are_symlinks_supported(repo_folder):
            file.path.parent.mkdir(parents=True, exist_ok=True)
            file.blob.replace(file.path)
        hub.hf_hub_download(
            file.repo,
            file.name,
            repo_type=file.repo_type,
            revision=file.revision,
            tqdm_class=_progress_class(advance),
        )
        if not file.path.exists():
            raise LocalspecError(f"{file.repo} changed during the download.", "Run it again.")


def _fetch_blob(file: HubFile, advance: Advance) -> None:
    partial = partial_path(file.blob)
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as content:
        if file.size - content.tell() > 2 * streams.PIECE_BYTES:
            streams.append_pieces(file, content, advance)
        if content.tell() < file.size:
            try:
                http_get(
                    file.url,
                    content,
                    resume_size=content.tell(),
                    headers=build_hf_headers(),
                    expected_size=file.size,
                    tqdm_class=_progress_class(advance),
                )
            except OSError as error:
                # The client reports a wrong size as a bare OSError. That is explained below.
                if type(error) is not OSError or error.errno is not None:
                    raise
    if not _is_intact(partial, file):
        partial.unlink()
        raise LocalspecError(
            f"{file.name} arrived damaged: its size or hash is not what {file.repo} lists.",
            "Run the command again.",
        )
    put_in_place(partial, file.blob)


def _is_intact(partial: Path, file: HubFile) -> bool:
    if partial.stat().st_size != file.size:
        return False
    # The Hub names a large file by its SHA-256, and a small one as Git does.
    if _SHA256.fullmatch(name := file.blob.name):
        return _digest(partial, "sha256") == name
    if _SHA1.fullmatch(name):  # A mirror may give the content's plain SHA-1.
        return any(
            _digest(partial, "sha1", head) == name for head in (b"blob %d\0" % file.size, b"")
        )
    return True


def _digest(path: Path, algorithm: str, head: bytes = b"") -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, lambda: hashlib.new(algorithm, head)).hexdigest()


def _progress_class(advance: Advance) -> type[Any]:
    """Return a silent tqdm, which is the only shape in which the client reports progress."""

    class Forwarding(tqdm):  # type: ignore[type-arg]
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: object) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            advance(self.n)

        # With these two, Xet reports through one bar rather than two.
        def update_transfer(self, _bytes: int) -> None: ...
        def set_transfer_postfix_str(self, *_: object, **__: object) -> None: ...

    return Forwarding
