"""A model's dimensions, as far as they decide memory and speed. The catalog spells them out."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_LAYERS = 512  # llama.cpp asserts this

Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(gt=0, le=2**31)]
Layers = Annotated[int, Meta(gt=0, le=MAX_LAYERS)]
Amount = Annotated[float, Meta(gt=0, le=1e5)]


class Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of a TOML file."""


class Cache(Record, frozen=True):
    """Attention layers that keep keys and values alike. Those that reuse another's do not count."""

    layers: Layers
    kv_heads: Amount
    """The mean, if the layers differ."""
    head_size: Positive
    value_size: Count | None = None
    """If it is not the head size. With latent attention (MLA) it is 0."""
    window: Count = 0
    """In tokens, for sliding-window layers."""

    @property
    def head_sizes(self) -> tuple[int, int]:
        """Of a key and of a value."""
        return self.head_size, self.head_size if self.value_size is None else self.value_size

    @property
    def values_per_token(self) -> float:
        """In one layer."""
        return self.kv_heads * sum(self.head_sizes)


class Recurrent(Record, frozen=True):
    """Layers with a state of fixed size, in Mamba's terms."""

    layers: Layers
    inner_size: Positive
    state_size: Count
    groups: Count
    conv_kernel: Positive
    snapshots: bool = True
    """Whether llama.cpp can keep a copy for each token of a batch, to roll back to."""

    @property
    def channels(self) -> int:
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def state_values(self) -> int:
        """In one layer."""
        return (self.conv_kernel - 1) * self.channels + self.state_size * self.inner_size


class Experts(Record, frozen=True):
    count: Positive
    used: Positive
    feed_forward: Positive

    @property
    def idle_share(self) -> float:
        """Of the experts, for one token."""
        return max(0.0, 1 - self.used / self.count)


class Shape(Record, frozen=True):
    billions: Amount
    """Of parameters."""
    layers: Layers
    """Without those of an MTP head."""
    width: Positive
    heads: Count
    vocabulary: Positive
    context: Positive
    """The longest that it was trained for."""
    caches: tuple[Cache, ...] = ()
    feed_forward: Count = 0
    tied: bool = False
    """Whether the input embeddings also serve as the output layer."""
    per_layer_width: Count = 0
    """Of the extra embedding that each layer of a small Gemma gets."""
    recurrent: Recurrent | None = None
    experts: Experts | None = None

    @property
    def can_branch(self) -> bool:
        """Whether more sequences cost no memory. Windows and states are kept for each."""
        return not self.recurrent and not any(cache.window for cache in self.caches)
