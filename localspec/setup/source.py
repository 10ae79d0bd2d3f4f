"""Compiling llama-cpp-python, once for each set of options and each processor."""

import os
import platform
import re
import shutil
import sysconfig
import tarfile
from http.client import HTTPException
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.plan.hardware.machine import CUDA, ROCM, VULKAN
from localspec.reporting import Reporter
from localspec.runtime.library.installation import REQUIREMENT
from localspec.setup import archive
from localspec.setup.pip import PipError, run_pip
from localspec.store.files import name_for

_LEAN_BUILD = Path(__file__).with_name("lean_build.cmake")
# (the backend's option, its compiler, where to get that)
_TOOLKITS = {
    CUDA: ("-DGGML_CUDA=on", "nvcc", "the CUDA Toolkit"),
    ROCM: ("-DGGML_HIP=on", "hipconfig", "ROCm"),
    VULKAN: ("-DGGML_VULKAN=on", "glslc", "the Vulkan SDK"),
}
_COMPILERS = "build-essential, Xcode's command line tools, or Visual Studio's C++ build tools"
# The build reads none of these. Some of their paths are longer than Windows allows.
_UNUSED = re.compile(r"vendor/llama\.cpp/(ui|examples|benches|docs|models)(/|$)")


def compile_wheel(backend: str, cmake_args: str, work: Path, reporter: Reporter) -> Path:
    """`cmake_args` are the user's, which come last and so prevail."""
    option, compiler, toolkit = _TOOLKITS.get(backend, ("", "", ""))
    options = " ".join(filter(None, ["-DGGML_RPC=on", option, cmake_args]))
    key = name_for(repr((REQUIREMENT, options, sysconfig.get_platform(), _processor())), 16)
    folder = archive.cache_folder() / "wheels" / key
    if wheel := next(folder.glob("*.whl"), None):
        return wheel
    if compiler and not shutil.which(compiler):
        cause = f"Compiling for {backend} needs {compiler}, which is not on the path."
        raise LocalspecError(cause, f"Install {toolkit}.")
    if not _may_have_compiler():
        raise LocalspecError("There is no C++ compiler to build it with.", f"Install {_COMPILERS}.")
    reporter.notice(
        f"Building llama.cpp from source ({options}). This takes five minutes or more, once."
    )
    lean = f"--config-settings=cmake.define.CMAKE_PROJECT_INCLUDE={_LEAN_BUILD.as_posix()}"
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count() or 1)
    try:
        run_pip(
            ["wheel", "--verbose", lean, "--wheel-dir", work, unpack_source(work, reporter)],
            "Compiling llama.cpp",
            reporter,
            {"CMAKE_ARGS": options, "CMAKE_BUILD_PARALLEL_LEVEL": jobs},
        )
    except PipError as error:
        (log := archive.cache_folder() / "build.log").write_text(error.output, "utf-8")
        raise LocalspecError(f"The build failed: {error}.", f"Its output is in {log}.") from None
    folder.mkdir(parents=True, exist_ok=True)
    wheel = next(work.glob("*.whl"))
    return wheel.replace(folder / wheel.name)


def unpack_source(work: Path, reporter: Reporter, unused: re.Pattern[str] = _UNUSED) -> Path:
    try:
        with reporter.task("Fetching llama.cpp's source"):
            path = archive.fetch(work)
    except (OSError, ValueError, HTTPException) as error:
        fix = f"Check the network, or set LOCALSPEC_LLAMA_SOURCE to a copy of {archive.NAME}."
        raise LocalspecError(f"Its source did not arrive: {error}.", fix) from None
    with tarfile.open(path) as members:
        members.extraction_filter = lambda member, _: member  # Its hash is known.
        for member in members:
            member.name = member.name.partition("/")[2]
            if member.isfile() and not unused.match(member.name):
                members.extract(member, work / "source", set_attrs=False)
    return work / "source"


def _may_have_compiler() -> bool:
    """CMake finds Visual Studio without the path."""
    return (
        os.name == "nt" or "CXX" in os.environ or any(map(shutil.which, ("c++", "g++", "clang++")))
    )


def _processor() -> str:
    """The build is tuned to this processor, so another must not reuse it."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = (line for line in lines if line.startswith(("flags", "Features")))
    return next(features, platform.processor())
