"""The prompts of a benchmark."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

from localspec.chat.conversation import Message


@dataclass(frozen=True)
class Case:
    category: str
    turns: tuple[str, ...]
    history: tuple[Message, ...] = ()
    # A sweep sets these in place of the flags.
    temperature: float | None = None
    template: str | None = None
    stop: tuple[str, ...] = ()

    def with_system(self, text: str) -> Self:
        rest = (message for message in self.history if message.role != "system")
        return replace(self, history=(Message("system", text), *rest))


@dataclass(frozen=True)
class Workload:
    name: str
    cases: tuple[Case, ...]
    skipped: dict[str, int] = field(default_factory=dict)

    def first(self, count: int | None) -> Self:
        seen, cases = Counter[str](), []
        for case in self.cases:
            seen[case.category] += 1
            if count is None or seen[case.category] <= count:
                cases.append(case)
        return replace(self, cases=tuple(cases))
