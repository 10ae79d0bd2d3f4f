"""A reply that is written as it is read."""

from collections.abc import Iterator, Sequence

from localspec.chat.exchange import Exchange
from localspec.chat.reasoning import joined
from localspec.engine.events import FinishReason, Piece, Step
from localspec.engine.loop import turn
from localspec.engine.pair import Pair
from localspec.runtime.interrupts import deferred_interrupt


class Reply(Iterator[str]):
    """The answer, a few tokens at a time. The attributes describe all that is written so far."""

    def __init__(self, pair: Pair, exchange: Exchange) -> None:
        self.text = self.reasoning = ""
        self.finish_reason: FinishReason | None = None
        self._pair, self._reader = pair, exchange.reader
        self._run = pair.engine.begin(exchange.prompt, exchange.request)
        self.statistics, self.seed = self._run.statistics, self._run.sampler.seed

    @property
    def tokens(self) -> list[int]:
        start = self.statistics.prompt_tokens
        return self._run.tokens[start : start + self.statistics.tokens]

    def __next__(self) -> str:
        while self.finish_reason is None:
            known = len(self.text)
            try:
                with deferred_interrupt() as interrupted:
                    self._advance()
                if interrupted.is_set():
                    raise KeyboardInterrupt
            except BaseException:
                self.finish_reason = "interrupted"
                raise
            if len(self.text) > known:
                return self.text[known:]
        raise StopIteration

    def stop(self) -> None:
        if self.finish_reason is None:
            finished = self._run.finish()
            self.finish_reason = finished.reason
            self._add([*self._reader.read(finished.pieces), *self._reader.finish()[0]])
            self._pair.note_reply(finished.statistics)

    def _advance(self) -> None:
        if self._run.is_over:
            self.stop()
        elif isinstance(event := turn([self._run])[self._run], Step):
            self._add(self._reader.read(event.pieces))

    def _add(self, pieces: Sequence[Piece]) -> None:
        self.text += joined(pieces, reasoning=False)
        self.reasoning += joined(pieces, reasoning=True)
