"""The figures of the latest requests, whichever client sent them. It holds none of their text."""

import time
from collections import deque
from dataclasses import dataclass
from itertools import count

from localspec.engine.events import Statistics
from localspec.server.transport.exchange import Exchange

_KEPT = 30


@dataclass
class _Row:
    number: int
    route: str
    began: float
    model: str = ""
    status: int | None = None
    figures: Statistics | None = None


class Activity:
    """Only the event loop uses it."""

    def __init__(self) -> None:
        self._running: dict[Exchange, _Row] = {}
        self._ended: deque[_Row] = deque(maxlen=_KEPT)
        self._numbers = count(1)

    def begin(self, exchange: Exchange, route: str) -> None:
        self._running[exchange] = _Row(next(self._numbers), route, time.time())

    def end(self, exchange: Exchange, status: int) -> None:
        if row := self._running.pop(exchange, None):
            self._ended.append(_now(row, exchange))
            row.status = status

    def records(self, default_model: str) -> list[dict[str, object]]:
        """The latest comes first. One that has not ended has no status."""
        rows = [*self._ended, *(_now(row, exchange) for exchange, row in self._running.items())]
        return [
            {
                "number": row.number,
                "route": row.route,
                "began": row.began,
                "model": row.model or default_model,
                "status": row.status,
                **figures_of(row.figures or Statistics()),
            }
            for row in sorted(rows, key=lambda row: -row.number)
        ]


def figures_of(statistics: Statistics) -> dict[str, object]:
    return {
        "tokens": statistics.tokens,
        "tokens_per_second": statistics.tokens_per_second,
        "acceptance": statistics.acceptance_rate,
        "speedup": statistics.estimated_speedup if statistics.drafted else None,
    }


def _now(row: _Row, exchange: Exchange) -> _Row:
    row.model, row.figures = exchange.model, Statistics.total(exchange.progress)
    return row
