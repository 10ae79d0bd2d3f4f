"""The prompts of a benchmark."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

from localspec.messages.case import Case
from localspec.prompts.inventory import Inventory
from localspec.reporting import counted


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

    @property
    def summary(self) -> str:
        counts = Counter(case.category for case in self.cases)
        shown = ", ".join(f"{name} {count:,}" for name, count in counts.most_common(12))
        parts = f", in {len(counts):,} categories: {shown}{', …' * (len(counts) > 12)}"
        return f"The workload is {counted(len(self.cases), 'prompt')}{parts * (len(counts) > 1)}."

    def to_json(self) -> dict[str, Any]:
        cases = [
            {"prompt": number, "category": case.category} | case.to_json()
            for number, case in enumerate(self.cases, 1)
        ]
        read = self.inventory.to_json() if self.inventory else None
        return {"workload": self.name, "prompts": cases, "skipped": self.skipped, "read": read}
