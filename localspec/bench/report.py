"""All that a benchmark found, and its form in JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from localspec.bench.measurements import CaseResult
from localspec.bench.methods import Method
from localspec.bench.results import Result, measure, overall
from localspec.bench.verdict import verdict


@dataclass(frozen=True)
class Conditions:
    model: str
    backend: str
    system: str
    version: str
    llama_cpp_python: str
    workload: str
    sweep: str | None
    context: int
    kv_type: str
    max_tokens: int
    temperature: float
    seed: int


@dataclass
class Findings:
    """This grows while a benchmark runs, so that an interruption loses only the current case."""

    conditions: Conditions | None = None
    methods: dict[str, Method] = field(default_factory=dict)
    added_bytes: dict[str, int] = field(default_factory=dict)
    cases: list[CaseResult] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    rounds: int = 0
    calibration_seconds: float = 0.0
    interrupted: bool = False


class Report:
    def __init__(self, findings: Findings) -> None:
        assert findings.conditions is not None
        self.findings, self.conditions = findings, findings.conditions
        self.categories = list(dict.fromkeys(case.category for case in findings.cases))
        self.results: list[Result] = []
        self.overall: list[Result] = []
        for name, added in findings.added_bytes.items():
            # In a sweep of quants, a draft may not fit beside them all.
            if cases := [case for case in findings.cases if name in case.replies]:
                own = [measure(name, *group, added) for group in _by_category(cases)]
                self.results += own
                self.overall.append(overall(own, cases))
        self.verdict = verdict(list(findings.methods.values()), self.overall, self.results)

    def to_json(self) -> dict[str, Any]:
        findings = self.findings
        return asdict(self.conditions) | {
            "rounds": findings.rounds,
            "skipped": findings.skipped,
            "interrupted": findings.interrupted,
            "calibration_seconds": findings.calibration_seconds,
            "flags": {
                name: method.drafters.request.flags() for name, method in findings.methods.items()
            },
            "results": [_record(result) for result in self.results],
            "overall": [_record(result) for result in self.overall],
            "verdict": self.verdict,
        }


def _by_category(cases: Sequence[CaseResult]) -> list[tuple[str, list[CaseResult]]]:
    groups: dict[str, list[CaseResult]] = {}
    for case in cases:
        groups.setdefault(case.category, []).append(case)
    return list(groups.items())


def _record(result: Result) -> dict[str, Any]:
    return vars(result) | {"differences": [each._asdict() for each in result.differences]}
