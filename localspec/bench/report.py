"""All that a benchmark found, and its form in JSON."""

from dataclasses import asdict, dataclass, field
from statistics import fmean, median
from typing import Any

from localspec.bench.conditions import Conditions, ModelFile, RunSettings
from localspec.drafters.request import NONE
from localspec.measure.measurements import CaseResult, grouped
from localspec.measure.methods import MethodInfo
from localspec.measure.results import ALL, Result, measure
from localspec.measure.verdict import verdict
from localspec.reporting import shell_command

_OF_A_PROMPT = (
    *("tokens_per_second", "speedup", "acceptance_rate", "tokens_per_step"),
    *("time_to_first_token", "seconds", "request_speedup"),
)


@dataclass
class Findings:
    """This grows while a benchmark runs, so that an interruption loses only the current case."""

    settings: RunSettings
    conditions: Conditions | None = None
    files: list[ModelFile] = field(default_factory=list)
    methods: dict[str, MethodInfo] = field(default_factory=dict)
    cases: list[CaseResult] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    rounds: int = 0
    calibration_seconds: float = 0.0
    interrupted: bool = False

    def skip(self, reason: str, count: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + count


class Report:
    def __init__(self, findings: Findings) -> None:
        assert findings.conditions is not None
        self.findings, self.conditions = findings, findings.conditions
        self.settings, cases = findings.settings, findings.cases
        self.categories = list(dict.fromkeys(case.category for case in cases))
        levels = len({case.concurrency for case in cases})
        comparisons = levels * max(1, sum(bool(it.drafters) for it in findings.methods.values()))
        self.results: list[Result] = []
        self.overall: list[Result] = []
        for name, method in findings.methods.items():
            # In a sweep of quants, a draft may not fit beside them all.
            if own := [case for case in cases if name in case.replies]:
                groups = grouped(own, lambda case: case.category).items()
                self.results += (measure(method, *group, comparisons) for group in groups)
                self.overall.append(measure(method, ALL, own, comparisons))
        self.outcome, self.verdict = verdict(findings.methods, cases, self.overall, self.results)
        if self.settings.sweep == "threads":
            best = max(self.results, key=lambda each: each.tokens_per_second or 0)
            if best.tokens_per_second:
                rate = f"{best.tokens_per_second:.1f} tokens/s"
                self.verdict += f" The highest speed was {rate}: {best.method} on {best.category}."

    @property
    def prompt_tokens(self) -> dict[str, int]:
        lengths = [case.replies[NONE].statistics.prompt_tokens for case in self.findings.cases]
        return {"min": min(lengths), "median": round(median(lengths)), "max": max(lengths)}

    @property
    def prefill_rate(self) -> float | None:
        return _prefill_rate(self.findings.cases)

    def prompt_rows(self) -> list[dict[str, Any]]:
        """Return a row for each prompt and method, over all of its turns and rounds."""
        prompts = grouped(self.findings.cases, lambda case: (case.prompt, case.category))
        return [
            _prompt_row(method, own)
            for _, cases in sorted(prompts.items(), key=lambda each: each[0][0])
            for name, method in self.findings.methods.items()
            if (own := [case for case in cases if name in case.replies])
        ]

    def to_json(self) -> dict[str, Any]:
        findings, methods = self.findings, self.findings.methods
        return {
            **asdict(self.conditions),
            **self.settings._asdict(),
            "command": shell_command(self.settings.command),
            "files": list(map(asdict, findings.files)),
            "prompt_tokens": self.prompt_tokens,
            "prefill_tokens_per_second": self.prefill_rate,
            "rounds": findings.rounds,
            "skipped": findings.skipped,
            "interrupted": findings.interrupted,
            "calibration_seconds": findings.calibration_seconds,
            "flags": {name: each.flags for name, each in methods.items() if not each.server},
            "servers": {name: each.server for name, each in methods.items() if each.server},
            "results": [_record(result) for result in self.results],
            "overall": [_record(result) for result in self.overall],
            "by_prompt": self.prompt_rows(),
            "outcome": self.outcome,
            "verdict": self.verdict,
        }


def _prompt_row(method: MethodInfo, cases: list[CaseResult]) -> dict[str, Any]:
    result = measure(method, cases[0].category, cases)
    plain, own = ([case.replies[name].statistics for case in cases] for name in (NONE, method.name))
    return {
        "prompt": cases[0].prompt,
        "category": result.category,
        "method": method.name,
        "turns": len({case.turn for case in cases}),
        "rounds": len({case.round for case in cases}),
        "prompt_tokens": round(fmean(each.prompt_tokens for each in plain)),
        "reply_tokens": round(fmean(each.tokens for each in own)),
        "prefill_tokens_per_second": None if method.server else _prefill_rate(cases),
        **{name: getattr(result, name) for name in _OF_A_PROMPT},
        "identical": bool(result.identical),
    }


def _prefill_rate(cases: list[CaseResult]) -> float | None:
    timed = [case for case in cases if case.replies[NONE].prefill_seconds]
    seconds = sum(case.replies[NONE].prefill_seconds for case in timed)
    return sum(case.prefill_tokens for case in timed) / seconds if timed else None


def _record(result: Result) -> dict[str, Any]:
    return vars(result) | {"differences": [each._asdict() for each in result.differences]}
