"""The second stage trains and exports the head, and scores simpler drafters beside it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from localspec.drafters.history import ReplyHistory
from localspec.drafters.kinds.eagle import eagle_title
from localspec.drafters.kinds.lookup import LookupDrafter
from localspec.engine.spec_decode.drafter import DraftToken
from localspec.errors import LocalspecError
from localspec.models.gguf.local import LocalModel, open_model
from localspec.reporting import Reporter
from localspec.store.files import replacing
from localspec.train.config import TimeBudget
from localspec.train.data.features import Features, Sample
from localspec.train.head.export import export_head
from localspec.train.head.initialize import write_initial_head
from localspec.train.head.network import Network
from localspec.train.optim.trainer import Trainer
from localspec.train.plan import TrainPlan
from localspec.train.result import TrainResult
from localspec.train.workspace import Workspace

_MOST_PAIRS = 500_000


def train_head(
    plan: TrainPlan,
    features: Features,
    workspace: Workspace,
    time_budget: TimeBudget,
    reporter: Reporter,
) -> TrainResult:
    with reporter.task("Preparing the head") as advance:
        start = plan.start or _untrained_head(plan, features, workspace)
        advance(0.5)
        bigram, lookup = bigram_acceptance(features), lookup_acceptance(features)
        network = Network.reading(features, start, plan.target)
        trainer = Trainer(network, features, plan.device, is_new=plan.start is None)
    if workspace.checkpoint.exists() and not trainer.resume(workspace.checkpoint):
        reporter.notice("The checkpoint cannot be read, so training starts again.")
        time_budget.charge(-workspace.trained_seconds)
    design = network.design
    reporter.notice(
        f"The {eagle_title(start)} head is {design.width:,} wide and scores {design.vocabulary:,} "
        f"tokens. It trains on {plan.device.place.type.upper()}."
    )
    if trainer.progress.steps and time_budget.for_training() < 0.05 * time_budget.training_share:
        reporter.notice("The checkpoint has used up --minutes, so it hardly trains any further.")
    is_whole = trainer.run(time_budget.for_training(), workspace, reporter)
    if not trainer.progress.steps:
        raise KeyboardInterrupt
    export_head(start, trainer.best, plan.config.out)

    training, progress = features.part(held_out=False), trainer.progress
    tokens = sum(sample.scored for sample in training)
    return TrainResult(
        head=str(plan.config.out),
        target=plan.target.reference,
        kind=eagle_title(start),
        width=design.width,
        vocabulary=design.vocabulary,
        bytes=plan.config.out.stat().st_size,
        prompts_used=len(features.learned_sources),
        replies=len(training),
        tokens=tokens,
        held_out_replies=len(features.part(held_out=True)),
        steps=progress.steps,
        epochs=progress.tokens / tokens,
        acceptance_by_depth=progress.acceptance,
        bigram_acceptance=bigram,
        lookup_acceptance=lookup,
        interrupted=not is_whole,
    )


def _untrained_head(plan: TrainPlan, features: Features, workspace: Workspace) -> LocalModel:
    """The head is made once, since more data would give it other tables than its checkpoint's."""
    if workspace.checkpoint.exists():
        try:
            return open_model(workspace.start, as_draft=True)
        except LocalspecError:
            workspace.checkpoint.unlink()
    with replacing(workspace.start, private=True) as scratch:
        taps, norms = plan.wiring.layers, plan.config.with_norms
        write_initial_head(scratch, plan.target, plan.design, taps, features, with_norms=norms)
    return open_model(workspace.start, as_draft=True)


def bigram_acceptance(features: Features) -> float:
    pairs = Counter[tuple[int, int]]()
    for sample in features.part(held_out=False):
        rows = features.read(sample)[sample.first :]
        pairs.update(zip(rows["token"].tolist(), rows["ids"][:, 0].tolist(), strict=True))
        if len(pairs) > _MOST_PAIRS:
            break
    table = dict(pair for pair, _ in reversed(pairs.most_common()))
    texts = _scored_texts(features, features.part(held_out=True))
    return fmean(table.get(text[-1]) == wanted for text, wanted, _ in texts)


def lookup_acceptance(features: Features) -> float:
    guesses = lookup_guesses(features, features.part(held_out=True))
    return fmean(bool(guess and guess.token == wanted) for guess, wanted in guesses)


def lookup_guesses(
    features: Features, samples: Sequence[Sample], history: ReplyHistory | None = None
) -> Iterator[tuple[DraftToken | None, int]]:
    """Yield lookup's first token for each scored row, with the target's likeliest."""
    lookup = LookupDrafter(history)
    for text, wanted, is_new in _scored_texts(features, samples):
        if is_new:
            lookup.start(text)
        yield next(iter(lookup.propose(text, (), 1)), None), wanted


def _scored_texts(
    features: Features, samples: Sequence[Sample]
) -> Iterator[tuple[list[int], int, bool]]:
    """Yield the text up to each scored row, the likeliest next token, and if a reply begins."""
    for sample in samples:
        rows = features.read(sample)
        tokens, wanted = rows["token"].tolist(), rows["ids"][:, 0].tolist()
        for place in range(sample.first, len(rows)):
            yield tokens[: place + 1], wanted[place], place == sample.first
