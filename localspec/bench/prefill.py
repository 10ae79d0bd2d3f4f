"""The target's reading of a prompt, which is the same work for every method and is done once."""

import time
from collections.abc import Callable, Sequence

from localspec.engine.decoder import Decoder, shared_prefix


class Prefill:
    """Remembers what each token cost, so that a prefix which prompts share is still charged."""

    def __init__(self, target: Decoder) -> None:
        self._target = target
        self._seconds: list[float] = []  # for each of the first tokens in the cache

    def read(self, tokens: Sequence[int], known: int, on_batch: Callable[[int], None]) -> float:
        """Fill the cache. Returns the time for all but the first `known` tokens."""
        target = self._target
        target.rewind(min(len(self._seconds), shared_prefix(target.tokens, tokens)))
        del self._seconds[len(target.tokens) :]
        for start in range(len(target.tokens), len(tokens), target.max_batch):
            batch, started = tokens[start : start + target.max_batch], time.perf_counter()
            target.decode(batch, 0)
            self._seconds += [(time.perf_counter() - started) / len(batch)] * len(batch)
            on_batch(len(batch))
        target.keep()  # Each method starts from here.
        return sum(self._seconds[known:])
