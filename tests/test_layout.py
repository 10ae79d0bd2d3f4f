"""The rules of the source that no linter holds."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("localspec", "tests", "testkit", "benchmarks", "scripts")


def test_no_folder_has_over_sixteen_modules():
    counts = Counter(path.parent for name in FOLDERS for path in (ROOT / name).rglob("*.py"))
    assert len(counts) > 40 and [folder for folder, count in counts.items() if count > 16] == []


def test_no_class_name_has_two_meanings():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "localspec").rglob("*.py"))
    names = Counter(it.name for tree in trees for it in tree.body if isinstance(it, ast.ClassDef))
    assert len(names) > 300 and [name for name, count in names.items() if count > 1] == []
