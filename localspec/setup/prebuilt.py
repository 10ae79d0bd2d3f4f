"""The wheels that llama-cpp-python's authors publish, and the CUDA libraries that these lack."""

import os
import platform
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from localspec.errors import LocalspecError
from localspec.plan.hardware.cards import Card
from localspec.plan.hardware.machine import CPU, CUDA, METAL, ROCM, VULKAN
from localspec.reporting import Reporter
from localspec.runtime.library.installation import PACKAGE, REQUIREMENT, VERSION
from localspec.setup.pip import PipError, run_pip

INDEX_VARIABLE = "LOCALSPEC_WHEEL_INDEX"
_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
_FIX = f"Check the network, or set {INDEX_VARIABLE} to a mirror."
NEWEST_COMPILED = 9
"""For a later major capability, the CUDA wheels have only PTX, which the driver must compile."""
_CUDA_GLIBC = (2, 35)
_DOWNLOAD_TO = ("download", "--only-binary", ":all:", "--dest")
_CPU_LIBRARY = re.compile(r"llama_cpp[^/]*/(lib/)?(lib)?(ggml-cpu|gomp)[^/]*")
_CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas|cublasLt)\.so\.\d+|(cudart|cublas|cublasLt)64_\d+\.dll"
)


@dataclass(frozen=True)
class Prebuilt:
    name: str
    """This is the wheel's folder in the index."""
    backend: str
    libraries: tuple[str, ...] = ()
    """The wheel links to libraries in these packages of NVIDIA's."""
    driver: int = 0
    """The driver must support this CUDA version, where 12040 is 12.4."""
    capability: tuple[int, int] = (0, 0)
    """The wheel has no kernels for an older card."""


_FOR_THE_CPU = Prebuilt("cpu", CPU)
# The better of a backend comes first. A CUDA wheel runs on any driver of its major version.
_PUBLISHED = (
    Prebuilt(
        "cu130", CUDA, ("nvidia-cuda-runtime==13.0.*", "nvidia-cublas==13.1.*"), 13000, (7, 5)
    ),
    Prebuilt(
        "cu124",
        CUDA,
        ("nvidia-cuda-runtime-cu12==12.4.*", "nvidia-cublas-cu12==12.4.*"),
        12000,
        (6, 0),
    ),
    Prebuilt("vulkan", VULKAN),
    Prebuilt("hip-radeon" if os.name == "nt" else "rocm72", ROCM),
    Prebuilt("metal", METAL),
    Prebuilt("cpu", METAL),  # Every build for a Mac has Metal.
    _FOR_THE_CPU,
)


def published_for(backend: str, cards: Sequence[Card]) -> list[Prebuilt]:
    nvidia = [card for card in cards if card.backend == CUDA]
    return [
        each
        for each in _PUBLISHED
        if each.backend == backend
        and all(
            card.driver >= each.driver and card.capability >= each.capability for card in nvidia
        )
    ]


def download_wheel(prebuilt: Prebuilt, folder: Path, reporter: Reporter) -> Path:
    """pip picks the wheel for this system, and checks the hash that the index gives."""
    library, version = platform.libc_ver()
    is_old = library == "glibc" and tuple(map(int, version.split(".")[:2])) < _CUDA_GLIBC
    if prebuilt.backend == CUDA and is_old:
        raise LocalspecError(
            "It needs glibc {}.{}, and this system has {}.".format(*_CUDA_GLIBC, version),
            "With the CUDA Toolkit, `localspec setup --from-source` builds one.",
        )
    index = os.environ.get(INDEX_VARIABLE) or _INDEX
    page = f"{index.rstrip('/')}/{prebuilt.name}/{PACKAGE}/"
    source = ["--no-index", "--find-links", page, "--retries", "1", "--timeout", "20"]
    label = f"Downloading llama.cpp for {prebuilt.backend} ({prebuilt.name})"
    try:
        # pip's own settings could name other places, which may hold a build for another backend.
        run_pip(
            [*_DOWNLOAD_TO, folder, *source, REQUIREMENT], label, reporter, {"PIP_FIND_LINKS": page}
        )
    except PipError as error:
        cause = f"The download failed: {error}."
        if "No matching distribution" in error.output:
            cause = f"{page} gives no wheel of {VERSION} for this system."
        raise LocalspecError(cause, _FIX) from None
    return next(folder.glob("*.whl"))


def add_libraries(prebuilt: Prebuilt, beside: Path, work: Path, reporter: Reporter) -> list[Path]:
    """Put CUDA's libraries `beside` llama.cpp's, where the loader looks first on every system."""
    if not prebuilt.libraries:
        return []
    label = "Downloading CUDA's libraries"
    try:
        run_pip([*_DOWNLOAD_TO, work, *prebuilt.libraries], label, reporter)
    except PipError as error:
        raise LocalspecError(
            f"CUDA's libraries did not arrive: {error}.", "Check the network."
        ) from None
    added = []
    for wheel in work.glob("*.whl"):
        with opened(wheel) as members:
            for member in members.namelist():
                if _CUDA_LIBRARY.fullmatch(name := PurePosixPath(member).name):
                    added.append(beside / name)
                    with members.open(member) as packed, added[-1].open("wb") as file:
                        shutil.copyfileobj(packed, file)
    return added


def replace_cpu_library(unpacked: Path, work: Path, reporter: Reporter) -> list[Path]:
    """A CUDA wheel's CPU backend is tuned to whichever machine built it. The CPU wheel's is not."""
    with opened(download_wheel(_FOR_THE_CPU, work, reporter)) as members:
        names = filter(_CPU_LIBRARY.fullmatch, members.namelist())
        return [Path(members.extract(name, unpacked)) for name in names]


@contextmanager
def opened(wheel: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(wheel) as members:
            yield members
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise LocalspecError(f"{wheel.name} is damaged: {error}.", "Try again later.") from None
