"""The built wheel, in an environment of its own and outside the checkout."""

import ast
import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import PathDistribution, packages_distributions
from pathlib import Path

import pytest

from localspec import __version__

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("localspec-*.whl"))


@pytest.fixture(scope="module")
def installed(wheel):
    """It borrows our dependencies, but not our link to the checkout."""
    venv.create(folder := wheel.parent / "env", symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    subprocess.run([*PIP, "--python", folder, "install", "--no-deps", wheel], check=True)
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(program, *arguments, **variables):
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
        command = [Path(paths["scripts"], program), *map(str, arguments)]
        options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL}
        return subprocess.check_output(command, encoding="utf-8", **options)

    assert run("python", "-c", "import localspec; print(localspec.__file__)").startswith(
        str(folder)
    )
    return run


def test_chat_fit_and_bench_run_and_the_catalog_is_found(installed, tiny):
    def result(*arguments):
        return json.loads(installed("localspec", *arguments, "--json"))

    assert installed("localspec", "--version") == f"localspec {__version__}\n"
    assert len(result("fit", "--device", "RTX 4090")["plans"]) > 20
    assert len(result("chat", tiny, "-p", "Hi", "--max-tokens", 3)["tokens"]) == 3
    assert result("bench", tiny, "--max-tokens", 4, "--repeat", 1, "--draft", "lookup")["results"]


@pytest.mark.parametrize(
    ("line", "offered"),
    [("ch", "chat"), ("fit smollm2-1.", "smollm2-1.7b"), ("chat m --draft loo", "lookup")],
)
def test_the_shell_completes_commands_models_and_drafters(installed, line, offered):
    words = {"COMP_WORDS": f"localspec {line}", "COMP_CWORD": str(len(line.split()))}
    assert installed("localspec", _LOCALSPEC_COMPLETE="complete_bash", **words).split() == [offered]


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "localspec").rglob("*.*") if path.suffix != ".pyc")
    assert names == {path.relative_to(ROOT).as_posix() for path in files} | {
        "localspec/models.toml"
    }


def test_it_requires_all_that_it_imports(wheel):
    def normal(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    record = zipfile.Path(wheel, f"localspec-{__version__}.dist-info/")
    required = {normal(each) for each in PathDistribution(record).requires if "'dev'" not in each}
    imported = set()
    for path in (ROOT / "localspec").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
                imported |= {name.partition(".")[0] for name in names}
    providers = packages_distributions()
    outside = imported - {"localspec", *sys.stdlib_module_names}
    assert {normal(providers[name][0]) for name in outside} == required
