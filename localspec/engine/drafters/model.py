"""Guessing with a smaller model of the same family."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from localspec.engine.costs import FixedCosts, StepCosts
from localspec.engine.decoder import Clock, Decoder, Logits, feed, shared_prefix, unread_batches
from localspec.engine.drafters.base import SHORT_BACKLOG, Guess, Quote, guess_from
from localspec.engine.sampler import Sampler
from localspec.models.pairing import TokenMap

_SURCHARGE_RATE = 0.1


class ModelDrafter:
    """Positions match the target's one to one. Only ids are translated.

    The first `_settled` tokens of its cache are known to match the text. Any beyond them are
    earlier guesses, kept for as long as they prove right.
    """

    reads_states = False

    def __init__(
        self,
        name: str,
        decoder: Decoder,
        costs: StepCosts,
        token_map: TokenMap | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.name = name
        self._decoder = decoder
        self._costs = costs
        self._map = token_map
        self._clock = clock
        self._settled = self._prompt_length = 0
        self._surcharge = 0.0
        """What checkpoints, and reading again after them, add to the average guess."""
        if token_map is not None:
            # Any token can stand in for one that the draft lacks. It only costs acceptance.
            self._to_draft = np.maximum(token_map.to_draft, 0)
            self._unknown = np.flatnonzero(token_map.to_draft < 0)

    def start(self, tokens: Sequence[int], sampler: Sampler) -> None:
        self._sampler, self._prompt_length = sampler, len(tokens)
        self._settled = shared_prefix(self._decoder.tokens, self._translate(tokens))
        if self._decoder.forgets:  # Only this tells how long its backlog is.
            self._rewind_to_text(tokens, ())

    def rewind(self, length: int) -> None:
        self._decoder.rewind(length)

    def timings(self) -> Any:
        return self._costs.to_json()

    def priced(self, timings: Any) -> "ModelDrafter":
        costs = FixedCosts.from_json(timings)
        costs.attention_share = self._costs.attention_share
        return ModelDrafter(self.name, self._decoder, costs, self._map, clock=lambda: 0.0)

    def reaches(self, length: int) -> bool:
        return length <= self._decoder.capacity

    def quote(self, depth: int, draft: Sequence[int] = ()) -> Quote:
        seconds = self._costs.seconds(1, depth) + self._surcharge
        return Quote(seconds, seconds)

    def backlog_seconds(self, tokens: Sequence[int]) -> float:
        read = self._settle(tokens)
        rows, depth = len(tokens) - read, (len(tokens) + read) // 2
        return max(0.0, self._costs.seconds(rows, depth) - self._costs.seconds(1, depth))

    def catch_up(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        decoder = self._decoder
        if len(tokens) - self._settle(tokens) > SHORT_BACKLOG:
            self._rewind_to_text(tokens, ())
            text, read = self._translate(tokens[:-1]), len(decoder.tokens)
            for batch in unread_batches(decoder, text, self._prompt_length):
                yield len(decoder.tokens) - read, len(text) - read
                decoder.decode(batch, 0)

    def propose(self, tokens: Sequence[int], draft: Sequence[int], limit: int) -> list[Guess]:
        if not self.reaches(len(tokens) + len(draft)):
            return []
        decoder, began = self._decoder, self._clock()
        unread = self._rewind_to_text(tokens, draft)
        backlog, ahead = len(unread) - len(draft), max(0, len(unread) - decoder.max_batch)
        if decoder.forgets and draft and backlog > SHORT_BACKLOG:
            ahead = max(ahead, backlog)  # so that the mark moves on
        for _ in feed(decoder, unread[:ahead]):
            pass
        if draft and len(decoder.tokens) <= len(tokens):
            decoder.mark()
        started = self._clock()
        logits = decoder.decode(unread[ahead:], 1)[0]
        self._costs.observe(len(unread) - ahead, len(tokens), self._clock() - started)
        if decoder.forgets and not ahead:
            extra = max(0.0, self._clock() - began - self._costs.seconds(1, len(tokens)))
            self._surcharge += _SURCHARGE_RATE * (extra - self._surcharge)
        return [guess_from(self._in_target_ids(logits), self.name, self._sampler, tokens, draft)]

    def _settle(self, tokens: Sequence[int]) -> int:
        """Count the guesses that came true. The last token is left out: its logits are needed."""
        cached, settled = self._decoder.tokens, min(self._settled, len(tokens) - 1)
        settled = min(settled, len(cached))
        text = tokens[settled : min(len(cached), len(tokens) - 1)]
        self._settled = settled + shared_prefix(cached[settled:], self._translate(text))
        return self._settled

    def _rewind_to_text(self, tokens: Sequence[int], draft: Sequence[int]) -> Sequence[int]:
        """Drop wrong guesses from the cache; return what it lacks, which is one token at least."""
        settled = self._settle(tokens)
        wanted = self._translate([*tokens[settled:], *draft])
        kept = shared_prefix(self._decoder.tokens[settled:], wanted[:-1])
        self._decoder.rewind(settled + kept)
        if (held := len(self._decoder.tokens)) < settled + kept:  # It went back to a checkpoint.
            self._settled = min(settled, held)
            return self._translate([*tokens[held:], *draft])
        return wanted[kept:]

    def _translate(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens if self._map is None else self._to_draft[list(tokens)].tolist()

    def _in_target_ids(self, logits: Logits) -> Logits:
        """So that the noise of each token is the one that the target will add."""
        if self._map is None:
            return logits
        logits = logits[self._to_draft]
        logits[self._unknown] = -np.inf
        return logits
