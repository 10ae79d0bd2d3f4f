"""llama-server's /infill, as llama.vim and llama.vscode call it."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct, field

from localspec.pipeline.infill import Infill
from localspec.pipeline.processor import PreparedRequest
from localspec.pipeline.request import ChatRequest
from localspec.server.dialects.openai.completions import CompletionOptions
from localspec.server.dialects.options import ServerState
from localspec.server.dialects.parsing import Json
from localspec.server.dialects.writer import Answer, Chunk, Writer, event


class _ExtraFile(Struct):
    text: str
    filename: str = "tmp"


class InfillBody(CompletionOptions, kw_only=True):
    input_prefix: str
    input_suffix: str
    prompt: str = ""
    """This is the line of the cursor, up to it."""
    input_extra: list[_ExtraFile] = field(default_factory=list)
    n_indent: int = 0
    t_max_predict_ms: Annotated[float, Meta(le=1e12)] = 0
    samplers: list[str] = field(default_factory=list)
    response_fields: list[str] = field(default_factory=list)

    def to_request(self, server: ServerState) -> ChatRequest:
        fields = self.common()
        if "infill" in self.samplers and self.choices == 1:  # The plugins want the likeliest code.
            fields["settings"].setdefault("temperature", 0)
        if self.n_predict == 0:  # They send this to have the other files prefilled.
            fields["settings"]["max_tokens"] = 1
        infill = Infill(
            prefix=self.input_prefix + self.prompt,
            suffix=self.input_suffix,
            files=[(each.filename, each.text) for each in self.input_extra],
            indent=self.n_indent,
            seconds=max(0, self.t_max_predict_ms / 1000),
        )
        return ChatRequest(infill=infill, **fields)

    def writer(self, server: ServerState, prepared: PreparedRequest) -> Writer:
        return _InfillWriter(server.model, self, is_shortened=prepared.is_shortened)


class _InfillWriter(Writer):
    def __init__(self, model: str, body: InfillBody, *, is_shortened: bool) -> None:
        super().__init__(model)
        self._fields, self._is_shortened = body.response_fields, is_shortened
        self._is_silent = body.n_predict == 0

    def whole(self, answer: Answer) -> object:
        answers = enumerate(answer.choices)
        records = [self._last(index, each, each.text) for index, each in answers]
        return records if answer.others else records[0]

    def part(self, part: Chunk) -> Iterator[str]:
        for piece in () if self._is_silent else part.runs:
            yield event({"index": part.choice, "content": piece.text, "stop": False})

    def keep_alive(self) -> Iterator[str]:
        yield event({"index": 0, "content": "", "stop": False})

    def closing(self, answer: Answer) -> Iterator[str]:
        return (event(self._last(*each, "")) for each in enumerate(answer.choices))

    def _last(self, index: int, answer: Answer, text: str) -> Json:
        figures, stop = answer.statistics, answer.finished.stop
        record = {
            "index": index,
            "content": "" if self._is_silent else text,
            "model": self._model,
            "stop": True,
            "stop_type": "limit" if answer.is_cut_off else "word" if stop else "eos",
            "stopping_word": stop or "",
            "truncated": self._is_shortened,
            "tokens_predicted": figures.tokens,
            "tokens_evaluated": figures.prompt_tokens,
            "tokens_cached": figures.prompt_tokens + figures.tokens,
            "timings": answer.timings,
        }
        return _selected(record, self._fields) if self._fields else record


def _selected(record: Json, fields: Sequence[str]) -> Json:
    flat = record | {f"timings/{name}": value for name, value in record["timings"].items()}
    return {name: flat[name] for name in fields if name in flat}
