"""/metrics, in Prometheus' format."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from localspec.engine.events import Statistics
from localspec.llm.jobs import Load
from localspec.server.observer import RequestRecord

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._requests = self._counter(
            "requests", "This counts requests by route and status.", "route", "status"
        )
        self._prompt = self._counter("prompt_tokens", "Prompts held so many tokens.")
        self._cached = self._counter("cached_tokens", "So many of those needed no prefill.")
        self._written = self._counter("generated_tokens", "Replies held so many tokens.")
        self._steps = self._counter("steps", "Replies took so many steps.")
        self._drafted = self._counter("drafted_tokens", "So many were verified.", "drafter")
        self._accepted = self._counter("accepted_tokens", "So many were accepted.", "drafter")
        self._first_token = self._histogram("first_token_seconds", "This counts from admission.")
        self._seconds = self._histogram("request_seconds", "This includes the queue.")
        self._gauges = [  # in the order of a Load
            Gauge(f"localspec_{name}", meaning, registry=self._registry)
            for name, meaning in (
                ("slots", "So many replies can be decoded at once."),
                ("slots_busy", "So many slots are in use."),
                ("requests_waiting", "So many requests wait for a slot."),
                ("parked_bytes", "The prompt cache takes so many bytes."),
            )
        ]

    def record(self, request: RequestRecord) -> None:
        self._requests.labels(request.route, request.status).inc()
        replies = [each.statistics for each in request.finished if each.statistics.steps]
        if not replies:
            return
        figures = Statistics.total(replies)
        self._prompt.inc(figures.prompt_tokens)
        self._cached.inc(figures.cached_tokens)
        self._written.inc(figures.tokens)
        self._steps.inc(figures.steps)
        for drafter, (accepted, drafted) in figures.by_drafter.items():
            self._accepted.labels(drafter).inc(accepted)
            self._drafted.labels(drafter).inc(drafted)
        self._first_token.observe(replies[0].time_to_first_token)
        self._seconds.observe(request.seconds)

    def text(self, load: Load) -> bytes:
        for gauge, value in zip(self._gauges, load, strict=True):
            gauge.set(value)
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"localspec_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"localspec_{name}", meaning, buckets=_SECONDS, registry=self._registry)
