"""The source distribution of the pinned llama-cpp-python.

A build of localspec's own package reads it too, so this imports next to nothing.
"""

import hashlib
import html
import os
import re
import shutil
import ssl
from functools import partial
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

from localspec.runtime.library.installation import PACKAGE, VERSION

# These two change with the version.
LLAMA_COMMIT = "f5e6915"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"

NAME = f"llama_cpp_python-{VERSION}.tar.gz"
_INDEX_VARIABLES = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
_TIMEOUT_SECONDS = 60


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "localspec")


def fetch(folder: Path) -> Path:
    """Download it into `folder`, unless LOCALSPEC_LLAMA_SOURCE names a copy."""
    path = Path(os.environ.get("LOCALSPEC_LLAMA_SOURCE") or _download(folder / NAME))
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != SHA256:
            raise ValueError(f"{path} does not have the checksum of {NAME}")
    return path


def _download(path: Path) -> Path:
    import truststore  # On a Mac, Python from python.org has no certificates of its own.

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    open_url = partial(urlopen, timeout=_TIMEOUT_SECONDS, context=context)
    index = next(filter(None, map(os.environ.get, _INDEX_VARIABLES)), "https://pypi.org/simple")
    with open_url(f"{index.rstrip('/')}/{PACKAGE}/") as page:
        link = re.search(rf'href="([^"]*{re.escape(NAME)})[#"]', page.read().decode())
    if not link:
        raise ValueError(f"the package index does not list {NAME}")
    address = urljoin(page.url, html.unescape(link[1]))
    with open_url(address) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file)
    return path
