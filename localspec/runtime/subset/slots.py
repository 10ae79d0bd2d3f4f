"""Keeping the subset of each slot of a head fitted to that slot's conversation."""

from collections.abc import Callable, Sequence

from localspec.runtime.subset.choice import Follower, Pages
from localspec.runtime.subset.graph import GraphEditor
from localspec.runtime.subset.tables import StoredLayer, Tables
from localspec.runtime.vocabulary import Vocabulary


def pages_of(vocabulary: Vocabulary, base: int, page: int) -> Pages:
    controls = vocabulary.control_tokens | vocabulary.user_defined_tokens
    return Pages(map(vocabulary.piece, range(vocabulary.size)), controls.values(), base, page)


class Subsets:
    def __init__(
        self,
        editor: GraphEditor,
        vocabulary: Vocabulary,
        stored: StoredLayer,
        forget_graph: Callable[[], None],
    ) -> None:
        assert editor.layer is not None
        subset, slots = editor.subset, len(editor.uses_subset)
        self._editor, self._forget_graph = editor, forget_graph
        pages = pages_of(vocabulary, subset.base, subset.page)
        self._followers = [Follower(pages) for _ in range(slots)]
        self._tables = editor.tables = Tables(editor.layer, stored, pages.base, subset.page, slots)
        for slot in range(slots):
            self.follow(slot, ())

    def start(self, slot: int, tokens: Sequence[int]) -> None:
        """A request begins. Its rows wait for `follow`, since the head may never be asked."""
        self._followers[slot].start(tokens)

    def follow(self, slot: int, tokens: Sequence[int]) -> None:
        if not (follower := self._followers[slot]).follow(tokens):
            return
        if (page := follower.page) is not None:
            self._tables.hold(slot, page)
        if self._editor.uses_subset[slot] != (page is not None):
            self._editor.uses_subset[slot] = page is not None
            self._forget_graph()

    def close(self) -> None:
        """Call once, after closing the context."""
        self._tables.close()
