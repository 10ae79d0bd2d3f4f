"""What is shown of a server whose terminal belongs to another program: nothing until that ends."""

from collections import deque

from rich.text import Text

from localspec.engine.events import Statistics
from localspec.server.failures import DISCONNECTED
from localspec.server.observer import Observer, RequestRecord
from localspec.ui.live.summary import request_line
from localspec.ui.terminal.console import plain

_FAILURES_KEPT = 10


class QuietView(Observer):
    def __init__(self) -> None:
        self._failures: deque[Text] = deque(maxlen=_FAILURES_KEPT)
        self._total, self._replies = Statistics(), 0

    def served(self, request: RequestRecord) -> None:
        if request.status not in (200, DISCONNECTED):
            self._failures.append(request_line(request))
        self._total = Statistics.total([self._total, *(it.statistics for it in request.finished)])
        self._replies += len(request.finished)

    def lines(self) -> list[Text]:
        total = self._total
        if not total.steps:
            return [*self._failures]
        figures = (
            f"{self._replies:,} repl{'y' if self._replies == 1 else 'ies'}",
            f"{total.tokens:,} tokens",
            f"{total.tokens_per_second:.1f} tok/s",
            f"{total.cached_tokens / total.prompt_tokens:.0%} of the prompts cached",
        )
        return [*self._failures, plain(" · ".join(figures), "dim")]
