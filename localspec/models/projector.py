"""A vision model's projector (mmproj), which turns an image into rows of the model's input."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from localspec.config import LoadConfig
from localspec.errors import LocalspecError
from localspec.models.gguf.filenames import is_projector_name, is_sidecar, model_stem, quant_tag
from localspec.models.gguf.header import read_header
from localspec.models.gguf.local import LocalModel, find_shards
from localspec.models.info import ModelInfo
from localspec.models.library.other_programs import files_under
from localspec.reporting import GIB, Reporter
from localspec.runtime.layout import WHOLE_IMAGE_TOKENS
from localspec.store.home import user_path
from localspec.store.stamps import Stamp

# mtmd lets an image's rows attend to each other in these, except in Gemma 4's two narrow models.
_NOT_CAUSAL = {"gemma3", "gemma4v", "gemma4uv", "sensenova_u1", "deepseek4v"}
_CAUSAL_GEMMAS = (1536, 2560)
_MOST_TOKENS = 1024
# These spend more patches on a token, so the encoder's work stays at about 4,096 patches.
_FEWER_TOKENS = {"idefics3": 256, "gemma4v": 448}
_LISTED_PATCHES, _WIDTH, _FEED_FORWARD = 4096, 1152, 4304  # of the catalog's largest encoder


@dataclass(frozen=True)
class ProjectorInfo:
    """Without a `path`, these are the catalog's figures, and the dimensions are assumed."""

    weights: int
    is_causal: bool
    most_tokens: int
    """mtmd scales an image down to about so many."""
    patches: int
    """The encoder takes up to so many at once."""
    width: int = _WIDTH
    feed_forward: int = _FEED_FORWARD
    path: Path | None = None
    fingerprint: str = ""
    stamp: Stamp = Stamp()  # noqa: RUF009


def find_projector(target: ModelInfo, config: LoadConfig) -> ProjectorInfo | None:
    """A model that is here gets one that is not, only if the settings ask for images."""
    if not config.may_read_images:
        return None
    if config.mmproj:
        return read_projector(user_path(config.mmproj))
    files = target.gguf
    if isinstance(files, LocalModel) and ((here := projector_of(files)) or not config.needs_images):
        return here
    if listed := target.entry and target.entry.projector:
        tokens = _MOST_TOKENS if listed.causal else WHOLE_IMAGE_TOKENS
        return ProjectorInfo(round(listed.gib * GIB), listed.causal, tokens, _LISTED_PATCHES)
    return None


def require_projector(model: LocalModel, reporter: Reporter) -> LocalModel:
    """Return the model with its projector, which is fetched if need be."""
    if projector_of(model):
        return model
    from localspec.models.install import add_projector  # The Hub client is slow to import.

    model = add_projector(model, reporter)
    if not projector_of(model):
        raise no_projector(model.name)
    return model


def no_projector(name: str) -> LocalspecError:
    fix = "Choose a model with vision from `localspec list`, or give its --mmproj FILE."
    return LocalspecError(f"{name} cannot read images, since it has no projector.", fix)


def projector_of(model: LocalModel) -> ProjectorInfo | None:
    for path in [model.projector] if model.projector else _beside(model.shards[0]):
        with suppress(LocalspecError):
            return read_projector(path)
    return None


def read_projector(path: Path) -> ProjectorInfo:
    header = read_header((stamp := Stamp.of(find_shards(path))).paths[0])
    if header.value("has_vision_encoder") is not True:
        raise LocalspecError(f"{path} is no projector for images.", "Give the model's mmproj file.")
    kind = str(header.value("vision.projector_type") or header.value("projector_type"))
    is_narrow = kind == "gemma4v" and header.number("vision.projection_dim") in _CAUSAL_GEMMAS
    is_causal = kind not in _NOT_CAUSAL or is_narrow
    # An encoder takes tiles of one size, or else a whole image, with 4 or 9 patches for each token.
    tile = (header.number("vision.image_size") // max(1, header.number("vision.patch_size"))) ** 2
    tokens = _FEWER_TOKENS.get(kind, _MOST_TOKENS) if is_causal else WHOLE_IMAGE_TOKENS
    whole = (9 if kind.startswith("gemma4") else 4) * tokens
    return ProjectorInfo(
        sum(tensor.size for tensor in header.tensors),
        is_causal,
        tokens,
        tile if kind in ("idefics3", "gemma3") else max(whole, min(tile, 4 * whole)),
        header.number("vision.embedding_length"),
        header.number("vision.feed_forward_length"),
        path,
        header.fingerprint,
        stamp,
    )


def _beside(model: Path) -> list[Path]:
    """Another model's projector may well load, and then the model would see noise.

    So a projector's name must begin the model's, or say nothing in a folder with no other model.
    """
    files = [file.path for file in files_under(model.parent, "", recursive=False)]
    models = {_words(file.name) for file in files if not is_sidecar(file.name)}
    suiting = []
    for file in (file for file in files if is_projector_name(file.name)):
        before, _, after = _words(file.name).partition("mmproj")
        own = before or after.removesuffix("model")
        if _words(model.name).startswith(own) if own else len(models) == 1:
            suiting.append((-len(own), file))
    return [file for _, file in sorted(suiting)]


def _words(name: str) -> str:
    """Return a file's name without its quant and its punctuation."""
    stem = model_stem(name).upper().replace(quant_tag(name) or "", "")
    return re.sub(r"[\W_]", "", stem).lower()
