"""Requests for Python code, made from the docstrings of the standard library that runs this.

    python -m benchmarks.python_prompts train.jsonl test.jsonl

The two files share no module.
"""

import argparse
import ast
import json
import re
import sysconfig
import zlib
from pathlib import Path

LEFT_OUT = {"site-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo", "encodings"}
FORMS = {
    ast.FunctionDef: (
        "Write a Python function `{name}({arguments})`. {summary}",
        "Implement `{name}({arguments})` in Python. {summary}",
        "In Python, write a function for this: {summary}",
        "Write a Python function with a short example of its use. {summary}",
    ),
    ast.ClassDef: (
        "Write a Python class `{name}`. {summary}",
        "Implement this as a class in Python: {summary}",
    ),
}


def requests(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if type(node) not in FORMS or node.name.startswith("_"):
            continue
        summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
        if re.fullmatch(r"[A-Z].{30,160}\.", summary):
            names = [each.arg for each in node.args.args] if hasattr(node, "args") else []
            arguments = ", ".join(name for name in names if name not in ("self", "cls"))
            forms = FORMS[type(node)]
            form = forms[zlib.crc32(summary.encode()) % len(forms)]
            yield summary, form.format(name=node.name, arguments=arguments, summary=summary)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--source", type=Path, default=sysconfig.get_path("stdlib"))
    options = parser.parse_args()
    top, found = options.source, {}
    for path in sorted(top.rglob("*.py")):
        parts = path.relative_to(top).parts
        if not LEFT_OUT & set(parts):
            for summary, prompt in requests(path):
                found.setdefault(summary, (zlib.crc32(parts[0].encode()) % 8 == 0, prompt))
    for file, wanted in ((options.train, False), (options.test, True)):
        prompts = [prompt for is_test, prompt in found.values() if is_test == wanted]
        prompts.sort(key=lambda prompt: zlib.crc32(prompt.encode()))
        file.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
        print(f"{file}: {len(prompts)} prompts")


if __name__ == "__main__":
    main()
