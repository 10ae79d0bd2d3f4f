"""A report to paste into an issue. It holds no prompt, reply or folder name."""

import re

from localspec.bench import tables
from localspec.bench.report import Report

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#@]")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def as_markdown(report: Report) -> str:
    conditions, verdict = report.conditions, report.verdict
    for method in report.findings.methods.values():
        for draft in method.drafters.specs:
            verdict = verdict.replace(draft.info.reference, draft.name)
    title, *facts = tables.heading(report)
    facts.append(
        f"localspec {conditions.version}, llama-cpp-python {conditions.llama_cpp_python}, "
        f"{conditions.system}, context {conditions.context:,}, {conditions.kv_type} cache"
    )
    blocks = [
        f"## localspec bench: {_text(title)}",
        _text(verdict),
        "\n".join(f"- {_text(fact)}" for fact in facts),
        *map(_table, [*tables.summary(report), tables.by_category(report)]),
    ]
    return "\n\n".join(blocks) + "\n"


def _table(grid: tables.Grid) -> str:
    rule = ["---" if column < grid.labels else "--:" for column in range(len(grid.headings))]
    rows = [map(_text, grid.headings), rule, *(map(_text, row) for row in grid.rows)]
    return "\n".join([f"### {grid.title}", "", *(f"| {' | '.join(row)} |" for row in rows)])


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _CONTROLS.sub(" ", text))
