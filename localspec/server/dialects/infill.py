"""llama-server's /infill, as llama.vim and llama.vscode call it."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, field

from localspec.pipeline.infill import Infill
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

    @property
    def only_prefills(self) -> bool:
        """The plugins ask for no tokens, to have the other files prefilled."""
        return self.n_predict == 0

    def to_request(self, server: ServerState) -> ChatRequest:
        fields = self.common()
        if "infill" in self.samplers and self.choices == 1:  # The plugins want the likeliest code.
            fields["settings"].setdefault("temperature", 0)
        if self.only_prefills:
            fields["settings"]["max_tokens"] = 1
        infill = Infill(
            prefix=self.input_prefix + self.prompt,
            suffix=self.input_suffix,
            files=[(each.filename, each.text) for each in self.input_extra],
            indent=self.n_indent,
            seconds=max(0, self.t_max_predict_ms / 1000),
        )
        return ChatRequest(infill=infill, **fields)


class InfillWriter(Writer[InfillBody]):
    def whole(self, answer: Answer) -> object:
        answers = enumerate(answer.choices)
        records = [self._last(index, each, each.text) for index, each in answers]
        return records if answer.others else records[0]

    def chunk(self, chunk: Chunk) -> Iterator[str]:
        for piece in () if self.body.only_prefills else chunk.runs:
            yield event({"index": chunk.choice, "content": piece.text, "stop": False})

    def keep_alive(self) -> str:
        return event({"index": 0, "content": "", "stop": False})

    def closing(self, answer: Answer) -> Iterator[str]:
        return (event(self._last(*each, "")) for each in enumerate(answer.choices))

    def _last(self, index: int, answer: Answer, text: str) -> Json:
        figures, stop = answer.statistics, answer.finished.stop
        record = {
            "index": index,
            "content": "" if self.body.only_prefills else text,
            "model": self.server.model,
            "stop": True,
            "stop_type": "limit" if answer.is_cut_off else "word" if stop else "eos",
            "stopping_word": stop or "",
            "truncated": self.prepared.is_shortened,
            "tokens_predicted": figures.tokens,
            "tokens_evaluated": figures.prompt_tokens,
            "tokens_cached": figures.prompt_tokens + figures.tokens,
            "timings": answer.timings,
        }
        if not self.body.response_fields:
            return record
        flat = record | {f"timings/{name}": value for name, value in answer.timings.items()}
        return {name: flat[name] for name in self.body.response_fields if name in flat}
