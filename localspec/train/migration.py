"""Taking over a run of the first release, whose folder has no record of it.

Such a folder is named by a digest of all its data, and its replies are numbered in the order of
their jobs. Both can be worked out again if the data is unchanged.
"""

import hashlib
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from localspec.reporting import Reporter
from localspec.store.files import name_for
from localspec.train.config import TrainConfig
from localspec.train.data.corpus import Corpus, read_corpus
from localspec.train.data.features import stored_samples, write_index
from localspec.train.data.sources import PASSAGE_CHARACTERS, Source
from localspec.train.data.split import MOST_REPLIES, repeat_of, source_of, split
from localspec.train.plan import TrainPlan
from localspec.train.workspace import Run, Workspace, training_folder

_OLD_NAME = "?" * 16


def adopt_old_run(
    config: TrainConfig, plan: TrainPlan, corpus: Corpus, run: Run, new: Workspace
) -> None:
    if not any(training_folder().glob(_OLD_NAME)):
        return
    old = corpus
    if any(source.quotes_text for source in corpus.sources) and "-" not in corpus.inputs.names:
        old = read_corpus(corpus.inputs, config.system, Reporter(), _old_passage_end)
    sources = old.sources[::-1]
    digest = hashlib.sha256(b"".join(source.digest for source in sources)).hexdigest()
    prompting = config.template and config.template[0], config.reasoning, config.max_tokens
    subject = plan.target.header.fingerprint, plan.wiring.layers, digest, prompting
    found = Workspace(name_for(ascii((1, subject)), 16), new.head)
    if not (
        found.is_newer_than(plan.target.shards) and (samples := stored_samples(found.features))
    ):
        return
    jobs = list(islice(split(sources, {}).jobs(), 1 + max(sample.job for sample in samples)))
    by_id = {source.id: source for source in sources}

    def new_number(job: int) -> int:
        return _successor(by_id[source_of(job)], corpus.sources) + repeat_of(job)

    renumbered = [sample._replace(job=new_number(jobs[sample.job].number)) for sample in samples]
    with found.locked():
        found.features.rename(new.features)
        write_index(new.features, renumbered)
        new.note_run(replace(run, learned={source_of(sample.job) for sample in renumbered}))


def _successor(old: Source, sources: Sequence[Source]) -> int:
    """Return the first job of the same prompt, or of the passage that now holds its middle."""
    if old.quotes_text:
        text = old.case.turns[0].partition("\n\n")[2]
        middle = text[len(text) // 2 :][:40]
        same_file = [source for source in sources if source.file == old.file] or [old]
        old = max(same_file, key=lambda source: middle in source.case.turns[0])
    return old.id * MOST_REPLIES


def _old_passage_end(text: str, start: int) -> int:
    half, end = start + PASSAGE_CHARACTERS // 2, start + PASSAGE_CHARACTERS
    places = (text.rfind(gap, half, end) for gap in ("\n\n", "\n", " "))
    return next((place for place in places if place >= 0), end)
