"""The live meter under a streaming reply, and each drafter's colour in it and in the text."""

from collections import defaultdict, deque
from collections.abc import Sequence

from rich.style import Style
from rich.text import Text

from localspec.drafters.kinds.lookup import LOOKUP
from localspec.engine.events import PrefillProgress, Statistics, Step
from localspec.engine.spec_decode.model_free import GRAMMAR
from localspec.llm.jobs import LoadedModel
from localspec.ui.terminal.console import plain, speedup_color

_MAX_WIDTH = 80
_WINDOW_SECONDS = 2.0
_SPARK_SECONDS = 0.25  # between the sparkline's bars
_SPARKS = "▁▂▃▄▅▆▇█"
_PAUSED_AFTER = 8  # steps without a draft
_FRAME = "bright_black"
# Each drafter has one colour for its label, and one behind its text.
_LOOKUP_COLORS = ("magenta", "#5f005f")
_GRAMMAR_COLORS = ("green", "#005f00")
_MODEL_COLORS = (("cyan", "#005f5f"), ("yellow", "#5f5f00"), ("blue", "#00005f"))


class Palette:
    def __init__(self, drafters: Sequence[str], *, color: bool) -> None:
        self._color = color
        models = [name for name in drafters if name != LOOKUP]
        # A server may have loaded its model again, with a drafter that is not among these.
        self._colors = defaultdict[str, tuple[str, str]](lambda: _MODEL_COLORS[-1])
        self._colors |= {LOOKUP: _LOOKUP_COLORS, GRAMMAR: _GRAMMAR_COLORS} | {
            name: _MODEL_COLORS[index % len(_MODEL_COLORS)] for index, name in enumerate(models)
        }

    def label(self, drafter: str) -> Style:
        return Style(color=self._colors[drafter][0])

    def tint(self, drafter: str) -> Style:
        """The text's colour is set too, so that it reads on light and dark terminals alike."""
        if not self._color:
            return Style(underline=True) if drafter == LOOKUP else Style(reverse=True)
        return Style(color="bright_white", bgcolor=self._colors[drafter][1])


