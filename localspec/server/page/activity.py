"""The figures of the latest requests, whichever client sent them. None of their text is kept."""

import time
from collections import deque
from itertools import count

from localspec.engine.events import Statistics
from localspec.server.dialects.parsing import Json
from localspec.server.transport.exchange import Exchange

_KEPT = 30


class Activity:
    """Only the event loop uses the activity."""

    def __init__(self, default_model: str) -> None:
        self._default_model = default_model
        self._running: dict[Exchange, Json] = {}
        self._ended: deque[Json] = deque(maxlen=_KEPT)
        self._numbers = count(1)

    def begin(self, exchange: Exchange, route: str) -> None:
        number = next(self._numbers)
        self._running[exchange] = {"number": number, "route": route, "began": time.time()}

    def end(self, exchange: Exchange, status: int) -> None:
        if start := self._running.pop(exchange, None):
            self._ended.append(start | self._progress(exchange, status))

    def records(self) -> list[Json]:
        """The latest request comes first. One that has not ended has no status."""
        running = (start | self._progress(each, None) for each, start in self._running.items())
        return sorted([*self._ended, *running], key=lambda record: -record["number"])

    def _progress(self, exchange: Exchange, status: int | None) -> Json:
        figures = figures_of(Statistics.total(exchange.progress))
        return {"model": exchange.model or self._default_model, "status": status, **figures}


def figures_of(statistics: Statistics) -> Json:
    return {
        "tokens": statistics.tokens,
        "tokens_per_second": statistics.tokens_per_second,
        "acceptance": statistics.acceptance_rate,
        "speedup": statistics.estimated_speedup if statistics.drafted else None,
    }
