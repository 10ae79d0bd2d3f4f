"""The page's own requests: a chat completion, whose reply says who drafted each piece."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from localspec.engine.events import Piece
from localspec.pipeline.request import ChatRequest
from localspec.server.dialects.openai.chat import ChatBody
from localspec.server.dialects.options import ServerState
from localspec.server.dialects.writer import Answer, Chunk, Writer, json_line
from localspec.server.failures import ApiError
from localspec.server.page.activity import figures_of


class PageBody(ChatBody, kw_only=True):
    stream: bool = True

    def to_request(self, server: ServerState) -> ChatRequest:
        return replace(super().to_request(server), may_forget=True)


class PageWriter(Writer[PageBody]):
    """The page gets a line of JSON for each chunk."""

    media_type = "application/x-ndjson"

    def whole(self, answer: Answer) -> object:
        return {"pieces": _records(answer.pieces), **self._ending(answer)}

    def chunk(self, chunk: Chunk) -> Iterator[str]:
        yield json_line({"pieces": _records(chunk.pieces), "figures": figures_of(chunk.so_far)})

    def closing(self, answer: Answer) -> Iterator[str]:
        yield json_line(self._ending(answer))

    def failure(self, error: ApiError) -> str:
        return json_line(error.body("openai"))

    def keep_alive(self) -> str:
        return json_line({})

    def _ending(self, answer: Answer) -> dict[str, object]:
        figures, limit = figures_of(answer.statistics), answer.finished.limit
        is_shortened = self.prepared.is_shortened
        return {"done": True, "figures": figures, "limit": limit, "shortened": is_shortened}


def _records(pieces: Iterable[Piece]) -> list[dict[str, object]]:
    said = (piece for piece in pieces if piece.text)
    return [{"text": it.text, "drafter": it.drafter, "reasoning": it.reasoning} for it in said]
