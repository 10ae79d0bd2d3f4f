"""The compiler of the kernels: the system's GCC or Clang, or else Zig's Clang from PyPI."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ZIG = "ziglang==0.17.1"
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_ZIG_SYSTEMS = {"linux": "linux-gnu.2.17", "darwin": "macos", "win32": "windows-gnu"}


def architecture():
    return _ARCHITECTURES.get(platform.machine().lower())


def needs_zig():
    return bool(architecture()) and sys.platform in _ZIG_SYSTEMS and not _of_system()


def find_compiler():
    if command := _of_system():
        return command
    if not (needs_zig() and (package := find_spec("ziglang"))):
        raise ValueError("no C++ compiler was found")
    target = f"{architecture()}-{_ZIG_SYSTEMS[sys.platform]}"
    return [str(Path(package.origin).with_name("zig")), "c++", "-target", target, "-g0"]


def spelled_for(compiler, flags):
    """Zig has its own names for ARM's extensions."""
    own = {"-march=armv8.2-a+dotprod": "-mcpu=generic+v8_2a+dotprod"}
    return [own.get(flag, flag) for flag in flags] if Path(compiler[0]).stem == "zig" else flags


@functools.cache
def _of_system():
    """On Windows, MSVC lacks vector extensions, and GCC does not align the stack for AVX."""
    if chosen := os.environ.get("CXX"):
        return shlex.split(chosen, posix=os.name != "nt")
    # Without Xcode's tools, a Mac's `c++` only opens a window that offers them.
    if os.name == "nt" or (sys.platform == "darwin" and not _succeeds("xcode-select", "-p")):
        return None
    newest_flag = ["-mavxvnni"] if architecture() == "x86_64" else []
    trial = [*newest_flag, "-std=c++17", "-include", "atomic", "-fsyntax-only", "-x", "c++", "-"]
    return next(([name] for name in ("c++", "g++", "clang++") if _succeeds(name, *trial)), None)


def _succeeds(program, *arguments):
    found = shutil.which(program)
    return (
        found and not subprocess.run([found, *arguments], input=b"", capture_output=True).returncode
    )
