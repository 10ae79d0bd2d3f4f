"""The workload that --prompts or --suite names."""

import re
import tomllib
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from localspec.errors import LocalspecError
from localspec.messages.case import Case, NoPromptError
from localspec.prompts.columns import ChosenColumns
from localspec.prompts.entries import read_entry
from localspec.prompts.inventory import Inventory
from localspec.prompts.reader import Inputs, Reader
from localspec.reporting import Reporter, counted

QUICK, FULL = "quick", "full"
_CATEGORIES_SHOWN, _PROMPTS_SHOWN, _CHARACTERS_SHOWN = 12, 10, 80
_SWEPT_CATEGORIES = ("code writing", "maths", "prose")  # A sweep runs each prompt many times.
_SPEED_BENCH = re.compile(r"speed-bench(?::(qualitative|throughput_\d+k))?")
_SPEED_BENCH_REPO = "nvidia/SPEED-Bench"  # Its licence forbids passing it on.
_SPEED_BENCH_LIMIT = 2
# Stands for a prompt that NVIDIA may not pass on either.
_PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED"


@dataclass(frozen=True)
class Workload:
    name: str
    cases: tuple[Case, ...]
    skipped: dict[str, int] = field(default_factory=dict)
    inventory: Inventory | None = None
    """Only the user's own prompts have one."""

    def first(self, count: int | None) -> Self:
        seen, cases = Counter[str](), []
        for case in self.cases:
            seen[case.category] += 1
            if count is None or seen[case.category] <= count:
                cases.append(case)
        return replace(self, cases=tuple(cases))

    def with_system(self, text: str | None) -> Self:
        if text is None:
            return self
        return replace(self, cases=tuple(case.with_system(text) for case in self.cases))

    @property
    def summary(self) -> str:
        counts = Counter(case.category for case in self.cases)
        text = f"The workload is {counted(len(self.cases), 'prompt')}"
        if len(counts) > 1:
            shown = (f"{name} {count:,}" for name, count in counts.most_common(_CATEGORIES_SHOWN))
            text += f", in {len(counts):,} categories: {', '.join(shown)}"
        return f"{text}, …." if len(counts) > _CATEGORIES_SHOWN else f"{text}."

    def lines(self) -> list[str]:
        """A dry run names every file that was read or left out, and shows the first prompts."""
        lines = self.inventory.lines(in_full=True) if self.inventory else []
        lines.append(self.summary)
        for number, case in enumerate(self.cases[:_PROMPTS_SHOWN], 1):
            start = " ".join(case.turns[0][: 4 * _CHARACTERS_SHOWN].split())
            more = "…" if len(start) > _CHARACTERS_SHOWN else ""
            lines.append(f"{number:>4}. {start[:_CHARACTERS_SHOWN]}{more}")
        return lines

    def to_json(self) -> dict[str, Any]:
        cases = [
            {"prompt": number, "category": case.category} | case.to_json()
            for number, case in enumerate(self.cases, 1)
        ]
        read = self.inventory.to_json() if self.inventory else None
        return {"workload": self.name, "prompts": cases, "skipped": self.skipped, "read": read}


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
