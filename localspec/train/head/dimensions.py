"""How large a new head is, so that a draft token is cheap beside a step of its target."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.models.gguf.local import LocalModel
from localspec.reporting import MIB

_COST_SHARE = 0.08  # of the bytes that the target reads for a token
_VOCABULARIES = (32768, 16384, 8192, 4096)
_TOKENS_A_WIDTH = 24  # More would leave the output layer larger than all the rest.
_WIDTH_SHARES = (3 / 4, 2 / 3, 1 / 2, 3 / 8, 1 / 4, 3 / 16, 1 / 8)
_NARROWEST, _WIDTH_STEP = 128, 64
_Q8_BYTES = 34 / 32
_FEWEST_ROWS, _MOST_ROWS = 1024, 2048
_FEWEST_STEPS = 1500
_BYTES_A_PARAMETER = 24  # itself, its gradient, its momentum, the best so far, and copies
_TORCH_BYTES = 512 * MIB
DEPTH = 4
"""Training unrolls a draft for so many tokens."""


@dataclass(frozen=True)
class Design:
    target_width: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int

    @classmethod
    def of_width(cls, target_width: int, width: int, vocabulary: int) -> Self:
        head_size = 64 if width < 2048 else 128
        heads = max(1, width // head_size)
        kv_heads = next(n for n in range(math.ceil(heads / 4), heads + 1) if heads % n == 0)
        feed_forward = _rounded(8 / 3 * width)
        return cls(target_width, width, feed_forward, heads, kv_heads, head_size, vocabulary)

    @classmethod
    def of_head(cls, head: LocalModel) -> Self:
        number, ids = head.header.number, head.tensor("d2t")
        width, heads = number("embedding_length"), max(1, number("attention.head_count"))
        return cls(
            number("target_hidden_size"),
            width,
            number("feed_forward_length"),
            heads,
            number("attention.head_count_kv") or heads,
            number("attention.key_length") or width // heads,
            ids.elements if ids else head.shape.vocabulary,
        )

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        width, inner = self.width, self.feed_forward
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        layer = {
            "attn_q": (queries, 2 * width), "attn_k": (keys, 2 * width),
            "attn_v": (keys, 2 * width), "attn_output": (width, queries),
            "ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner),
        }  # fmt: skip
        fusion = {"fc.weight": (width, EAGLE_TAPS * self.target_width)}
        return fusion | {f"blk.0.{name}.weight": shape for name, shape in layer.items()}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.matrices.values()))

    @property
    def batch_rows(self) -> tuple[int, int]:
        """Return a step's scored rows and all its rows. A wider head's optimizer needs more."""
        scored = min(max(_FEWEST_ROWS, self.width), _MOST_ROWS)
        return scored, 4 * scored

    @property
    def step_operations(self) -> float:
        """Drafts are unrolled for two tokens on average, and then the optimizer runs."""
        draft_step = 6 * self.parameters + 4 * min(self.vocabulary, _VOCABULARIES[-1]) * self.width
        return 2 * draft_step * self.batch_rows[0] + 24 * self.width * self.parameters

    def training_bytes(self, context: int) -> int:
        """Estimate it for a batch that a text of the full context has just overfilled."""
        scored, rows = (count + context for count in self.batch_rows)
        weights = _BYTES_A_PARAMETER * self.parameters + 6 * self.vocabulary * self.width
        prefill = 16 * EAGLE_TAPS * self.target_width + 32 * self.width
        drafting = 16 * self.feed_forward + 64 * self.width + 7 * self.vocabulary + 5 * context
        return _TORCH_BYTES + weights + rows * prefill + DEPTH * scored * drafting

    @property
    def bytes_read(self) -> float:
        """A draft's first token reads this much. The taps' projection has two bytes a weight."""
        fusion = math.prod(self.matrices["fc.weight"])
        return (self.parameters - fusion + self.vocabulary * self.width) * _Q8_BYTES + 2 * fusion


def cheap_designs(
    width: int, vocabulary: int, target_bytes: float, only: int | None = None
) -> Iterator[Design]:
    """Yield designs for such a target, the widest first or of the `only` width wanted.

    The last is given whatever it costs.
    """
    narrower = {_rounded(width * share) for share in _WIDTH_SHARES}
    widths = [width, *sorted((w for w in narrower if _NARROWEST <= w < width), reverse=True)]
    widths = [only] if only else widths
    for each in widths:
        sizes = [size for size in _VOCABULARIES[:-1] if size <= _TOKENS_A_WIDTH * each]
        sizes.append(_VOCABULARIES[-1])
        designs = [Design.of_width(width, each, min(vocabulary, size)) for size in sizes]
        cheap = [design for design in designs if design.bytes_read <= _COST_SHARE * target_bytes]
        yield from cheap[:1] or (designs[-1:] if each == widths[-1] else [])


def trainable_designs(designs: list[Design], operations: float) -> list[Design]:
    """A narrow head that has been trained is better than a wide one that has hardly begun."""
    return [d for d in designs if operations / d.step_operations >= _FEWEST_STEPS] or designs[-1:]


def _rounded(size: float) -> int:
    return _WIDTH_STEP * max(1, round(size / _WIDTH_STEP))
