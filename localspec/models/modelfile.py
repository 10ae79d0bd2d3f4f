"""What comes with a model's weights, in the words of Ollama's Modelfile."""

import json
from typing import NamedTuple, Self

from localspec.errors import LocalspecError
from localspec.models.gguf.local import LocalModel
from localspec.models.names import NamedModel
from localspec.models.presets import advised_settings
from localspec.store.text import read_text

_OLLAMA_NAMES = {"max_tokens": "num_predict", "ctx": "num_ctx"}
_LICENSE_KEYS = ("general.license", "general.license.name", "general.license.link")
_QUOTES = '"""'


class Modelfile(NamedTuple):
    system: str
    parameters: list[tuple[str, str]]
    """These are the ones that localspec applies, each with its value as a Modelfile spells it."""
    license: str

    @classmethod
    def of(cls, named: NamedModel, files: LocalModel) -> Self:
        settings = advised_settings(files) | {"ctx": files.preset.load.get("ctx")}
        parameters = [
            (_OLLAMA_NAMES.get(name, name), json.dumps(each, ensure_ascii=False))
            for name, value in settings.items()
            for each in (value if isinstance(value, tuple) else [value])
            if each is not None
        ]
        return cls(files.preset.system or "", parameters, _license(named, files))

    def text(self, paths: list[str]) -> str:
        """There is no TEMPLATE, which would be Go's. Ollama picks its own by the GGUF file's."""
        lines = [f"FROM {path}" for path in paths]
        lines += (
            f"PARAMETER {name} {value}" for name, value in self.parameters if name != "reasoning"
        )
        for command, text in (("SYSTEM", self.system), ("LICENSE", self.license)):
            if _QUOTES in text:  # A Modelfile has no escapes, so the rest would be commands.
                cause = (
                    f"A Modelfile cannot hold this model's {command}, which has {_QUOTES} in it."
                )
                raise LocalspecError(cause, f"--{command.lower()} prints it.")
            lines += [f"{command} {_QUOTES}{text}{_QUOTES}"] if text else []
        return "".join(f"{line}\n" for line in lines)


def _license(named: NamedModel, files: LocalModel) -> str:
    """Ollama keeps a licence's whole text. A GGUF file and the catalog only name it."""
    if named.ollama and named.ollama.licenses:
        return "\n".join(map(read_text, named.ollama.licenses)).strip()
    stored = (files.header.metadata.get(key) for key in _LICENSE_KEYS)
    listed = named.entry.license if named.entry and named.entry.license != "unknown" else ""
    return "\n".join(it for it in stored if isinstance(it, str)) or listed
