"""Check the C++ with clang-format and clang-tidy. Any warning fails.

Their verdicts change from version to version, so one version is used, and only on Linux.
"""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from scripts import build_kernels

FORMAT, TIDY = "clang-format-14", "clang-tidy-14"
ROOT = build_kernels.SOURCE.parents[1]
DRIVER = ROOT / "tests" / "kernels" / "driver.cpp"


def tidy(path, name):
    flags = [*build_kernels.common_flags(name), *build_kernels.INSTRUCTION_SETS[name]]
    flags.append(f"--target={'aarch64' if name == 'neon' else 'x86_64'}-linux-gnu")
    return [TIDY, "--quiet", path, "--", *flags, "-Wall", "-Wextra"]


def main():
    if sys.platform != "linux":
        print("The C++ is linted only on Linux.")
        return 0
    if not (shutil.which(FORMAT) and shutil.which(TIDY)):
        return f"Install {FORMAT} and {TIDY}, or use .ci/run, which does."
    files = [*build_kernels.sources(), DRIVER]
    names = ["avx2", "avxvnni", "avx512", "neon"] if platform.machine() == "x86_64" else ["neon"]
    # Only the vector layer and processor.cpp differ between the instruction sets.
    specific = [build_kernels.SOURCE / name for name in ("processor.cpp", "attention/cache.cpp")]
    commands = [[FORMAT, "--dry-run", "--Werror", *files]]
    commands += [tidy(path, names[0]) for path in files if path.suffix == ".cpp"]
    commands += [tidy(path, name) for path in specific for name in names[1:]]
    commands += [[*tidy(specific[1], "reference"), f"--target={platform.machine()}-linux-gnu"]]

    def run(command):
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = [result for result in pool.map(run, commands) if result.returncode]
    for result in failures:
        print(result.stdout, result.stderr, sep="")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
