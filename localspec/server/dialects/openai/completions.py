"""/v1/completions: a prompt that goes to the model as it is, or code around a gap."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from msgspec import Struct, field

from localspec.engine.events import Logprob
from localspec.pipeline.infill import Infill
from localspec.pipeline.request import ChatRequest
from localspec.server.dialects.content import text_of
from localspec.server.dialects.openai.common import read_format
from localspec.server.dialects.options import ReplyBody, ServerState
from localspec.server.dialects.parsing import (
    Choices,
    Json,
    Likeliest,
    Limit,
    convert,
    read_bias,
    read_stops,
)
from localspec.server.dialects.writer import Answer, Chunk, Writer, event
from localspec.server.failures import unsupported


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Prediction(Struct):
    content: object


class CompletionOptions(ReplyBody, kw_only=True):
    """Chat completions and infills take these too."""

    n: Choices = 1
    n_cmpl: Choices = 1
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    stop: str | list[str] = field(default_factory=list)
    logit_bias: dict[str, float | bool] = field(default_factory=dict)
    response_format: Json | None = None
    json_schema: Json | None = None
    prediction: _Prediction | None = None
    return_tokens: bool = False
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)

    @property
    def choices(self) -> int:
        return max(self.n, self.n_cmpl)

    def settings(self) -> Json:
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        limit = next((each for each in limits if each is not None and each >= 0), None)
        return {"max_tokens": limit, "stop": read_stops(self.stop, "stop")}

    def common(self) -> Json:
        return super().common() | {
            "bias": read_bias(self.logit_bias),
            "prediction": text_of(self.prediction and self.prediction.content),
            "schema": self.json_schema,
            **read_format(self.response_format, "response_format"),
        }


class CompletionBody(CompletionOptions, kw_only=True):
    prompt: str | list[object]
    suffix: str = ""
    logprobs: Likeliest | bool = False

    def to_request(self, server: ServerState) -> ChatRequest:
        logprobs = None if self.logprobs is False else int(self.logprobs)  # Even 0 asks for some.
        fields: Json = self.common() | {"logprobs": logprobs}
        match self.prompt:
            case str(prompt) | [str(prompt)] if self.suffix:
                return ChatRequest(infill=Infill(prefix=prompt, suffix=self.suffix), **fields)
            case str(prompt) | [str(prompt)]:
                return ChatRequest(prompt=prompt, **fields)
            case [str() | list(), _, *_]:
                raise unsupported("prompt", "Send a request for each.", what="several in `prompt`")
            case _ if self.suffix:
                raise unsupported("suffix", "Send `prompt` as text.", what="`suffix` with tokens")
            case [list(tokens)] | tokens:
                return ChatRequest(prompt=convert(tokens, list[int], "prompt"), **fields)


class CompletionWriter(Writer[CompletionOptions]):
    id_prefix = "cmpl-"
    objects: ClassVar = ("text_completion", "text_completion")  # (whole, streamed)
    empty_delta: ClassVar[Json] = {"text": ""}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._offsets = [0] * self.body.choices  # in the text of each

    def whole(self, answer: Answer) -> Json:
        choices = [
            self._last_choice(index, self._said(each), each, each.logprobs)
            for index, each in enumerate(answer.choices)
        ]
        return self._record(*choices) | {"object": self.objects[0]} | _figures(answer)

    def chunk(self, chunk: Chunk) -> Iterator[str]:
        deltas = list(self._deltas(chunk))
        if chunk.logprobs and not deltas:
            deltas = [self.empty_delta]
        for number, delta in enumerate(deltas, 1):
            logprobs = chunk.logprobs if number == len(deltas) else ()
            yield event(self._record(self._choice(chunk.choice, delta, logprobs)))

    def keep_alive(self) -> str:
        return event(self._record(self._choice(0, self.empty_delta)))

    def closing(self, answer: Answer) -> Iterator[str]:
        records = [
            self._record(self._last_choice(index, self.empty_delta, each))
            for index, each in enumerate(answer.choices)
        ]
        if self.body.stream_options.include_usage:
            records.append(self._record())
        records[-1] |= _figures(answer)
        yield from map(event, records)
        yield "data: [DONE]\n\n"

    def _deltas(self, chunk: Chunk) -> Iterator[Json]:
        return ({"text": piece.text} for piece in chunk.runs)

    def _said(self, answer: Answer) -> Json:
        return {"text": answer.text}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        spelling, offsets = self.server.vocabulary.spelling, []
        for each in logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(spelling(each.token))
        return {
            "tokens": [spelling(each.token) for each in logprobs],
            "token_logprobs": [each.value for each in logprobs],
            "top_logprobs": [
                {spelling(it.token): it.value for it in (*each.likeliest, each)}
                for each in logprobs
            ],
            "text_offset": offsets,
        }

    def _choice(self, index: int, fields: Json, logprobs: Sequence[Logprob] = ()) -> Json:
        scores = self._logprobs(index, logprobs) if logprobs else None
        return {"index": index, **fields, "logprobs": scores, "finish_reason": None}

    def _last_choice(
        self, index: int, fields: Json, answer: Answer, logprobs: Sequence[Logprob] = ()
    ) -> Json:
        if self.body.return_tokens:
            fields = fields | {"tokens": answer.finished.tokens}
        reason = "length" if answer.is_cut_off else "tool_calls" if answer.calls else "stop"
        return self._choice(index, fields, logprobs) | {"finish_reason": reason}

    def _record(self, *choices: Json) -> Json:
        return {
            "id": self._id,
            "object": self.objects[1],
            "created": self._created,
            "model": self.server.model,
            "choices": choices,
        }


def _figures(answer: Answer) -> Json:
    figures, answers = answer.statistics, answer.choices
    written = sum(each.statistics.tokens for each in answers)
    usage = {
        "prompt_tokens": figures.prompt_tokens,
        "completion_tokens": written,
        "total_tokens": figures.prompt_tokens + written,
        "prompt_tokens_details": {"cached_tokens": figures.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": sum(each.reasoning_tokens for each in answers)
        },
    }
    return {"usage": usage, "timings": answer.timings}
