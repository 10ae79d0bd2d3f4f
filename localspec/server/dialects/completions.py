"""/v1/completions: a prompt that goes to the model as it is."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta, Struct, field

from localspec.chat.request import ChatRequest
from localspec.engine.events import Piece
from localspec.server.dialects.openai import read_format
from localspec.server.dialects.options import Body
from localspec.server.dialects.parsing import Json, convert, read_bias, read_stops, text_of
from localspec.server.dialects.writer import Answer, Writer, event
from localspec.server.failures import unsupported

Limit = Annotated[int, Meta(ge=-1)]  # -1 is none


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Prediction(Struct):
    content: str | list[Json]


class CompletionOptions(Body, kw_only=True):
    """Chat completions take these too."""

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

    def common(self) -> Json:
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        schema = read_format(self.response_format, "response_format")
        predicted = self.prediction.content if self.prediction else None
        return super().common() | {
            "max_tokens": next((each for each in limits if each is not None and each >= 0), None),
            "stop": read_stops(self.stop, "stop"),
            "bias": read_bias(self.logit_bias),
            "schema": self.json_schema if schema is None else schema,
            "prediction": text_of(predicted, "prediction.content"),
        }


class CompletionBody(CompletionOptions, kw_only=True):
    prompt: str | list[object]
    logprobs: int | None = None

    def to_request(self) -> ChatRequest:
        if self.logprobs is not None:  # Here even 0 asks for some.
            raise unsupported("logprobs")
        match self.prompt:
            case str(prompt) | [str(prompt)]:
                return ChatRequest(prompt=prompt, **self.common())
            case [str() | list(), _, *_]:
                raise unsupported("prompt", "Send a request for each.", what="several in `prompt`")
            case [list(tokens)] | tokens:
                return ChatRequest(prompt=convert(tokens, list[int], "prompt"), **self.common())

    def writer(self, model: str, prompt_tokens: int) -> Writer:
        return CompletionWriter(model, self)


class CompletionWriter(Writer):
    id_prefix = "cmpl-"
    objects: ClassVar = ("text_completion", "text_completion")  # (whole, streamed)

    def __init__(self, model: str, options: CompletionOptions) -> None:
        super().__init__(model)
        self._options = options

    def whole(self, answer: Answer) -> Json:
        record = self._last_record(self._said(answer), answer)
        return record | {"object": self.objects[0]} | _figures(answer)

    def piece(self, piece: Piece) -> Iterator[str]:
        yield event(self._record({"text": piece.text}))

    def closing(self, answer: Answer) -> Iterator[str]:
        last = self._last_record(self._nothing(), answer)
        if self._options.stream_options.include_usage:
            yield event(last)
            last["choices"] = []
        yield event(last | _figures(answer))
        yield "data: [DONE]\n\n"

    def _said(self, answer: Answer) -> Json:
        return {"text": answer.text}

    def _nothing(self) -> Json:
        return {"text": ""}

    def _last_record(self, choice: Json, answer: Answer) -> Json:
        if self._options.return_tokens:
            choice["tokens"] = answer.finished.tokens
        reason = "length" if answer.is_cut_off else "tool_calls" if answer.calls else "stop"
        return self._record(choice, reason)

    def _record(self, choice: Json, finish_reason: str | None = None) -> Json:
        return {
            "id": self._id,
            "object": self.objects[1],
            "created": self._created,
            "model": self._model,
            "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}],
        }


def _figures(answer: Answer) -> Json:
    figures = answer.statistics
    usage = {
        "prompt_tokens": figures.prompt_tokens,
        "completion_tokens": figures.tokens,
        "total_tokens": figures.prompt_tokens + figures.tokens,
        "prompt_tokens_details": {"cached_tokens": figures.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }
    return {"usage": usage, "timings": answer.timings}
