"""A model on disk, checked for whatever would stop or abort llama.cpp."""

from dataclasses import dataclass
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.models.filenames import is_gguf_name, model_stem, shard_names
from localspec.models.header import Header, read_header

_NOT_MODELS = {
    "clip": "a vision or audio projector (mmproj)",
    "eagle3": "an EAGLE-3 draft head",
    "dflash": "a DFlash draft head",
    "gemma4-assistant": "an MTP draft head",
}
_MAX_LAYERS = 512  # llama.cpp asserts this


@dataclass(frozen=True)
class LocalModel:
    name: str
    """For display."""
    reference: str
    """A MODEL argument that finds these files again, from any folder."""
    shards: tuple[Path, ...]
    header: Header

    @property
    def trained_context(self) -> int:
        return int(_dimension(self.header, "context_length") or 0)

    @property
    def chat_template(self) -> str | None:
        template = self.header.metadata.get("tokenizer.chat_template")
        return template if isinstance(template, str) and template.strip() else None


def open_model(path: Path, reference: str | None = None) -> LocalModel:
    """Check the model that `path`, which may be any of its shards, belongs to."""
    if path.is_dir():
        inside = sorted(file for file in path.iterdir() if is_gguf_name(file.name))
        example = f", such as {inside[0]}" if inside else ""
        raise LocalspecError(f"{path} is a folder.", f"Give the path of a .gguf file{example}.")
    if not path.exists():
        raise LocalspecError(f"There is no file {path}.", "Check the path.")
    shards = tuple(path.with_name(name) for name in shard_names(path.name))
    for shard in shards:
        if not shard.exists():
            raise LocalspecError(
                f"The shard {shard} is missing.", f"Put all {len(shards)} shards in one folder."
            )
    headers = [read_header(shard) for shard in shards]
    _check_is_chat_model(shards[0], headers[0], sum(header.tensor_count for header in headers))
    name = reference.split("/", 1)[-1] if reference else model_stem(path.name)
    return LocalModel(name, reference or str(shards[0]), shards, headers[0])


def _check_is_chat_model(path: Path, header: Header, tensor_count: int) -> None:
    if description := _describe_other_kind(header, tensor_count):
        raise LocalspecError(
            f"{path} is {description}, not a language model that can run alone.",
            "Choose a chat model's main GGUF file.",
        )
    for key, most in (("block_count", _MAX_LAYERS), ("context_length", 2**31)):
        value = _dimension(header, key)
        if value is None or not 0 < value <= most:
            raise LocalspecError(
                f"{path} is damaged: its {key} is {'missing' if value is None else value}.",
                "Download it again, or choose another build.",
            )


def _describe_other_kind(header: Header, tensor_count: int) -> str | None:
    architecture = str(header.metadata.get("general.architecture"))
    if architecture in _NOT_MODELS:
        return _NOT_MODELS[architecture]
    if (kind := str(header.metadata.get("general.type"))) in ("adapter", "imatrix"):
        return f"an {kind} file"
    if _dimension(header, "pooling_type") or _dimension(header, "attention.causal") == 0:
        return "an embedding model"
    if tensor_count == 0:
        return "a vocabulary without weights"
    if not isinstance(header.metadata.get("tokenizer.ggml.tokens"), list):
        return "a set of weights without a tokenizer"
    return None


def _dimension(header: Header, key: str) -> int | None:
    value = header.metadata.get(f"{header.metadata.get('general.architecture')}.{key}")
    return value if isinstance(value, int) else None
