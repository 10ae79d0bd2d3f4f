"""What lookup searches beside a request's own text: earlier replies, and the user's corpus."""

from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from localspec.drafters.history import MAX_TOKENS, ReplyHistory
from localspec.drafters.kinds.lookup import LookupDrafter
from localspec.drafters.suffix_array import SuffixArray
from localspec.engine.spec_decode.drafter import GAP
from localspec.errors import LocalspecError
from localspec.reporting import Reporter
from localspec.store.folders import FolderTexts
from localspec.store.home import user_path
from localspec.store.text import read_text

if TYPE_CHECKING:  # It loads llama.cpp.
    from localspec.runtime.vocabulary import Vocabulary

_MAX_CORPUS_BYTES = 4 * MAX_TOKENS  # A token is about four bytes of text.


class LookupTexts:
    def __init__(self) -> None:
        self.history, self.corpus = ReplyHistory(), SuffixArray()

    def drafter(self, *, with_history: bool) -> LookupDrafter:
        return LookupDrafter(self.history if with_history else None, self.corpus)

    def add_texts(self, texts: Sequence[str], vocabulary: "Vocabulary", reporter: Reporter) -> None:
        """Every request can then draft from them, whatever its salt."""
        tokens = array("I")
        with reporter.task("Indexing text for lookup") as advance:
            for done, text in enumerate(texts):
                advance(done / len(texts))
                with suppress(LocalspecError):  # One endless word is no text to draft from.
                    tokens.extend([*vocabulary.tokenize(text, parse_control=False), GAP])
            self.corpus.extend(tokens)


def read_corpus(paths: Iterable[str], reporter: Reporter) -> list[str]:
    """Read the files and folders of --lookup-corpus, up to the limit."""
    texts, room = list[str](), _MAX_CORPUS_BYTES
    for path in map(user_path, paths):
        before, folder = len(texts), FolderTexts(path) if path.is_dir() else None
        for text in filter(None, (it for _, it in folder) if folder else [read_text(path)]):
            texts.append(text[:room])
            if (room := room - len(text)) <= 0:
                break
        if folder:
            folder.report(reporter)
        if room <= 0:
            reporter.notice(
                f"Lookup takes only the first {_MAX_CORPUS_BYTES // 2**20} MiB of text, which "
                f"ends in {path}. Name the folders that matter most."
            )
            break
        if len(texts) == before:
            raise LocalspecError(
                f"{path} holds no text for --lookup-corpus.", "Name a folder of code or text."
            )
    return texts
