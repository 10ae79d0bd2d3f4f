"""Build llama.cpp for this machine's NVIDIA card, check localspec on it, and race llama-server.

Run this in the unpacked bundle. It needs nvcc, CMake, a C++ compiler, 35 GB of disk and no network.
A step that has passed is not taken again, and one that was cut off goes on where it can. Each
leaves its output in offline/results.
"""

import argparse
import ctypes
import os
import re
import shutil
import subprocess
import sys
import time
import venv
from contextlib import suppress
from pathlib import Path

PYTHON = "3.12"
ROOT = Path(__file__).resolve().parents[2]
OWN = ROOT / "offline"
SITE, SOURCE, CACHE = OWN / "site", OWN / "llama.cpp", OWN / "cache"
BUILD, RESULTS, ENVIRONMENT = OWN / "build", OWN / "results", OWN / "venv"
RACES = ("dense", "hybrid", "experts")
_BUILD_OPTIONS = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DLLAMA_OPENSSL=OFF"),
    *("-DLLAMA_BUILD_UI=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"),
    *("-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF"),
)
_CUDA_OPTIONS = ("-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native")


def driver_options():
    """A toolkit may lack the stub of the driver, and CMake may not find the driver itself."""
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
    loaded = re.findall(r"/.*/libcuda\.so.*", Path("/proc/self/maps").read_text())
    return [f"-DCUDA_cuda_driver_LIBRARY={path}" for path in loaded[:1]]


def cublas_options():
    """Where the toolkit is nvcc alone, take the cuBLAS that PyTorch has brought to this Python."""
    toolkit = Path(shutil.which("nvcc") or "").resolve().parents[1:2]
    libraries = (each for at in sys.path for each in Path(at).glob("nvidia/*/lib/libcublas.so.*"))
    library = next(libraries, None)
    if not library or any((each / "include" / "cublas_v2.h").exists() for each in toolkit):
        return []
    (headers := OWN / "cublas").mkdir(exist_ok=True)
    for header in library.parents[1].glob("include/cublas*.h"):  # The others are the toolkit's.
        shutil.copy2(header, headers)
    light = library.with_name(library.name.replace("cublas", "cublasLt"))
    paths = f"-DCUDA_cublas_LIBRARY={library}", f"-DCUDA_cublasLt_LIBRARY={light}"
    return [*paths, f"-DCMAKE_CUDA_FLAGS=-I{headers}"]


def steps(*, rehearsal):
    """Return the commands of each. All but the builds may fail without stopping the others."""
    python, jobs = ENVIRONMENT / "bin" / "python", f"-j{len(os.sched_getaffinity(0))}"
    options = [*_BUILD_OPTIONS]
    options += [] if rehearsal else [*_CUDA_OPTIONS, *driver_options(), *cublas_options()]
    options += os.environ.get("CMAKE_ARGS", "").split()
    # One test downloads its weights. Without a GPU, the others can only be imported.
    pytest = [python, "-m", "pytest", "--gpu", "--verbose", "-rP", "-k", "not published"]
    race = [python, "-m", "benchmarks.full_size", OWN / "models", BUILD / "bin" / "llama-server"]
    if rehearsal:
        pytest.append("--collect-only")
        race.append("--small")
    return {
        "build": [
            ["cmake", "-S", SOURCE, "-B", BUILD, *options],
            ["cmake", "--build", BUILD, jobs, "--target", "llama", "mtmd"],
        ],
        "build-server": [["cmake", "--build", BUILD, jobs, "--target", "llama-server"]],
        "build-kernels": [[python, "-m", "scripts.build_kernels"]],
        "self-test": [[python, "-m", "localspec", "doctor", "--self-test"]],
        **{
            f"check-{file.stem.removeprefix('test_')}": [[*pytest, file]]
            for file in sorted((ROOT / "tests" / "gpu").glob("test_*.py"))
        },
        **{f"race-{name}": [[*race, name]] for name in RACES},
    }


def set_up():
    """Return the variables of the steps. This needs no pip, which a bare Python may lack."""
    venv.create(ENVIRONMENT, symlinks=True)
    packages = ENVIRONMENT / "lib" / f"python{PYTHON}" / "site-packages"
    (packages / "bundle.pth").write_text(f"{ROOT}\n{SITE}\n")
    (libraries := SITE / "llama_cpp" / "lib").unlink(missing_ok=True)
    libraries.symlink_to(BUILD / "bin")
    RESULTS.mkdir(exist_ok=True)
    own = {"XDG_CACHE_HOME": CACHE, "LOCALSPEC_HOME": OWN / "home", "PYTHONUNBUFFERED": "1"}
    # ggml would take the commit of any repository around the bundle for its own.
    return os.environ | own | {"GIT_CEILING_DIRECTORIES": OWN, "PYTHONPATH": ""}


def take(name, commands, variables):
    started = time.monotonic()
    with (RESULTS / f"{name}.log").open("wb", buffering=0) as log:
        for command in commands:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
            with subprocess.Popen(
                command, cwd=ROOT, env=variables, stderr=subprocess.STDOUT, **streams
            ) as process:
                for line in process.stdout:
                    log.write(line)
                    os.write(sys.stdout.fileno(), line)
            if process.returncode:
                return False
    (RESULTS / f"{name}.passed").write_text(f"{time.monotonic() - started:.0f} s")
    return True


def main():
    names = list(steps(rehearsal=True))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"the starts of any of: {', '.join(names)}")
    parser.add_argument("--rehearsal", action="store_true", help="on the CPU, with small models")
    arguments = parser.parse_args()
    chosen = [name for name in names if name.startswith(tuple(arguments.steps or [""]))]
    if not chosen:
        parser.error("no step has such a name")
    if not (sys.version.startswith(f"{PYTHON}.") and SITE.exists()):
        return f"Run this with Python {PYTHON}, in a bundle from `python3 run.py bundle`."
    variables, commands, failed = set_up(), steps(rehearsal=arguments.rehearsal), []
    for name in (name for name in chosen if not (RESULTS / f"{name}.passed").exists()):
        print(f"== {name}", flush=True)
        if not take(name, commands[name], variables):
            failed.append(name)
            if name.startswith("build"):
                break
    for log in sorted(RESULTS.glob("race-*.log")):
        print(*re.findall(r"(?m)^(?:\S+\.gguf at|\| all) .*", log.read_text()), sep="\n")
    for name in names:
        stamp, otherwise = RESULTS / f"{name}.passed", "FAILED" if name in failed else "to do"
        print(f"{name}: {f'passed in {stamp.read_text()}' if stamp.exists() else otherwise}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
