"""The load settings, in one record.

The flags of every command, the Python API's checks and the commands that `fit` prints are all made
from the fields of `LoadConfig`. A new setting needs a field here, and the code that acts on it.
"""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args, get_type_hints

import msgspec
from msgspec import Meta

MAX_SLOTS = 32
DEFAULT_CTX = 32768
BASE_CTX = 8192
"""A plan gives up other things to hold so many tokens. More take only memory that is spare."""
_Threads = Annotated[
    int, Meta(ge=1, le=512, description="Use N threads. The default is one for each physical core.")
]
KEY_VARIABLE = "LOCALSPEC_API_KEY"
ON_CPU = "cpu"  # as a draft's device
_SHARE, _WORKER = r"[0-9]{1,9}(\.[0-9]{1,9})?", r"[A-Za-z0-9_.-]+:[0-9]{1,5}"
PRESET_FIELDS = {
    *("ctx", "kv_type", "gpu_layers", "cpu_experts", "expert_cache", "tensor_split"),
    *("expert_cpu_share", "draft_device", "images", "mmproj", "lora", "threads"),
}
_SCALED = re.compile(r"(.+):([-+]?(?:[0-9]{1,9}\.?[0-9]*|\.[0-9]+)(?:e-[0-9]+)?)", re.DOTALL)
_NOT_PRINTED = ("threads", "fit")  # `fit` recommends neither.

Use = Literal["server", "chat", "script", "measurement"]
"""This decides the context and the projector that a model gets where no flag says."""


@dataclass(frozen=True)
class Placement:
    """This says where a model's weights go when there is a GPU."""

    gpu_layers: int = -1
    """Layers are counted back from the output, which is one of them. A negative count means all."""
    cpu_experts: int = 0
    """So many of the first layers keep their experts on the CPU."""
    expert_cache: int = 0
    """The GPU caches so many MiB of those experts."""
    split: tuple[int, ...] = ()
    """The machine's GPUs take so many layers each, in turn. Without this, the first takes all."""

    @property
    def holders(self) -> list[int]:
        """List the GPUs that `split` gives any layers. The last of them has the output."""
        return [index for index, layers in enumerate(self.split) if layers]

    def on_gpus(self, layers: int) -> int:
        """Count those of a model's layers that GPUs hold, with its output as one more."""
        return layers + 1 if self.gpu_layers < 0 else min(self.gpu_layers, layers + 1)

    def is_whole(self, layers: int) -> bool:
        """Say whether a model of so many layers is all on the GPU."""
        return not self.cpu_experts and not 0 <= self.gpu_layers <= layers


