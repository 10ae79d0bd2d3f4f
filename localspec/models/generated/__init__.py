"""This package makes small models with random weights, to try llama.cpp without a download."""

from localspec.models.generated.heads import assistant, dflash, eagle
from localspec.models.generated.targets import SHAPES, VOCABULARY, target

__all__ = ["SHAPES", "VOCABULARY", "assistant", "dflash", "eagle", "target"]