class Meter:
    def __init__(self, model: LoadedModel, *, color: bool, keys: str = "^C stop · ^T tint") -> None:
        self._model, self._keys = model, keys
        self.palette = Palette(model.drafters, color=color)
        self._statistics = Statistics()
        self._window: deque[tuple[float, int]] = deque()  # (elapsed, tokens so far)
        self._rates: deque[float] = deque(maxlen=_MAX_WIDTH)
        self._next_spark = 0.0
        self._prefill: PrefillProgress | None = PrefillProgress(0, 0)
        self._last_draft: Sequence[str] = ()
        self._since_draft = 0
        self._used = 0

    def update(self, event: PrefillProgress | Step) -> None:
        if isinstance(event, PrefillProgress):
            self._prefill = event
            return
        self._prefill, self._used = None, event.context_used
        self._statistics.add(event)
        self._since_draft = 0 if event.drafted else self._since_draft + 1
        self._last_draft = event.drafted or self._last_draft
        self._window.append((event.elapsed, self._statistics.tokens))
        while len(self._window) > 2 and event.elapsed - self._window[1][0] >= _WINDOW_SECONDS:
            self._window.popleft()
        if self.rate and event.elapsed >= self._next_spark:
            self._rates.append(self.rate)
            self._next_spark = event.elapsed + _SPARK_SECONDS

    @property
    def rate(self) -> float:
        if len(self._window) < 2:
            return 0.0
        (start, before), (end, after) = self._window[0], self._window[-1]
        return (after - before) / (end - start) if end > start else 0.0

    def lines(
        self, width: int, *, tinted: bool, footer: str = "", idle: bool = False
    ) -> list[Text]:
        inner = max(min(width - 1, _MAX_WIDTH) - 4, 12)
        speed = Text.assemble((f"{self.rate:.1f}" if self.rate else "–", "bold"), " tok/s  ")
        speedup = self._speedup()
        speed += self._sparkline(inner - speed.cell_len - speedup.cell_len - 2)
        per_step = Text.assemble(
            (f"{self._statistics.tokens_per_step:.2f}", "bold"), " tokens/step"
        )
        keys = Text(self._keys, "dim")
        if gain := self._model.learned_gain:
            footer = " · ".join(filter(None, (f"learned {gain - 1:+.0%} (est.)", footer)))
        activity = Text("○ waiting for requests", "dim") if idle else self._activity()
        return [
            _edge("╭╮", plain(self._model.name, "bold"), plain(self._model.backend), inner),
            _row(speed, speedup, inner),
            _row(self._acceptance(inner // 4), per_step, inner),
            _row(activity, self._context_used(inner // 8), inner),
            _edge(
                "╰╯", self._legend() if tinted else plain(footer), Text() if tinted else keys, inner
            ),
        ]

    def _speedup(self) -> Text:
        ratio = self._statistics.estimated_speedup
        if ratio is None or not self._model.drafters:
            return Text()
        color = speedup_color(ratio)
        return Text.assemble((f"{ratio:.2f}×", f"bold {color}"), " plain ", ("(est.)", "dim"))

    def _sparkline(self, width: int) -> Text:
        rates = list(self._rates)[-width:] if width > 0 else []
        highest, top = max(rates, default=0), len(_SPARKS) - 1
        return Text("".join(_SPARKS[round(top * rate / highest)] for rate in rates), "green")

    def _acceptance(self, width: int) -> Text:
        rate = self._statistics.acceptance_rate
        figure = "  –" if rate is None else f"{rate:4.0%}"
        return Text.assemble((figure, "bold"), " accepted  ", _bar(rate or 0, width, "green"))

    def _activity(self) -> Text:
        if prefill := self._prefill:
            task = f"prefilling {prefill.drafter or 'the prompt'}"
            return plain(f"◌ {task} {prefill.done / max(prefill.total, 1):.0%}", "dim")
        if not self._model.drafters:
            return Text("○ plain decoding", "dim")
        if self._since_draft >= _PAUSED_AFTER:
            return Text("○ paused: not paying", "yellow")
        if not self._last_draft:
            return Text("◌ starting", "dim")
        # The drafter of most of the last draft, and the whole draft's length.
        drafter = max(self._last_draft, key=self._last_draft.count)
        return plain(f"● ×{len(self._last_draft)} {drafter}", self.palette.label(drafter))

    def _context_used(self, width: int) -> Text:
        share = self._used / self._model.context
        bar = _bar(share, width, "yellow" if share > 0.85 else "blue")
        return Text.assemble(bar, f" {self._used:,}/{self._model.context:,} ctx")

    def _legend(self) -> Text:
        names = self._model.drafters
        return Text(" ").join(plain(f" {name} ", self.palette.tint(name)) for name in names)


def _bar(share: float, width: int, color: str) -> Text:
    filled = round(share * width)
    return Text.assemble(("━" * filled, color), ("┄" * (width - filled), _FRAME))


def _spread(left: Text, right: Text, width: int, filler: str) -> Text:
    right.truncate(width * 2 // 3, overflow="ellipsis")
    left.truncate(width - right.cell_len - 1, overflow="ellipsis")
    return Text.assemble(left, (filler * (width - left.cell_len - right.cell_len), _FRAME), right)


def _row(left: Text, right: Text, inner: int) -> Text:
    return Text.assemble(("│ ", _FRAME), _spread(left, right, inner, " "), (" │", _FRAME))


def _edge(corners: str, left: Text, right: Text, inner: int) -> Text:
    left, right = (Text.assemble(" ", label, " ") if label else label for label in (left, right))
    middle = _spread(left, right, inner, "─")
    return Text.assemble((f"{corners[0]}─", _FRAME), middle, (f"─{corners[1]}", _FRAME))
