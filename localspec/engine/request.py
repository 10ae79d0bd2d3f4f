"""What a request asks of the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from localspec.engine.sampling.params import Sampling

if TYPE_CHECKING:  # It imports NumPy, which would double the time of --help.
    from localspec.engine.sampling.grammar import Grammar


@dataclass(frozen=True, kw_only=True)
class Request:
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    grammar: "Grammar | None" = None
    prediction: Sequence[int] = ()
    """The reply is expected to resemble these tokens. They change only the speed."""
    boundaries: Sequence[int] = ()
    """Later prompts may part from this one after about so many tokens. The likeliest is first."""
    cache_salt: str = ""
    """Only requests with the same salt share cached prompts and earlier replies."""
