"""All the different prompts and passages that --data holds."""

import heapq
from dataclasses import dataclass

from localspec.errors import LocalspecError
from localspec.prompts.inventory import Inventory
from localspec.prompts.reader import Inputs, Reader
from localspec.reporting import Reporter, counted
from localspec.train.data.sources import Source, sources_in

FEWEST_PROMPTS = 20
_MOST_SOURCES = 50_000  # More than a GPU answers in hours. It bounds memory.


@dataclass(frozen=True)
class Corpus:
    inputs: Inputs
    sources: list[Source]
    """They are shuffled, in an order that follows from the texts alone."""
    inventory: Inventory

    def check_size(self) -> None:
        count = sum(len(source.case.turns) for source in self.sources)
        if count < FEWEST_PROMPTS or len(self.sources) < 2:
            what = counted(count, "different prompt")
            if any(file.passages for file in self.inventory.files):
                what += " or passage" if count == 1 else " or passages"
            if count >= FEWEST_PROMPTS:
                what += ", all in one conversation"
            raise LocalspecError(
                f"{self.inputs.label} holds {what}.",
                f"Training needs at least {FEWEST_PROMPTS}, some of which are held out. Add more, "
                "or give a folder of your source files or text.",
            )


def read_corpus(inputs: Inputs, system: str | None, reporter: Reporter) -> Corpus:
    """Drop repeats. If there are too many, those with the greatest digests are a fair sample."""
    reader = Reader(inputs, reporter, for_training=True)
    kept, digests, is_cut = dict[bytes, Source](), list[bytes](), False
    for count, content in reader:
        count.prompts = 0
        for source in sources_in(content, count.path, system):
            if source.digest in kept:
                count.skipped["a repeat"] += 1
                continue
            count.passages += source.quotes_text
            count.prompts += not source.quotes_text
            kept[source.digest] = source
            heapq.heappush(digests, source.digest)
            if len(kept) > _MOST_SOURCES:
                del kept[heapq.heappop(digests)]
                is_cut = True
    if is_cut:
        reporter.notice(f"Using a sample of {_MOST_SOURCES:,} prompts.")
    # The first are answered first, and are the last that more data would push out of the sample.
    sources = [kept[digest] for digest in sorted(kept, reverse=True)]
    return Corpus(inputs, sources, reader.inventory)
