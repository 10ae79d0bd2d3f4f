"""Programs answering one prompt side by side, in slices of a quarter of a second.

A machine's pace can move by half within a minute, which taking turns by whole replies does not
cancel. Here only one lane runs at any moment, always the one that is furthest behind, and each
has a clock that counts only its own slices. All lanes therefore meet the same conditions.
"""

import secrets
import time
from typing import NamedTuple

from localspec.engine.events import Finished, Step
from localspec.engine.request import Request

SLICE_SECONDS = 0.25
_SPIN_SECONDS = 0.01  # for which idle OpenMP threads still hold their cores


class Result(NamedTuple):
    tokens: int
    """With the end token, if there was one."""
    first_token: float
    seconds: float

    @property
    def rate(self):
        return (self.tokens - 1) / (self.seconds - self.first_token)

    def seconds_for(self, tokens):
        """The whole request, had the reply been so long."""
        return self.first_token + (tokens - 1) / self.rate

    def speedup_over(self, other):
        """Scaling the shorter reply up would multiply a draft's prefill, if that came late."""
        tokens = min(self.tokens, other.tokens)
        return other.seconds_for(tokens) / self.seconds_for(tokens)


class Lane:
    """A subclass has `begin`, and `work`, which runs one slice and says whether more is to do."""

    def __init__(self):
        self._clock = 0.0, None  # (seconds of finished slices, start of the running one)
        self.result = Result(0, 0.0, 0.0)

    @property
    def elapsed(self):
        spent, since = self._clock
        return spent if since is None else spent + time.perf_counter() - since

    def reached(self, tokens):
        now, before = self.elapsed, self.result
        self.result = Result(tokens, before.first_token if before.tokens else now, now)

    def run_slice(self):
        self._clock = self.elapsed, time.perf_counter()
        unfinished = self.work()
        self._clock = self.elapsed, None
        time.sleep(_SPIN_SECONDS)
        return unfinished

    def reset(self):
        Lane.__init__(self)


class Localspec(Lane):
    def __init__(self, pair):
        super().__init__()
        self.pair = pair

    def begin(self, prompt, sampling, max_tokens):
        salt = secrets.token_hex()  # A prompt may be raced more than once.
        request = Request(sampling=sampling, max_tokens=max_tokens, cache_salt=salt)
        self._events = self.pair.engine.generate(prompt, request)

    def work(self):
        deadline = self.elapsed + SLICE_SECONDS
        for event in self._events:
            if isinstance(event, Step):
                self.reached(self.result.tokens + event.tokens)
            elif isinstance(event, Finished):
                self.reached(self.result.tokens + (event.reason == "stop"))
            if self.elapsed >= deadline:
                return True
        return False


def race(limits, prompt, sampling):
    """`limits` has the most tokens for each lane. Returns each lane's result."""
    for lane, limit in limits.items():
        lane.reset()
        lane.begin(prompt, sampling, limit)
    running = list(limits)
    while running:
        lane = min(running, key=lambda each: (each.result.tokens / limits[each], each.elapsed))
        if not lane.run_slice():
            running.remove(lane)
    return {lane: lane.result for lane in limits}
