"""localspec from Python. docs/python.md describes these names, and no others are public."""

from localspec.api.embedder import LoadedEmbedder, load_embedder
from localspec.api.pair import LoadedPair, load
from localspec.api.reply import Reply
from localspec.engine.events import Statistics
from localspec.errors import LocalspecError
from localspec.messages.conversation import ToolCall

__all__ = [
    "LoadedEmbedder",
    "LoadedPair",
    "LocalspecError",
    "Reply",
    "Statistics",
    "ToolCall",
    "load",
    "load_embedder",
]
