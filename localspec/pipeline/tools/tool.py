"""A tool that a client offers."""

from dataclasses import dataclass, field
from typing import Any

from localspec.pipeline.schemas.reading import Schema


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)
    strict: bool = False
    """Its arguments must match `parameters`."""

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object", "properties": {}, **self.parameters}
