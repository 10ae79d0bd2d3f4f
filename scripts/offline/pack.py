"""Pack all that a Linux machine with no network needs to build, check and race localspec.

    python3 run.py bundle    writes dist/localspec-offline.tar.xz

It holds the tracked files as they are now, llama.cpp's source, and the packages for Python 3.12.
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

from localspec.reporting import MIB
from localspec.runtime.library.installation import PACKAGE, VERSION
from localspec.setup.source import unpack_source
from localspec.ui.terminal.reporter import TerminalReporter
from scripts import ggml_headers
from scripts.offline.steps import CACHE, PYTHON, ROOT, SITE, SOURCE

NAME = "localspec-offline"
MOST_BYTES = 60 * MIB
# Only linting, other tests, tables of prompts and downloads need these.
_LEFT_OUT = re.compile(
    "anthropic|ast-serialize|greenlet|grimp|hf-xet|import-linter|librt|mypy.*|ollama|openai|pip"
    "|playwright|pyarrow|ruff|tokenizers|types-.*"
)
_UNUSED_SOURCE = re.compile(r"vendor/llama\.cpp/(examples|benches|docs|models|tests)/|.*\.git(/|$)")
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 32))]


def locked_packages():
    system = {"sys_platform": "linux", "platform_machine": "x86_64", "python_version": PYTHON}
    system["python_full_version"] = f"{PYTHON}.0"
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    for each in (Requirement(line) for line in lines if not line.startswith("#")):
        if not _LEFT_OUT.fullmatch(each.name) and (not each.marker or each.marker.evaluate(system)):
            yield f"{each.name}{each.specifier}"


def gather(folder, work, reporter):
    def there(path):
        return folder / path.relative_to(ROOT)

    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in filter(None, tracked.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    reporter.notice("Fetching the packages")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    pip += ["--only-binary", ":all:", "--python-version", PYTHON, "--target", there(SITE)]
    subprocess.run(
        [*pip, *(f"--platform={it}" for it in _PLATFORMS), *locked_packages()], check=True
    )
    source = unpack_source(work, reporter, _UNUSED_SOURCE)
    shutil.move(source / "vendor" / "llama.cpp", there(SOURCE))
    shutil.move(source / "llama_cpp", there(SITE))
    (record := there(SITE) / f"{PACKAGE.replace('-', '_')}-{VERSION}.dist-info").mkdir()
    shutil.copy(source / "PKG-INFO", record / "METADATA")
    shutil.copytree(headers := ggml_headers.headers(), there(CACHE) / "localspec" / headers.name)
    for tests in list(there(SITE).glob("numpy/**/tests")):
        shutil.rmtree(tests)


def main():
    result, reporter = ROOT / "dist" / f"{NAME}.tar.xz", TerminalReporter()
    result.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        gather(folder := Path(work, NAME), Path(work), reporter)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        with tarfile.open(result, "w:xz", preset=2) as archive, reporter.task("Packing") as advance:
            for done, file in enumerate(files):
                archive.add(file, file.relative_to(work))
                advance(done / len(files))
    if (size := result.stat().st_size) > MOST_BYTES:
        return f"{result} has {size / MIB:.0f} MiB, and may have {MOST_BYTES // MIB}."
    reporter.notice(
        f"Wrote {result} ({size / MIB:.0f} MiB). On the other machine, run:",
        command=f"tar xf {result.name} && cd {NAME} && python3 -m scripts.offline.steps",
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
