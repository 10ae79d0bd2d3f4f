"""Compile the CPU kernels, as one library for each instruction set of this architecture.

A failure is recorded for `localspec doctor` and does not stop the installation. To rebuild the
kernels of a checkout, run `python -m scripts.build_kernels`, or just use run.py.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

from localspec.runtime.library.installation import LIBRARY_SUFFIX, VERSION
from localspec.setup.archive import LLAMA_COMMIT
from scripts import compilers, ggml_headers

SOURCE = Path(__file__).resolve().parents[1] / "localspec" / "kernels"
IN_PLACE = SOURCE / "lib"  # A checkout's libraries are here.
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mpopcnt", "-mprfchw"]
INSTRUCTION_SETS = {
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
    "avxvnni": [*_AVX2, "-mavxvnni"],
    "avx2": _AVX2,
    "neon": ["-march=armv8.2-a+dotprod"],
    "reference": [],
}
# The fastest comes first.
_BY_MACHINE = {"x86_64": ["avx512", "avxvnni", "avx2"], "aarch64": ["neon"]}
# A compiler that fused multiplications as it saw fit could round differently for each batch size.
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"]
_LIBRARY_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]


def sources():
    return sorted(path for path in SOURCE.rglob("*") if path.suffix in (".cpp", ".h"))


def fingerprint():
    """Return a hash of everything that decides what the kernels compute, and how fast."""
    content = b"".join(path.read_bytes() for path in [*sources(), Path(__file__)])
    return hashlib.sha256(content + LLAMA_COMMIT.encode()).hexdigest()[:12]


def are_stale(*, or_failed=False):
    try:
        record = json.loads((IN_PLACE / "build.json").read_bytes())
    except (OSError, ValueError):
        return True
    return record["fingerprint"] != fingerprint() or (or_failed and bool(record["failure"]))


def common_flags(name):
    """Return the flags for one instruction set, apart from those that let the compiler use it."""
    includes = ["-I", str(SOURCE), "-isystem", str(ggml_headers.headers())]
    return [*FLAGS, f"-DKERNELS_{name.upper()}", *includes]


def compile_and_link(compiler, flags_by_file, link_flags, result):
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = {path: Path(work, f"{path.stem}.o") for path in flags_by_file}
        commands = [
            [*compiler, *compilers.spelled_for(compiler, flags), "-c", path, "-o", objects[path]]
            for path, flags in flags_by_file.items()
        ]
        list(pool.map(_run, commands))
        linked = Path(work, result.name)  # On Windows, other files appear beside it.
        _run([*compiler, *objects.values(), *link_flags, "-o", linked])
        shutil.move(linked, result)


def build(folder):
    """Fill `folder` with the libraries and their record. Return the names of those that built."""
    shutil.rmtree(folder, ignore_errors=True)  # A running program keeps the files that it mapped.
    folder.mkdir(parents=True, exist_ok=True)
    built, failure = [], ""
    for name in [*_BY_MACHINE.get(compilers.architecture(), []), "reference"]:
        try:
            _build_library(name, folder / f"{name}{LIBRARY_SUFFIX}")
            built.append(name)
        except (OSError, ValueError, HTTPException, tarfile.TarError) as error:
            failure = failure or str(error)
    if failure:
        print(f"Some or all of localspec's kernels were not built: {failure}", file=sys.stderr)
    record = {
        "llama_cpp_python": VERSION,
        "llama_commit": LLAMA_COMMIT,
        "fingerprint": fingerprint(),
        "instruction_sets": built,
        "failure": failure,
    }
    (folder / "build.json").write_text(json.dumps(record))
    return built


def _build_library(name, result):
    compiler, flags = compilers.find_compiler(), [*common_flags(name), *_LIBRARY_FLAGS]
    flags_by_file = {
        path: flags + INSTRUCTION_SETS[name] * (path.name != "processor.cpp")
        for path in sources()
        if path.suffix == ".cpp"
    }
    compile_and_link(compiler, flags_by_file, ["-shared"], result)


def _run(command):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        print(result.stderr, file=sys.stderr)
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise ValueError(f"{command[0]} failed: {errors[0] if errors else result.returncode}")


if __name__ == "__main__":
    sys.exit(not build(IN_PLACE))
