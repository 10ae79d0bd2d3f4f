"""The time from a fresh clone to a reply, with no compiler on the path.

    python -m benchmarks.first_reply MODEL.gguf

The build of llama.cpp that is installed here is served from an index on loopback, as its authors'
would be. The other packages come from pip's usual index and cache. Needs Linux or macOS.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testkit.surroundings.wheel_index import wheel_index, write_wheel

ROOT = Path(__file__).parents[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--repository", default=ROOT, help="what to clone")
    options = parser.parse_args()
    model = options.model.absolute()
    with tempfile.TemporaryDirectory() as name, wheel_index(name) as (index, _):
        work = Path(name)
        write_wheel(work / "cpu" / "llama-cpp-python")
        subprocess.run(["git", "clone", "--quiet", options.repository, work / "clone"], check=True)
        kept = {k: v for k, v in os.environ.items() if k not in ("CXX", "CMAKE_ARGS", "PYTHONPATH")}
        own = {"PATH": name, "LOCALSPEC_HOME": name, "LOCALSPEC_WHEEL_INDEX": index}
        python = Path(sys.base_prefix, "bin", "python3")
        command = [python, "run.py", "chat", model, "-p", "Name a river.", "--max-tokens", "32"]
        started = time.perf_counter()
        subprocess.run(command, cwd=work / "clone", env=kept | own, input=b"", check=True)
        print(f"\n{time.perf_counter() - started:.0f} s from the clone to the end of the reply")


if __name__ == "__main__":
    main()
