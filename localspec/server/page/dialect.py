"""The page's own requests: a chat completion, whose reply says who drafted each piece."""

from collections.abc import Iterator
from dataclasses import replace

from localspec.pipeline.processor import PreparedRequest
from localspec.pipeline.request import ChatRequest
from localspec.server.dialects.openai.chat import ChatBody
from localspec.server.dialects.options import ServerState
from localspec.server.dialects.writer import Answer, Chunk, Writer, json_line
from localspec.server.failures import describe
from localspec.server.page.activity import figures_of


class PageBody(ChatBody, kw_only=True):
    stream: bool = True

    def to_request(self, server: ServerState) -> ChatRequest:
        return replace(super().to_request(server), may_forget=True)

    def writer(self, server: ServerState, prepared: PreparedRequest) -> Writer:
        return _PageWriter(server, prepared)


class _PageWriter(Writer):
    """It writes a line of JSON for each part."""

    media_type = "application/x-ndjson"

    def __init__(self, server: ServerState, prepared: PreparedRequest) -> None:
        super().__init__(server.model)
        self._is_shortened = prepared.is_shortened

    def whole(self, answer: Answer) -> object:
        return _pieces(Chunk(answer.pieces)) | self._ending(answer)

    def part(self, part: Chunk) -> Iterator[str]:
        yield json_line(_pieces(part) | {"figures": figures_of(part.so_far)})

    def closing(self, answer: Answer) -> Iterator[str]:
        yield json_line(self._ending(answer))

    def failure(self, error: Exception) -> Iterator[str]:
        yield json_line(describe(error, "openai")[1])

    def keep_alive(self) -> Iterator[str]:
        yield json_line({})

    def _ending(self, answer: Answer) -> dict[str, object]:
        figures, limit = figures_of(answer.statistics), answer.finished.limit
        return {"done": True, "figures": figures, "limit": limit, "shortened": self._is_shortened}


def _pieces(part: Chunk) -> dict[str, object]:
    said = (piece for piece in part.pieces if piece.text)
    return {
        "pieces": [
            {"text": it.text, "drafter": it.drafter, "reasoning": it.reasoning} for it in said
        ]
    }
