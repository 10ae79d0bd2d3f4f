"""localspec from Python. docs/python.md describes these names, and no others are public."""

from localspec.api.pair import LoadedPair, load
from localspec.api.reply import Reply
from localspec.engine.events import Statistics
from localspec.errors import LocalspecError

__all__ = ["LoadedPair", "LocalspecError", "Reply", "Statistics", "load"]
