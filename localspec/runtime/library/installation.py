"""Which llama-cpp-python is needed, and whether it is there. This does not load it."""

import os
from contextlib import suppress
from importlib import metadata

PACKAGE = "llama-cpp-python"
# The low-level bindings and their structs change with every release.
VERSION = "0.3.38"
REQUIREMENT = f"{PACKAGE}=={VERSION}"
LIBRARY_SUFFIX = ".dll" if os.name == "nt" else ".so"  # of localspec's own kernels


def is_installed() -> bool:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(PACKAGE).partition("+")[0] == VERSION
    return False
