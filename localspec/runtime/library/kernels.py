"""Loading localspec's own CPU kernels into ggml, or finding out why they cannot be used."""

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import msgspec

from localspec.errors import LocalspecError
from localspec.runtime.library.installation import LIBRARY_SUFFIX
from localspec.runtime.library.symbols import address_of, bound

STOCK = "stock"
VARIABLE = "LOCALSPEC_KERNELS"
_FOLDER = Path(__file__).parents[2] / "kernels" / "lib"
_CHOICES = ("auto", STOCK, "avx512", "avxvnni", "avx2", "neon", "reference")
_ASKED_FOR = f"{VARIABLE} asks for them."
_REINSTALL = "Install localspec again with a network at hand, or run `python3 run.py setup`."
_Finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


@dataclass(frozen=True)
class Kernels:
    name: str
    """This is an instruction set, or "stock" for ggml's own kernels."""
    reason: str
    """This sentence says why these are in use."""
    fingerprint: str = ""
    """This is a hash of the source that they were built from."""
    fix: str = ""
    """This is empty where nothing can or need be done."""

    @property
    def are_ours(self) -> bool:
        return self.name != STOCK


class _Build(msgspec.Struct):
    """scripts/build_kernels.py leaves this record beside the libraries."""

    llama_cpp_python: str
    llama_commit: str
    fingerprint: str
    instruction_sets: list[str]
    failure: str


@functools.cache
def in_use() -> Kernels:
    """Install the fastest kernels that can run. The first call must precede the first model."""
    wanted = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if wanted not in _CHOICES:
        raise LocalspecError(f"{VARIABLE} is {wanted}.", f"Choose from: {', '.join(_CHOICES)}.")
    if wanted == STOCK:
        return Kernels(STOCK, reason=_ASKED_FOR)
    try:
        build = msgspec.json.decode((_FOLDER / "build.json").read_bytes(), type=_Build)
    except (OSError, msgspec.DecodeError):
        return Kernels(STOCK, reason="This copy of localspec was never built.", fix=_REINSTALL)
    if other := _other_llama(build):
        return _mismatch(build, other)
    for name in build.instruction_sets:
        is_wanted = name == wanted or (wanted == "auto" and name != "reference")
        if is_wanted and (kernels := _install(name, build, asked_for=name == wanted)):
            return kernels
    if build.failure:
        reason = f"localspec's own could not be built: {build.failure}."
        return Kernels(STOCK, reason=reason, fix=_REINSTALL)
    if wanted != "auto":
        reason = f"{VARIABLE} asks for {wanted}, which this processor lacks."
        return Kernels(STOCK, reason=reason, fix=f"Unset {VARIABLE}.")
    return Kernels(STOCK, reason="This processor has neither AVX2 nor NEON with dotprod.")


def _other_llama(build: _Build) -> str:
    """Describe the loaded llama.cpp if it is not the one whose private headers were compiled in."""
    if llama_cpp.__version__ != build.llama_cpp_python:
        return f"llama-cpp-python {llama_cpp.__version__}"
    if not build.instruction_sets:
        return ""
    if not address_of("ggml_commit"):
        return "a llama.cpp that does not name its commit"
    commit: str = bound("ggml_commit", ctypes.c_char_p)().decode()
    # A build without Git knows no commit. The bindings' own copy is then vouched for by them.
    is_vouched_for = commit == "unknown" and "LLAMA_CPP_LIB_PATH" not in os.environ
    return "" if is_vouched_for or commit.startswith(build.llama_commit) else f"llama.cpp {commit}"


def _install(name: str, build: _Build, *, asked_for: bool) -> Kernels | None:
    """Return None if this processor lacks the instruction set."""
    try:
        library = ctypes.CDLL(str(_FOLDER / f"{name}{LIBRARY_SUFFIX}"))  # ctypes never unloads it.
    except OSError as error:
        return Kernels(STOCK, reason=f"localspec's own do not load: {error}.", fix=_REINSTALL)
    if not ctypes.CFUNCTYPE(ctypes.c_bool)(("localspec_can_run", library))():
        return None
    install = ctypes.CFUNCTYPE(ctypes.c_char_p, _Finder)(("localspec_install", library))
    if difference := install(_Finder(lambda symbol: address_of(symbol.decode()))):
        return _mismatch(build, f"a build that differs in {difference.decode()}")
    reason = _ASKED_FOR if asked_for else "They are the fastest that were built for this processor."
    return Kernels(name, reason, build.fingerprint)


def _mismatch(build: _Build, other: str) -> Kernels:
    pin = f"llama-cpp-python=={build.llama_cpp_python}"
    return Kernels(
        STOCK,
        reason=f"localspec's own are for the llama.cpp inside {pin}, and this is {other}.",
        fix="Run `localspec setup --from-source`, and leave LLAMA_CPP_LIB_PATH unset.",
    )
