"""The workload that --prompts or --suite names."""

import re
import tomllib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from localspec.bench.workload import Workload
from localspec.errors import LocalspecError
from localspec.messages.case import Case, NoPromptError
from localspec.prompts.columns import ChosenColumns
from localspec.prompts.entries import read_entry
from localspec.prompts.reader import Inputs, Reader
from localspec.reporting import Reporter

QUICK, FULL = "quick", "full"
_SWEPT_CATEGORIES = ("code writing", "maths", "prose")  # A sweep runs each prompt many times.
_SPEED_BENCH = re.compile(r"speed-bench(?::(qualitative|throughput_\d+k))?")
_SPEED_BENCH_REPO = "nvidia/SPEED-Bench"  # Its licence forbids passing it on.
_SPEED_BENCH_LIMIT = 2
# Stands for a prompt that NVIDIA may not pass on either.
_PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED"


def choose_workload(
    inputs: Inputs,
    suite: str | None,
    limit: int | None,
    reporter: Reporter,
    *,
    for_sweep: bool,
) -> Workload:
    """`limit` is the most prompts of each category, in place of a suite's own."""
    if inputs.names:
        return _own_prompts(inputs, reporter).first(limit)
    workload = _load_suite(suite or QUICK, limit, reporter)
    if suite is None and for_sweep:
        cases = tuple(case for case in workload.cases if case.category in _SWEPT_CATEGORIES)
        return replace(workload, cases=cases)
    return workload


def _own_prompts(inputs: Inputs, reporter: Reporter) -> Workload:
    reader = Reader(inputs, reporter)
    cases = tuple(case for _, content in reader for case in content.cases)
    if not cases:
        reporter.notice("\n".join(reader.inventory.lines()))
        raise LocalspecError(
            f"{inputs.label} holds no prompts.", "Name a file of them: text, CSV, TSV or JSON."
        )
    name = ", ".join(path.name for path in inputs.paths)
    return Workload(name, cases, dict(reader.inventory.skipped), reader.inventory)


def _case_from(entry: object) -> Case:
    return read_entry(entry, ChosenColumns())[1]


def _load_suite(name: str, limit: int | None, reporter: Reporter) -> Workload:
    name = name.strip().lower()
    if name in (QUICK, FULL):
        text = Path(__file__).with_name("suite.toml").read_text(encoding="utf-8")
        suite = Workload(name, tuple(map(_case_from, tomllib.loads(text)["prompts"])))
        return suite.first(limit or (1 if name == QUICK else None))
    if found := _SPEED_BENCH.fullmatch(name):
        whole = _speed_bench(found[1] or "qualitative", reporter)
        sample = whole.first(limit or _SPEED_BENCH_LIMIT)
        if len(sample.cases) < len(whole.cases):
            reporter.notice(
                f"Using {len(sample.cases):,} of its {len(whole.cases):,} prompts. "
                "--limit N takes N of each category."
            )
        return replace(sample, name=name)
    raise LocalspecError(
        f"There is no suite called {name}.",
        f"Choose {QUICK}, {FULL}, speed-bench or speed-bench:throughput_1k (to _32k), or give "
        "your own with --prompts FILE.",
    )


def _speed_bench(config: str, reporter: Reporter) -> Workload:
    from localspec.models.hub.datasets import download_split  # The Hub client is slow to import.

    cases, skipped = [], Counter[str]()
    for path in download_split(_SPEED_BENCH_REPO, config, reporter):
        for row in _read_rows(path):
            try:
                case = _case_from(row)
            except (ValueError, LookupError, NoPromptError):
                skipped["no usable turns"] += 1
                continue
            if any(turn.lstrip().startswith(_PLACEHOLDER) for turn in case.turns):
                skipped["text to be fetched from its source"] += 1
            else:
                cases.append(case)
    if not cases:
        raise LocalspecError(
            f"None of the {skipped.total():,} rows of SPEED-Bench's {config} holds its prompt.",
            "Choose another part of it, or fetch the texts as its page says and use --prompts.",
        )
    return Workload(config, tuple(cases), dict(skipped))


def _read_rows(path: Path) -> list[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows: list[dict[str, Any]] = file.read(["category", "turns"]).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise LocalspecError(
            f"{path} is not a readable Parquet file.",
            f"Delete {path.resolve()}, and run the command again.",
        ) from error
    return rows
