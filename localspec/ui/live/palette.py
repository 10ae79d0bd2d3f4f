"""Each drafter's colour, the same in the meter and in tinted text."""

from collections.abc import Sequence

from rich.style import Style

from localspec.drafters.kinds.lookup import LOOKUP
from localspec.engine.spec_decode.free_drafter import GRAMMAR

# (for labels, behind text)
_LOOKUP_COLORS = ("magenta", "#5f005f")
_GRAMMAR_COLORS = ("green", "#005f00")
_MODEL_COLORS = (("cyan", "#005f5f"), ("yellow", "#5f5f00"), ("blue", "#00005f"))


class Palette:
    def __init__(self, drafters: Sequence[str], *, color: bool) -> None:
        self.drafters = drafters
        self._color = color
        models = [name for name in drafters if name != LOOKUP]
        self._colors = {LOOKUP: _LOOKUP_COLORS, GRAMMAR: _GRAMMAR_COLORS} | {
            name: _MODEL_COLORS[index % len(_MODEL_COLORS)] for index, name in enumerate(models)
        }

    def label(self, drafter: str) -> Style:
        return Style(color=self._colors[drafter][0])

    def tint(self, drafter: str) -> Style:
        """The text's colour is set too, so that it reads on light and dark terminals alike."""
        if not self._color:
            return Style(underline=True) if drafter == LOOKUP else Style(reverse=True)
        return Style(color="bright_white", bgcolor=self._colors[drafter][1])
