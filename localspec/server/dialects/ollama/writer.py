"""The replies of Ollama's API: a line of JSON for each chunk, and a last one with the figures."""

import json
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import count

from localspec.engine.events import Logprob, Piece
from localspec.pipeline.output import joined, whole_calls
from localspec.server.dialects.options import ServerState
from localspec.server.dialects.parsing import Json
from localspec.server.dialects.writer import (
    Answer,
    Chunk,
    Writer,
    json_line,
    logprob_records,
    new_id,
)
from localspec.server.failures import describe


class _LineWriter(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, server: ServerState) -> None:
        super().__init__(server.model)
        self._vocabulary, self._started = server.vocabulary, time.monotonic_ns()
        self._open_call: list[Piece] = []  # Its arguments are an object here, so it waits.

    def whole(self, answer: Answer) -> Json:
        return self._record(answer.pieces, answer.logprobs) | self._ending(answer)

    def part(self, part: Chunk) -> Iterator[str]:
        pieces = [*self._open_call, *part.runs]
        end = len(pieces)
        while end and (call := pieces[end - 1].call) and call.state == "open":
            end -= 1
        self._open_call = pieces[end:]
        if end or part.logprobs:
            yield json_line(self._record(pieces[:end], part.logprobs))

    def keep_alive(self) -> Iterator[str]:
        yield json_line(self._record())

    def closing(self, answer: Answer) -> Iterator[str]:
        yield json_line(self._record() | self._ending(answer))

    def failure(self, error: Exception) -> Iterator[str]:
        yield json_line(describe(error, "ollama")[1])

    @abstractmethod
    def _said(self, text: str, thinking: Json, pieces: Sequence[Piece]) -> Json: ...

    def _record(self, pieces: Sequence[Piece] = (), logprobs: Sequence[Logprob] = ()) -> Json:
        thinking, text = (joined(pieces, reasoning=kind) for kind in (True, False))
        said = self._said(text, {"thinking": thinking} if thinking else {}, pieces)
        scores = {"logprobs": logprob_records(logprobs, self._vocabulary)} if logprobs else {}
        return line_head(self._model) | said | scores | {"done": False}

    def _ending(self, answer: Answer) -> Json:
        timings = answer.timings
        return {
            "done": True,
            "done_reason": "length" if answer.is_cut_off else "stop",
            "total_duration": time.monotonic_ns() - self._started,
            "load_duration": 0,
            "prompt_eval_count": answer.statistics.prompt_tokens,
            "prompt_eval_duration": round(1e6 * timings["prompt_ms"]),
            "eval_count": answer.statistics.tokens,
            # Apps divide the count by this, so the first token gets its share.
            "eval_duration": round(1e6 * timings["predicted_per_token_ms"] * timings["predicted_n"])
            or 1,
        }


class ChatWriter(_LineWriter):
    def __init__(self, server: ServerState) -> None:
        super().__init__(server)
        self._numbers = count()

    def _said(self, text: str, thinking: Json, pieces: Sequence[Piece]) -> Json:
        message = {"role": "assistant", "content": text, **thinking}
        if calls := [self._call(*call) for call in whole_calls(pieces)]:
            message["tool_calls"] = calls
        return {"message": message}

    def _call(self, name: str, arguments: str) -> Json:
        function = {"index": next(self._numbers), "name": name, "arguments": json.loads(arguments)}
        return {"id": new_id("call_"), "function": function}


class GenerateWriter(_LineWriter):
    def __init__(self, server: ServerState, prompt: Sequence[int] | None) -> None:
        """With the `prompt`, the client gets a `context` to go on from."""
        super().__init__(server)
        self._prompt = prompt

    def _said(self, text: str, thinking: Json, pieces: Sequence[Piece]) -> Json:
        return {"response": text, **thinking}

    def _ending(self, answer: Answer) -> Json:
        if self._prompt is None:
            return super()._ending(answer)
        end = [] if self._vocabulary.eos is None else [self._vocabulary.eos]
        return super()._ending(answer) | {"context": [*self._prompt, *answer.finished.tokens, *end]}


def line_head(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}
