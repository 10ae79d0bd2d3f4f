"""The kinds of drafter, and which of them a file or an entry of the catalog belongs to."""

from localspec.drafters.head_spec import HEAD_FIX, HeadSpec
from localspec.drafters.kinds.dflash import DflashSpec, DsparkSpec
from localspec.drafters.kinds.eagle import EagleSpec
from localspec.drafters.kinds.model import ModelSpec
from localspec.drafters.kinds.mtp import MtpSpec
from localspec.drafters.spec import DrafterSpec
from localspec.errors import LocalspecError
from localspec.models.gguf.head_kinds import HEAD_TITLES, head_kind
from localspec.models.info import ModelInfo

HEAD_SPECS: dict[str, type[HeadSpec]] = {
    spec.kind: spec for spec in (MtpSpec, EagleSpec, DflashSpec, DsparkSpec)
}


def match_drafter(draft: ModelInfo, target: ModelInfo) -> DrafterSpec:
    """Raise an error that says why, if the model or the head cannot draft for the target."""
    if draft.gguf and (kind := head_kind(draft.gguf.header, draft.gguf.tensors)):
        return head_spec_type(kind, draft.name, target).read(draft.gguf, target).checked(target)
    return ModelSpec.matched(draft, target)


def head_spec_type(kind: str, name: str, target: ModelInfo) -> type[HeadSpec]:
    if kind not in HEAD_SPECS:
        raise LocalspecError(
            f"{name} cannot draft for {target.name}: it is a {HEAD_TITLES[kind]} head, a variant "
            "of DFlash that localspec does not run.",
            HEAD_FIX,
        )
    return HEAD_SPECS[kind]
