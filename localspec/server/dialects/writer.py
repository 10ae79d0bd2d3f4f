"""What writing a reply is in every dialect."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from localspec.chat.conversation import ToolCall
from localspec.engine.events import Finished, Piece, Statistics
from localspec.server.failures import describe


@dataclass(frozen=True)
class Answer:
    reasoning: str
    text: str
    calls: Sequence[ToolCall]
    finished: Finished
    reasoning_tokens: int

    @property
    def statistics(self) -> Statistics:
        return self.finished.statistics

    @property
    def is_cut_off(self) -> bool:
        return self.finished.reason == "length"

    @property
    def timings(self) -> dict[str, float]:
        """These are llama-server's fields. The first token counts as part of the prefill."""
        figures = self.statistics
        evaluated = figures.prompt_tokens - figures.cached_tokens if figures.steps else 0
        prefill = figures.time_to_first_token
        decode = figures.seconds - prefill if figures.steps else 0.0
        return {
            "cache_n": figures.cached_tokens,
            "prompt_n": evaluated,
            "prompt_ms": 1000 * prefill,
            "prompt_per_token_ms": 1000 * prefill / max(evaluated, 1),
            "prompt_per_second": evaluated / prefill if prefill else 0.0,
            "predicted_n": figures.tokens,
            "predicted_ms": 1000 * decode,
            "predicted_per_token_ms": 1000 * decode / max(figures.later_tokens, 1),
            "predicted_per_second": figures.tokens_per_second,
            "draft_n": figures.drafted,
            "draft_n_accepted": figures.accepted,
        }


class Writer(ABC):
    """A writer gives one reply `whole`, or else as the events of the other methods, in order."""

    id_prefix: ClassVar[str]

    def __init__(self, model: str) -> None:
        self._model, self._id, self._created = model, new_id(self.id_prefix), int(time.time())

    @abstractmethod
    def whole(self, answer: Answer) -> dict[str, Any]: ...

    def opening(self) -> Iterator[str]:
        return iter(())

    @abstractmethod
    def piece(self, piece: Piece) -> Iterator[str]: ...

    @abstractmethod
    def closing(self, answer: Answer) -> Iterator[str]: ...

    def failure(self, error: Exception) -> Iterator[str]:
        yield event(describe(error, anthropic=False)[1])

    def keep_alive(self) -> Iterator[str]:
        yield ": working\n\n"


def event(data: dict[str, Any], *, named: bool = False) -> str:
    """All is escaped to ASCII, so no client can take a character of the text for a line's end."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n"


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
