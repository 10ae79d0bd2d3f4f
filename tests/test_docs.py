"""The manual against the program."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer

from localspec.cli.app import app
from scripts.write_commands_page import PAGE, page
from testkit.models.minilm import write_minilm

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
PROGRAM = typer.main.get_command(app)


def blocks(text, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_page_of_commands_is_current():
    assert PAGES[PAGE] == page(), "Run scripts/write_commands_page.py."


@pytest.mark.parametrize("name", PROGRAM.commands)
def test_each_help_has_examples(name):
    assert re.search(rf"Examples:\n.*localspec {name}", PROGRAM.commands[name].help)


def test_every_command_that_is_shown_is_understood():
    code = "\n".join(block for text in PAGES.values() for block in blocks(text, "sh|console|text"))
    shown = re.findall(
        rf"(?:^|\$ |\| |    )(?:localspec|python3 run\.py) ((?:{'|'.join(PROGRAM.commands)})\b.*)",
        code.replace("\\\n  ", ""),
        re.MULTILINE,
    )
    assert len(shown) > 50
    for line in shown:
        name, *arguments = shlex.split(re.split(r"  | > | \| ", line)[0])
        PROGRAM.commands[name].make_context(name, arguments)  # It raises for wrong usage.


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for path, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / name).resolve() if name else path
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert target.exists() and anchor in ("", *anchors), f"{path.name}: {name}#{anchor}"
        assert path.parent == ROOT or f"(docs/{path.name})" in PAGES[ROOT / "README.md"]


def test_the_examples_of_the_python_api_run(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_minilm(tmp_path / "minilm.gguf")
    examples = blocks(PAGES[ROOT / "docs" / "python.md"], "python")
    for example in examples:
        exec(example.replace('"smollm2-1.7b"', repr(str(tiny))), {})
    assert len(examples) == 4 and "tokens/s" in capsys.readouterr().out


def test_every_source_file_that_is_named_exists():
    named = {name for text in PAGES.values() for name in re.findall(r"`(\w+/[\w/]+\.py)`", text)}
    assert len(named) > 20
    assert [
        n for n in named if not ((ROOT / n).exists() or (ROOT / "localspec" / n).exists())
    ] == []


def test_the_trace_of_a_request_only_goes_down():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers, page = contracts["contracts"][0]["layers"], PAGES[ROOT / "docs" / "architecture.md"]
    trace = page.partition("## One chat request")[2].partition("\n## ")[0]
    places = [
        next(at for at, it in enumerate(layers) if name in it.split(" | "))
        for name in re.findall(r"^\d+\. `(\w+)/", trace, re.MULTILINE)
    ]
    assert 5 < len(places) <= 15 and places == sorted(set(places))


def test_the_manual_is_short_and_each_page_begins_with_an_example():
    pages = {path: text for path, text in PAGES.items() if path.parent == ROOT / "docs"}
    written = [text for path, text in pages.items() if path != PAGE]
    assert len(pages) <= 16 and sum(len(text.split()) for text in written) <= 20_000
    for text in written:
        assert re.search(r"```|Suppose", text.partition("\n## ")[0]), text.partition("\n")[0]
