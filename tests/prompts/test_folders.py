"""What is read in a folder, what is left out, and what is said of both."""

import os
import random
import subprocess

import pytest

from localspec.errors import LocalspecError
from localspec.prompts.reader import Inputs, Reader
from localspec.store.folders import documents
from testkit.pairs import Notices
from testkit.prompt_files import TEN, in_each_format, saved

LINES = (
    *("*", "!*/", "!*.py", "*.log", "!keep.log", "a/", "/a", "a/*", "!a/b", "a/**", "**/b", "b/"),
    *("!b/", "!a/", "a/b/", "/*", "!/a", "/x.py", "a/*.log", "b", "*/", "a/**/x.py", "[ab]"),
    *("# x.py", "", "x.py  ", "!"),
)


def names(top):
    return sorted(path.relative_to(top).as_posix() for path in documents(top, lambda *_: None))


def read(*paths, excluded=(), for_training=True):
    inputs, notices = Inputs(list(map(str, paths)), excluded=excluded), Notices()
    reader = Reader(inputs, notices, for_training=for_training)
    return {count.path.name: content for count, content in reader}, reader.inventory, notices


def test_it_ignores_what_git_ignores(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    subprocess.run(["git", "init", "-q", top := tmp_path / "project"], check=True)
    for folder in ("", "a", "b", "a/b", "a/b/a", "b/a"):
        for name in ("x.py", "y.log", "keep.log"):
            saved(top / folder / name, "x")
    files = top / ".gitignore", top / "a" / ".gitignore", top / ".git/info/exclude"
    counts = set()
    for chance in map(random.Random, range(150)):
        for path in (*files, tmp_path / "git" / "ignore"):
            saved(path, "\n".join(chance.sample(LINES, chance.randint(0, 3))))
        listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=top)
        assert names(top) == sorted(it for it in listed.decode().split() if ".git" not in it)
        counts.add(len(names(top)))
    assert len(counts) > 10


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_ignore_file_of_a_parent_holds_however_it_was_saved(tmp_path, encoding):
    saved(tmp_path / ".gitignore", "*.log\r\n# Café\r\nsrc/\r\n".encode(encoding))
    saved(tmp_path / "src" / "debug.log", "x"), saved(tmp_path / "src" / "app.py", "x")
    assert names(tmp_path / "src") == ["app.py"]  # It was named, so it is entered.
    assert names(tmp_path / "src" / ".." / "src") == ["app.py"]
    (tmp_path / "src" / ".git").mkdir()
    assert names(tmp_path / "src") == ["app.py", "debug.log"]


def test_each_file_is_read_as_what_it_is_or_left_out_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formats = in_each_format(TEN)
    for name, content in {
        ".gitignore": "*.log",
        ".env": "KEY=1",
        "server.pem": "-----BEGIN",
        "debug.log": "A line of the log",
        "node_modules/x.js": "x",
        "logo.png": b"\x89PNG\0\0",
        "old.txt": "Café".encode("cp1252"),
        "app.py": "print(1)",
        "notes.txt": "A paragraph that is\nwrapped by hand, and\ngoes on.",
        "requirements.txt": "numpy\ntorch",
        "package.json": '{"name": "x"}',
        "tsconfig.json": "{ // a comment\n}",
        "cities.csv": "year,city\n1990,Oslo\n1991,Lima",
        "cut.json": formats["sharegpt.json"][:500],
        "sharegpt.json": formats["sharegpt.json"],
        "commas.csv": formats["commas.csv"] + "11,,\n",
    }.items():
        saved(tmp_path / name, content)
    found, inventory, _ = read(".")
    assert {name for name, each in found.items() if each.cases} == {"sharegpt.json", "commas.csv"}
    assert {name for name, each in found.items() if each.document} == {
        *("app.py", "notes.txt", "requirements.txt", "package.json", "tsconfig.json")
    }
    said = "\n".join(inventory.lines())
    for line in (
        '  commas.csv (CSV, column "prompt"): 10 prompts; skipped 1: an empty prompt',
        "  sharegpt.json (ShareGPT): 10 prompts",
        "Left out, ignored by .gitignore: debug.log",
        "Left out, hidden: .env, .gitignore",
        "Left out, may hold a secret: server.pem",
        "Left out, made by a tool: node_modules",
        "Left out, not text: logo.png",
        "(--column picks one): cities.csv",
        "Save it as UTF-8: old.txt",
    ):
        assert line in said
    assert "not JSON" in inventory.left_out[tmp_path / "cut.json"]
    assert set(read(".", for_training=False)[0]) == {"sharegpt.json", "commas.csv", "notes.txt"}
    found, inventory, _ = read(".", "debug.log")
    assert "debug.log" in found and tmp_path / "debug.log" not in inventory.left_out


@pytest.mark.parametrize("pattern", ["tests", "tests/", "./tests", "project/tests", "**/test_*.py"])
def test_exclude_takes_a_pattern_or_a_path(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "project" / "tests" / "test_a.py", "x"), saved(tmp_path / "project/a.py", "x")
    found, inventory, notices = read("project", excluded=[pattern, "tsets"])
    assert list(found) == ["a.py"]
    assert list(inventory.left_out.values()) == ["excluded by --exclude"]
    assert notices.text.count("matches nothing") == notices.text.count("tsets") == 1


def test_source_code_holds_no_prompts_to_measure(tmp_path):
    with pytest.raises(LocalspecError, match="is Python, and not a file of prompts"):
        read(saved(tmp_path / "app.py", "print(1)"), for_training=False)
