"""OpenAI's /v1/embeddings, and Ollama's /api/embed and its forerunner."""

import base64
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from localspec.pipeline.length import start_of
from localspec.pipeline.processor import known_tokens
from localspec.runtime.vocabulary import Vocabulary
from localspec.server.dialects.ollama.keep_alive import seconds_to_keep
from localspec.server.dialects.options import Body
from localspec.server.dialects.parsing import Json, convert
from localspec.server.failures import ApiError, invalid

_Vectors = Sequence[NDArray[np.float32]]
_MAX_TEXTS = 2048


class EmbeddingBody(Body, kw_only=True):
    input: str | list[object]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=0)] = 0
    truncate: bool = False

    def texts(self, vocabulary: Vocabulary, context: int, width: int) -> list[list[int]]:
        if self.dimensions > width:
            raise invalid(f"This model's vectors have {width} `dimensions`.", "dimensions")
        given = self.input
        is_one = isinstance(given, str) or bool(given and isinstance(given[0], int))
        if len(texts := [given] if is_one else given) > _MAX_TEXTS:
            raise invalid(f"`input` may hold up to {_MAX_TEXTS} texts.", "input")
        return [
            self._tokens(text, f"input[{at}]", vocabulary, context) for at, text in enumerate(texts)
        ]

    def answer(self, model: str, vectors: _Vectors, tokens: int) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(vector)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": model, "data": data, "usage": usage}

    def _tokens(self, text: object, place: str, vocabulary: Vocabulary, context: int) -> list[int]:
        """A control token's spelling is that token, since clients of some models append the end."""
        is_whole = True
        if isinstance(text, str):
            tokens = vocabulary.tokenize(
                start := start_of(text, context), parse_control=True, enclose=True
            )
            is_whole = len(start) == len(text)
        else:
            tokens = list(known_tokens(convert(text, list[int], place), vocabulary, "input"))
        if not tokens:
            raise invalid(f"`{place}` is empty.", place)
        if len(tokens) <= context and (is_whole or self.truncate):
            return tokens
        if not self.truncate:
            cause = f"This model's maximum context length is {context} tokens"
            count = len(tokens) if is_whole else "far more"
            message = f"{cause}, and `{place}` has {count}. Split it, or set `truncate`."
            raise ApiError(400, message, param=place, code="context_length_exceeded")
        # The vector may be read from the token that closes a text, so that one stays.
        is_closed = tokens[-1] in vocabulary.control_tokens.values()
        return [*tokens[: context - 1], tokens[-1 if is_closed else context - 1]]

    def _written(self, vector: NDArray[np.float32]) -> object:
        """Its length is 1, also when it is cut to fewer dimensions."""
        vector = vector[: self.dimensions or None]
        vector = vector / (np.linalg.norm(vector) or np.float32(1))
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class OllamaEmbedBody(EmbeddingBody, kw_only=True):
    input: str | list[object] = ""
    truncate: bool = True
    keep_alive: float | str | None = None
    options: object = None

    @property
    def keep_seconds(self) -> float | None:
        return seconds_to_keep(self.keep_alive)

    def texts(self, vocabulary: Vocabulary, context: int, width: int) -> list[list[int]]:
        """Without any, the model is only loaded."""
        return super().texts(vocabulary, context, width) if self.input else []

    def answer(self, model: str, vectors: _Vectors, tokens: int) -> Json:
        embeddings = [*map(self._written, vectors)]
        return {"model": model, "embeddings": embeddings, "prompt_eval_count": tokens}


class OllamaEmbeddingsBody(OllamaEmbedBody, kw_only=True):
    @classmethod
    def flattened(cls, given: Json) -> Json:
        return {"input" if name == "prompt" else name: value for name, value in given.items()}

    def answer(self, model: str, vectors: _Vectors, tokens: int) -> Json:
        return {"embedding": self._written(vectors[0]) if vectors else []}
