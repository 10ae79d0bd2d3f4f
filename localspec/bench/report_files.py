"""The files of --report, each in the format that its extension says."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from localspec.bench import tables
from localspec.bench.markdown import CONTROLS, as_markdown
from localspec.bench.report import Report
from localspec.errors import LocalspecError
from localspec.store.files import replacing

_NOT_WRITTEN = re.compile(r"\.(html?|pdf|xlsx?|ods|docx?|png|jpe?g|svg|xml|ya?ml|jsonl|gguf)")
_OF_THE_RUN = (
    *("model", "backend", "cpu", "gpus", "ram_bytes", "files", "kernels", "system"),
    *("version", "llama_cpp_python", "command"),
)
# A spreadsheet that expects another separator begins a cell after that one, quoted or not.
_FORMULA = re.compile(r"""(^|[,;])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise LocalspecError(
            f"Cannot write the report to {path}.", "Name a file in a folder that you can write to."
        )
    for given in inputs:
        if path.exists() and os.path.exists(given) and path.samefile(given):  # noqa: PTH110
            raise LocalspecError(f"The report would replace {path}.", "Name another file.")
    if _NOT_WRITTEN.fullmatch(path.suffix.lower()):
        raise LocalspecError(
            f"A report cannot be written as {path.suffix}.", "End its name in .md, .csv or .json."
        )


def write_report(report: Report, path: Path) -> None:
    match path.suffix.lower():
        case ".json":
            text = json.dumps(report.to_json(), indent=1) + "\n"
        case ".csv":
            text = _as_table(report, ",")
        case ".tsv":
            text = _as_table(report, "\t")
        case _:
            text = as_markdown(report)
    if os.access(path.parent, os.W_OK) and (path.is_file() or not path.exists()):
        with replacing(path) as scratch:
            scratch.write_bytes(text.encode(errors="replace"))
    else:  # such as /dev/stdout
        path.write_bytes(text.encode(errors="replace"))


def _as_table(report: Report, separator: str) -> str:
    """Every row names the machine, so that several people's files can be joined."""
    run = report.to_json()
    run |= {"gpus": tables.gpus_text(report), "files": tables.files_text(report)}
    rows = [row | {name: run[name] for name in _OF_THE_RUN} for row in run["by_prompt"]]
    writer = csv.writer(output := io.StringIO(), delimiter=separator)
    writer.writerow(rows[0])
    writer.writerows(map(_cell, row.values()) for row in rows)
    text = output.getvalue()
    return text if text.isascii() else f"\ufeff{text}"  # Without the mark, Excel misreads UTF-8.


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", CONTROLS.sub(" ", value))
    return round(value, 4) if isinstance(value, float) else value
