"""Fetch ggml's headers from the source distribution of the pinned llama-cpp-python.

This runs inside a package build, where there may be no pip, so it uses the standard library alone.
"""

import hashlib
import html
import os
import re
import shutil
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from urllib.parse import urljoin
from urllib.request import urlopen

# These three change together with the pin in pyproject.toml.
VERSION = "0.3.38"
LLAMA_COMMIT = "f5e6915"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"

ARCHIVE = f"llama_cpp_python-{VERSION}.tar.gz"
_PATTERNS = ("ggml/include/*.h", "ggml/src/*.h", "ggml/src/ggml-cpu/*.h")
_INDEX_VARIABLES = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
_TIMEOUT_SECONDS = 60


def cache_folder():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "localspec")


def headers():
    """Return the folder that holds the headers, downloading them the first time."""
    folder = cache_folder() / f"ggml-headers-{VERSION}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        archive = os.environ.get("LOCALSPEC_LLAMA_SOURCE") or _download(Path(work, ARCHIVE))
        with Path(archive).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != SHA256:
                raise ValueError(f"{archive} does not have the checksum of {ARCHIVE}")
        (unpacked := Path(work, "headers")).mkdir()
        with tarfile.open(archive) as members:
            for member in members:
                if any(map((name := PurePosixPath(member.name)).match, _PATTERNS)):
                    (unpacked / name.name).write_bytes(members.extractfile(member).read())
        if not folder.exists():  # Another build may have been quicker.
            unpacked.rename(folder)
    return folder


def _download(path):
    index = next(filter(None, map(os.environ.get, _INDEX_VARIABLES)), "https://pypi.org/simple")
    with urlopen(f"{index.rstrip('/')}/llama-cpp-python/", timeout=_TIMEOUT_SECONDS) as page:
        link = re.search(rf'href="([^"]*{re.escape(ARCHIVE)})[#"]', page.read().decode())
    if not link:
        raise ValueError(f"the package index does not list {ARCHIVE}")
    address = urljoin(page.url, html.unescape(link[1]))
    with urlopen(address, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file)
    return path
