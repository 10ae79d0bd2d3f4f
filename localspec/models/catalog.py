"""The models that localspec knows by name, from models.toml."""

import difflib
import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from localspec.errors import LocalspecError


@dataclass(frozen=True)
class Source:
    format: Literal["gguf", "safetensors"]
    repo: str
    pretokenizer: str = ""
    """llama.cpp's name for the tokenizer's splitting rule; conversion needs it."""


@dataclass(frozen=True)
class Entry:
    name: str
    title: str
    license: str
    quant: str
    sources: tuple[Source, ...]
    drafts: tuple[str, ...]
    """Model references, best first."""


@dataclass(frozen=True)
class Catalog:
    starter: str
    entries: dict[str, Entry]

    def entry(self, name: str) -> Entry:
        if name in self.entries:
            return self.entries[name]
        nearest = difflib.get_close_matches(name, self.entries, n=1, cutoff=0.5)
        suggestion = f"Did you mean {nearest[0]}? " if nearest else ""
        raise LocalspecError(
            f'No model is named "{name}".',
            f"{suggestion}`localspec list` shows the catalog; owner/repo and a path to a .gguf "
            "file work too.",
        )

    def find_repo(self, repo: str) -> tuple[Entry, Source] | None:
        for entry in self.entries.values():
            for source in entry.sources:
                if source.repo.lower() == repo.lower():
                    return entry, source
        return None


@functools.cache
def load_catalog() -> Catalog:
    package = Path(__file__).parents[1]
    # A wheel holds the file inside the package; a checkout holds it beside the package.
    folder = package if (package / "models.toml").exists() else package.parent
    document = tomllib.loads((folder / "models.toml").read_text(encoding="utf-8"))
    entries = {
        name: Entry(
            name=name,
            title=fields["title"],
            license=fields["license"],
            quant=fields["quant"],
            sources=tuple(Source(**source) for source in fields["sources"]),
            drafts=tuple(fields.get("drafts", ())),
        )
        for name, fields in document["models"].items()
    }
    return Catalog(document["starter"], entries)