class Lora(NamedTuple):
    """This names a LoRA adapter's file, and scales its change to the weights."""

    path: str
    scale: float = 1.0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read FILE[:SCALE]. Only a number after the last colon is a scale, so drives are safe."""
        scaled = _SCALED.fullmatch(text)
        return cls(scaled[1], float(scaled[2])) if scaled else cls(text)

    def __str__(self) -> str:
        is_plain = self.scale == 1 and not _SCALED.fullmatch(self.path)
        return self.path if is_plain else f"{self.path}:{self.scale!r}"


def anchored_loras(value: object, folder: Path) -> object:
    """Spell one adapter, or a list, with whole paths. What is neither is left for the checks."""

    def anchored(text: object) -> object:
        if not (text and isinstance(text, str | os.PathLike)):
            return text
        path, scale = Lora.parse(os.fspath(text))
        return str(Lora(str((folder / os.path.expanduser(path)).absolute()), scale))  # noqa: PTH111

    return [anchored(it) for it in (value if isinstance(value, list | tuple) else [value])]


@dataclass(frozen=True)
class Preset:
    """These come with a model's name."""

    system: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    load: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None
    """This chat template takes the place of the file's."""
    messages: tuple[tuple[str, str], ...] = ()
    """Each chat begins with these roles and texts."""
    draft: str | None = None
    """This draft was published with the model."""


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    """Each field that has a description is the flag of the same name."""

    ctx: Annotated[
        int,
        Meta(ge=32, description="Hold N tokens of context. The default is what fits, up to 32768."),
    ] = DEFAULT_CTX
    kv_type: Annotated[
        Literal["f16", "q8_0", "q4_0"],
        Meta(description="Keep the KV cache in this number type. The default is f16."),
    ] = "f16"
    gpu_layers: Annotated[
        int,
        Meta(
            ge=-1,
            le=99_999,
            description="Put N layers of each model on the GPU, or all with -1. The default is as "
            "many as fit.",
        ),
    ] = -1
    cpu_experts: Annotated[
        int, Meta(ge=0, le=99_999, description="Keep the experts of the first N layers on the CPU.")
    ] = 0
    expert_cache: Annotated[
        int,
        Meta(
            ge=0,
            le=2**20,
            description="Cache N MiB of the CPU's experts on the GPU. By default a cache is timed, "
            "and used if it is faster.",
        ),
    ] = 0
    expert_cpu_share: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            examples=["SHARE"],
            description="Compute this share of that cache's misses on the CPU.",
        ),
    ] = 0.0
    tensor_split: Annotated[
        str,
        Meta(
            pattern=rf"^({_SHARE}(,{_SHARE})*)?\Z",
            examples=["3,1"],
            description="Share the layers among the GPUs in these proportions. The default is as "
            "few GPUs as will hold them.",
        ),
    ] = ""
    draft_device: Annotated[
        str,
        Meta(
            pattern=r"^(cpu|[0-9]{1,2})?\Z",
            examples=["1", "cpu"],
            description="Run a draft model on this GPU, counted from 0, or on the CPU. The default "
            "is the fastest GPU with room.",
        ),
    ] = ""
    rpc: Annotated[
        str,
        Meta(
            pattern=rf"^({_WORKER}(,{_WORKER})*)?\Z",
            examples=["HOST:50052"],
            extra={"repeats": True},
            description="Use the memory of a `localspec worker` too. Repeat for several. Its key "
            "goes in LOCALSPEC_RPC_KEY.",
        ),
    ] = ""
    images: Annotated[
        Literal["auto", "on", "gpu", "cpu", "off"],
        Meta(description="Load a vision model's projector. The default, auto, needs spare memory."),
    ] = "auto"
    mmproj: Annotated[
        str,
        Meta(examples=["FILE"], description="Read images with this projector, and not its own."),
    ] = ""
    lora: Annotated[
        tuple[str, ...],
        Meta(
            examples=["FILE[:SCALE]"],
            extra={"names": ["--lora", "--lora-scaled"]},  # The second is llama-server's.
            description="Apply this LoRA adapter to the model. Repeat for several.",
        ),
    ] = ()
    threads: _Threads | None = None
    parallel: Annotated[
        int,
        Meta(ge=1, le=MAX_SLOTS, description="Decode N replies at once, each with a full context."),
    ] = 1
    fit: Annotated[
        bool, Meta(description="Check memory first, and adjust what no flag has set.")
    ] = True
    use: Use = "server"
    learn: bool = False
    """Memory is left for --learn, which only some commands have."""
    snapshots: int | None = None
    """llama.cpp keeps so many copies of a recurrent state. The planner fills this in."""
    checkpoints: int = 1
    """A slot keeps so many checkpoints within its prompt. The planner raises this if it can."""
    long_head_batches: bool | None = None
    """Heads prefill in the target's batches. The planner fills this in, by the room there is."""
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The user chose these fields, so the planner leaves them alone."""

    def with_flags(self, **flags: object) -> Self:
        """Check the values against their limits and mark them as given. None means not given."""
        flags = {name: value for name, value in flags.items() if value is not None}
        if "lora" in flags:
            flags["lora"] = anchored_loras(flags["lora"], Path())
        return msgspec.convert(vars(self) | flags | {"given": {*self.given, *flags}}, type(self))

    def with_preset(self, preset: Preset) -> Self:
        """Add a model's own load settings, where no flag has set them."""
        flags = {name: preset.load[name] for name in preset.load.keys() - self.given}
        return self.with_flags(**flags) if flags else self

    def flags_beyond(self, defaults: Self) -> list[str]:
        """Return the words of a command that turn `defaults` into these settings."""
        names = (name for name in described(LoadConfig) if name not in _NOT_PRINTED)
        changed = {name: it for name in names if (it := vars(self)[name]) != vars(defaults)[name]}
        return [
            word
            for name, value in changed.items()
            for each in (value if isinstance(value, tuple) else [value])
            for word in (f"--{name.replace('_', '-')}", str(each))
        ]

    def for_another_model(self) -> Self:
        """Adapters and a projector belong to one model, and another may have no projector."""
        own = {"lora"} if self.images == "off" else {"lora", "images", "mmproj"}
        defaults = {name: getattr(LoadConfig, name) for name in own}
        return replace(self, **defaults, given=self.given - own)

    @property
    def loras(self) -> tuple[Lora, ...]:
        return tuple(map(Lora.parse, self.lora))

    @property
    def needs_images(self) -> bool:
        is_asked = self.images not in ("auto", "off") or (self.images == "auto" and self.mmproj)
        return bool(is_asked) and self.use != "measurement"

    @property
    def may_read_images(self) -> bool:
        """A script's model gets its projector only with the first image."""
        return self.needs_images or (self.images == "auto" and self.use in ("server", "chat"))

    @property
    def placement(self) -> Placement:
        cache = self.expert_cache if self.cpu_experts else 0
        return Placement(self.gpu_layers, self.cpu_experts, cache)

    @property
    def shares(self) -> tuple[float, ...]:
        return tuple(map(float, filter(None, self.tensor_split.split(","))))

    @property
    def workers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, self.rpc.split(","))))

    @property
    def calibration_key(self) -> str:
        """Stored timings are found by this text, so a setting at its default must add nothing."""
        # The shares follow the free memory from day to day, and matter far less than the devices.
        gpus = [at for at, share in enumerate(self.shares) if share]
        parts = (
            (f"{self.gpu_layers} GPU layers, {self.kv_type}", True),
            (f"{self.cpu_experts} layers of experts on the CPU", self.cpu_experts),
            (f"{self.expert_cache} MiB of cached experts", self.placement.expert_cache),
            (f"{self.expert_cpu_share} of misses on the CPU", self.expert_cpu_share),
            (f"{self.snapshots} snapshots", self.snapshots),
            (f"GPUs {gpus}", self.shares),
            (f"drafts on {self.draft_device}", self.draft_device),
            (f"workers {self.rpc}", self.rpc),
            (f"{self.parallel} slots", self.parallel > 1),
        )
        return ", ".join(text for text, is_set in parts if is_set)


@functools.cache
def described(record: type) -> dict[str, tuple[Any, Any]]:
    """Return the type and the `Meta` of each field that users may set."""
    hints = get_type_hints(record, include_extras=True)
    return {
        name: get_args(each)
        for name, hint in hints.items()
        for each in (hint, *get_args(hint))
        if hasattr(each, "__metadata__")
    }
