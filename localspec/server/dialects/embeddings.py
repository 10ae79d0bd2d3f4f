"""OpenAI's /v1/embeddings, on which Ollama's routes for embeddings build."""

import base64
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from localspec.llm.embedding import EmbeddingModel, Texts, Vector, unit_vector
from localspec.server.dialects.options import Body
from localspec.server.dialects.parsing import Json, convert
from localspec.server.failures import invalid

_MAX_TEXTS = 2048


class EmbeddingBody(Body, kw_only=True):
    input: str | list[object]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=0)] = 0
    truncate: bool = False

    def texts(self, model: EmbeddingModel) -> Texts:
        given = self.input
        is_one = isinstance(given, str) or bool(given and isinstance(given[0], int))
        if len(texts := [given] if is_one else given) > _MAX_TEXTS:
            raise invalid(f"`input` may hold up to {_MAX_TEXTS} texts.", "input")
        read = [
            text if isinstance(text, str) else convert(text, list[int], f"input[{at}]")
            for at, text in enumerate(texts)
        ]
        return model.prepare(read, self.dimensions, truncate=self.truncate)

    def answer(self, model: str, vectors: Sequence[Vector], tokens: int) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(vector)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": model, "data": data, "usage": usage}

    def _written(self, vector: Vector) -> object:
        vector = unit_vector(vector, self.dimensions)
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()
