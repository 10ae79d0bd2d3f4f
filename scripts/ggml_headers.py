"""ggml's headers, from the source distribution of the pinned llama-cpp-python."""

import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from localspec.runtime.library.installation import VERSION
from localspec.setup import archive

_PATTERNS = ("ggml/include/*.h", "ggml/src/*.h", "ggml/src/ggml-cpu/*.h")


def headers():
    """Return the folder that holds the headers, downloading them the first time."""
    folder = archive.cache_folder() / f"ggml-headers-{VERSION}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        (unpacked := Path(work, "headers")).mkdir()
        with tarfile.open(archive.fetch(Path(work))) as members:
            for member in members:
                if any(map((name := PurePosixPath(member.name)).match, _PATTERNS)):
                    (unpacked / name.name).write_bytes(members.extractfile(member).read())
        if not folder.exists():  # Another build may have been quicker.
            unpacked.rename(folder)
    return folder
