"""A reply that is generated while the caller iterates over it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from localspec.engine.events import FinishReason, Piece, Step
from localspec.engine.loop import step
from localspec.pipeline.output import joined
from localspec.runtime.interrupts import deferred_interrupt

if TYPE_CHECKING:
    from localspec.llm.pair import Pair
    from localspec.pipeline.processor import PreparedRequest


class Reply(Iterator[str]):
    """It yields the answer a few tokens at a time. The attributes describe all of it so far."""

    def __init__(self, pair: "Pair", prepared: "PreparedRequest") -> None:
        self.text = self.reasoning = ""
        self.finish_reason: FinishReason | None = None
        self._pair = pair
        self._seq = pair.engine.begin(prepared.prompt, prepared.request)
        self.statistics, self.seed = self._seq.statistics, self._seq.sampler.seed

    @property
    def tokens(self) -> list[int]:
        start = self.statistics.prompt_tokens
        return self._seq.tokens[start : start + self.statistics.tokens]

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
            finished = self._seq.finish()
            self.finish_reason = finished.reason
            self._add(finished.pieces)
            self._pair.note_reply(finished.statistics)

    def _advance(self) -> None:
        if self._seq.is_over:
            self.stop()
        elif isinstance(event := step([self._seq])[self._seq], Step):
            self._add(event.pieces)

    def _add(self, pieces: Sequence[Piece]) -> None:
        self.text += joined(pieces, reasoning=False)
        self.reasoning += joined(pieces, reasoning=True)
