"""Loading an embedding model, and asking it for vectors."""

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from localspec.api.arguments import LogReporter, Name, load_config
from localspec.errors import LocalspecError
from localspec.models.resolve import obtain
from localspec.setup.first_use import set_up_if_missing

if TYPE_CHECKING:
    from localspec.llm.embedding import EmbeddingModel


def load_embedder(
    model: Name, *, threads: int | None = None, yes: bool = False
) -> "LoadedEmbedder":
    """Fetch and load an embedding model, as `localspec serve` does."""
    config, reporter = load_config({"threads": threads}), LogReporter(assume_yes=yes)
    set_up_if_missing(reporter)
    from localspec.llm.embedding import EmbeddingModel
    from localspec.plan.embedding import plan_embedding
    from localspec.plan.hardware.choose import this_machine

    if not (files := obtain(os.fspath(model), reporter, may_embed=True)).embeds:
        raise LocalspecError(f"{files.name} is no embedding model.", "Open it with `load`.")
    plan = plan_embedding(files, machine := this_machine(config, reporter))
    return LoadedEmbedder(EmbeddingModel(plan, machine.threads, (), reporter))


class LoadedEmbedder:
    """Close it, or use it as a context manager."""

    def __init__(self, model: "EmbeddingModel") -> None:
        self._model, self._lock = model, threading.Lock()
        self.name, self.context, self.dimensions = (
            model.model.name,
            model.model.context,
            model.width,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def embed(
        self, texts: str | Sequence[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        """Return a row of length 1 for each text."""
        with self._lock:
            return self._model.embed(
                [texts] if isinstance(texts, str) else texts, dimensions, truncate
            )

    def close(self) -> None:
        with self._lock:
            self._model.close()
