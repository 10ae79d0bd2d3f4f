"""Whether each model on this machine can run, as its headers tell."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from localspec.errors import LocalspecError
from localspec.models.gguf.filenames import shard_names
from localspec.models.names import NamedModel


class Readiness(NamedTuple):
    model: NamedModel
    size: int | None
    """This is None if a file is missing."""
    problem: str | None = None
    embeds: bool = False


def readiness_of(model: NamedModel) -> Readiness:
    size, path = None, Path(model.path or "")
    with suppress(OSError, ValueError):
        size = sum(path.with_name(it).stat().st_size for it in shard_names(path.name))
    try:
        return Readiness(model, size, embeds=model.open(may_embed=True).embeds)
    except LocalspecError as error:
        return Readiness(model, size, error.cause.replace(f"{path} is ", "It is "))
