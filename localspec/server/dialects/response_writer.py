"""The replies of /v1/responses: a list of items, each announced, filled and then repeated."""

from collections.abc import Iterator, Mapping
from itertools import count

from localspec.chat.conversation import ToolCall
from localspec.engine.events import Piece
from localspec.server.dialects.parsing import Json
from localspec.server.dialects.writer import Answer, Writer, arguments_text, event, new_id
from localspec.server.failures import as_api_error


class ResponseWriter(Writer):
    id_prefix = "resp_"

    def __init__(self, model: str, echoed: Json, namespaced: Mapping[str, Json]) -> None:
        super().__init__(model)
        self._echoed, self._namespaced, self._numbers = echoed, namespaced, count()
        self._items: list[Json] = []
        self._part: Json | None = None

    def whole(self, answer: Answer) -> Json:
        for piece in (Piece(answer.reasoning, reasoning=True), Piece(answer.text)):
            list(self.piece(piece) if piece.text else ())
        list(self._last_items(answer))
        return self._finished(answer)

    def opening(self) -> Iterator[str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def piece(self, piece: Piece) -> Iterator[str]:
        kind = "reasoning_text" if piece.reasoning else "output_text"
        if self._part is None or self._part["type"] != kind:
            yield from self._end_text()
            yield from self._begin_text(kind)
        assert self._part is not None
        self._part["text"] += piece.text
        yield self._about_part(f"{kind}.delta", delta=piece.text, logprobs=[])

    def closing(self, answer: Answer) -> Iterator[str]:
        yield from self._last_items(answer)
        response = self._finished(answer)
        yield self._event(response["status"], response=response)

    def failure(self, error: Exception) -> Iterator[str]:
        details = {"code": "server_error", "message": as_api_error(error).message}
        yield self._event("failed", response=self._response("failed") | {"error": details})

    def _begin_text(self, kind: str) -> Iterator[str]:
        if kind == "output_text":
            item: Json = {"type": "message", "id": new_id("msg_"), "role": "assistant"}
            self._part = {"type": kind, "text": "", "annotations": []}
        else:
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": []}
            self._part = {"type": kind, "text": ""}
        yield self._begin_item(item | {"content": []})
        self._items[-1]["content"].append(self._part)
        yield self._about_part("content_part.added", part=self._part)

    def _end_text(self, status: str = "completed") -> Iterator[str]:
        if part := self._part:
            self._part = None
            yield self._about_part(f"{part['type']}.done", text=part["text"], logprobs=[])
            yield self._about_part("content_part.done", part=part)
            yield self._end_item(status)

    def _last_items(self, answer: Answer) -> Iterator[str]:
        yield from self._end_text("incomplete" if answer.is_cut_off else "completed")
        for call in answer.calls:
            yield from self._call(call)

    def _call(self, call: ToolCall) -> Iterator[str]:
        ids = {"id": new_id("fc_"), "call_id": new_id("call_")}
        names = self._namespaced.get(call.name, {"name": call.name})
        yield self._begin_item({"type": "function_call", **ids, **names, "arguments": ""})
        text = self._items[-1]["arguments"] = arguments_text(call)
        yield self._about_item("function_call_arguments.delta", delta=text)
        yield self._about_item("function_call_arguments.done", **names, arguments=text)
        yield self._end_item("completed")

    def _begin_item(self, item: Json) -> str:
        self._items.append(item | {"status": "in_progress"})
        return self._about_item("output_item.added", item=self._items[-1])

    def _end_item(self, status: str) -> str:
        self._items[-1]["status"] = status
        return self._about_item("output_item.done", item=self._items[-1])

    def _about_part(self, kind: str, **fields: object) -> str:
        return self._about_item(kind, content_index=0, **fields)

    def _about_item(self, kind: str, **fields: object) -> str:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return event(head | fields, named=True)

    def _response(self, status: str) -> Json:
        return self._echoed | {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": self._items,
            "store": False,
            "error": None,
        }

    def _finished(self, answer: Answer) -> Json:
        figures, is_cut_off = answer.statistics, answer.is_cut_off
        cached = {"cached_tokens": figures.cached_tokens, "cache_write_tokens": 0}
        return self._response("incomplete" if is_cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": {
                "input_tokens": figures.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": figures.tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": figures.prompt_tokens + figures.tokens,
            },
            "timings": answer.timings,
        }
