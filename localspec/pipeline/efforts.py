"""From a level of reasoning to the variables that one template wants for it.

Families differ in their levels, and some templates refuse any other, so each is tried out. With no
level, no variable is set, and the template's own default holds.
"""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import get_args

from localspec.sampling import Level

LEVELS: tuple[str, ...] = get_args(Level)
EFFORT = "reasoning_effort"
_USUAL, _NONE = ("low", "medium", "high"), ("none", "no_think")
# Each family has its own name for the switch, and ignores those of the others.
_ON = {"enable_thinking": True, "thinking": True}
_OFF = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}

Variables = Mapping[str, object]


class Efforts:
    def __init__(self, source: str, try_out: Callable[[Variables], str | None]) -> None:
        """`try_out` returns a prompt made with these variables, or None if the template fails."""
        self._source, self._try_out = source, try_out

    def variables(self, reasoning: str | None, given: Variables) -> dict[str, object]:
        """The variables that the client has `given` take precedence."""
        chosen: Variables = {}
        if reasoning in LEVELS:
            chosen = {**_ON, EFFORT: reasoning}
        elif reasoning:
            chosen = self._switch[reasoning == "on"]
        merged = {**chosen, **given}
        if (level := merged.get(EFFORT)) in LEVELS:
            merged[EFFORT] = self._nearest(str(level))
        return merged

    @cached_property
    def has_switch(self) -> bool:
        off = self._try_out(_OFF)
        return bool(self._no_effort) or off not in (None, self._try_out(_ON))

    @cached_property
    def has_levels(self) -> bool:
        return len({self._try_out({**_ON, EFFORT: level}) for level in self._levels}) > 1

    @cached_property
    def _switch(self) -> tuple[Variables, Variables]:
        """These are for off and for on. A model that cannot stop reasoning does the least."""
        if self._no_effort and self._try_out(_OFF) == self._try_out(_ON):
            off = {**_OFF, EFFORT: self._no_effort}
            is_off_anyway = self._try_out(_ON) == self._try_out(off)
            return off, {**_ON, EFFORT: "medium"} if is_off_anyway else _ON
        return _OFF if self.has_switch or not self.has_levels else {EFFORT: LEVELS[0]}, _ON

    @cached_property
    def _no_effort(self) -> str:
        """Some families switch reasoning off by a level of its own."""
        levels = filter(self._names, _NONE if EFFORT in self._source else ())
        return next((each for each in levels if self._try_out({**_OFF, EFFORT: each})), "")

    @cached_property
    def _levels(self) -> list[str]:
        known = (level for level in LEVELS if level in _USUAL or self._names(level))
        return [level for level in known if self._try_out({**_ON, EFFORT: level}) is not None]

    def _nearest(self, level: str) -> str:
        """Of two that are as near, the higher is taken."""
        asked = LEVELS.index(level)
        return min(self._levels[::-1], key=lambda x: abs(LEVELS.index(x) - asked), default=level)

    def _names(self, level: str) -> bool:
        return bool(re.search(rf"""["']{level}["']""", self._source))
