"""One `localspec train`, from its flags to a registered head."""

from datetime import date

from msgspec.structs import replace

from localspec.errors import LocalspecError, writing_under
from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.models.gguf.digest import digest_of
from localspec.models.gguf.local import open_model
from localspec.models.library.own_heads import TrainedHead, register
from localspec.reporting import Reporter, counted, format_size
from localspec.train.config import TimeBudget, TrainConfig
from localspec.train.data.corpus import read_corpus
from localspec.train.data.features import Features
from localspec.train.data.split import Data
from localspec.train.plan import (
    TrainPlan,
    check_destination,
    features_budget,
    plan_training,
    require_torch,
)
from localspec.train.result import TrainResult
from localspec.train.resume import TrainingRun, file_names, find_run
from localspec.train.stages.agenda import make_agenda
from localspec.train.stages.evaluate import evaluate_head
from localspec.train.stages.generate import generate_features


def run_training(model: str, config: TrainConfig, reporter: Reporter) -> TrainResult:
    """Ctrl-C ends the run early, and is raised again only if there is no head yet."""
    time_budget = TimeBudget(config.minutes)
    require_torch()
    check_destination(config.out)
    corpus = read_corpus(config.data, config.system, reporter)
    reporter.notice("\n".join(corpus.inventory.lines()))
    corpus.check_size()
    plan = plan_training(model, config, corpus.sources, time_budget, reporter)
    run = find_run(plan, corpus, reporter)
    with run.workspace.locked() as workspace:
        is_own = workspace.checkpoint.exists() or run.record.replaces
        if config.out.exists() and config.out.stat().st_size and not is_own:
            reporter.confirm(f"replace the head {config.out}")
        resumes = f"The same command resumes from {workspace.features}"
        resumes += ", without --restart." if config.restart else "."
        try:
            with writing_under("LOCALSPEC_HOME"):
                features = _features(plan, run, time_budget, reporter)
            from localspec.train.stages.optimize import train_head  # It imports PyTorch.

            with plan.device.in_use():
                result = train_head(plan, features, workspace, time_budget, reporter)
        except KeyboardInterrupt:
            reporter.notice(resumes)
            raise
        result.prompts = len(run.data.training)
        _evaluate_and_register(plan, run.data, result, time_budget, reporter)
        result.kept = config.keep or result.interrupted
        if result.interrupted:
            reporter.notice(resumes)
        elif config.keep:
            reporter.notice(f"Keeping {format_size(workspace.size)} in {workspace.features}.")
        else:
            workspace.remove()
    result.seconds = time_budget.spent
    return result


def _features(
    plan: TrainPlan, run: TrainingRun, time_budget: TimeBudget, reporter: Reporter
) -> Features:
    workspace, record = run.workspace, run.record
    budget = features_budget(plan, workspace)
    for line in run.lines():
        reporter.notice(line)
    if workspace.checkpoint.exists() and _restarts(plan.config, run, reporter):
        workspace.forget_head()
        record = replace(record, replaces=True)
    if not workspace.checkpoint.exists():
        record = replace(record, learned=set())
    workspace.note_run(record)

    agenda = make_agenda(run, plan, budget, time_budget)
    if dropped := len(run.kept) - len(agenda.samples):
        replies = counted(dropped, "older reply", "older replies")
        reporter.notice(
            f"To stay within {format_size(budget)}, the new prompts displace {replies}."
        )
    features = Features(workspace.features, EAGLE_TAPS * plan.target.shape.width)
    features.keep_only(agenda.samples, reporter)
    generate_features(plan, agenda, features, time_budget, reporter)
    learned = record.learned | features.learned_sources
    workspace.note_run(replace(record, unanswered=set(), learned=learned))
    return features


def _restarts(config: TrainConfig, run: TrainingRun, reporter: Reporter) -> bool:
    """A head can repeat its data, so one that has learned what was taken out must not go on."""
    if deleted := run.deleted:
        reporter.notice(
            f"The checkpoint has learned text that was taken out ({file_names(deleted)}), so the "
            "head starts again from the other replies."
        )
    elif not config.restart and (run.record.learned - run.record.sources):
        reporter.notice("The checkpoint goes on, and has seen the old text. --restart forgets it.")
    return config.restart or bool(deleted)


def _evaluate_and_register(
    plan: TrainPlan, data: Data, result: TrainResult, time_budget: TimeBudget, reporter: Reporter
) -> None:
    target, head = plan.target, open_model(plan.config.out, as_draft=True)
    known = result.head, head.header.fingerprint, target.reference, target.header.fingerprint
    own, targets = digest_of(head, reporter), digest_of(target, reporter)
    today = date.today().isoformat()
    register(record := TrainedHead(*known, date=today, digest=own, target_digest=targets))
    if result.interrupted:
        return
    cases = [source.case for source in data.held_out]
    try:
        result.evaluation = evaluate_head(plan, cases, time_budget.for_evaluation(), reporter)
    except KeyboardInterrupt:
        result.interrupted = True
    except LocalspecError as error:  # The head is made, and may well fit with other flags.
        reporter.notice(f"The head could not be measured. {error}")
    if found := result.evaluation:
        figures = {"speedup": found.gain.value, "outcome": found.outcome}
        register(replace(record, leads=found.leads, trails=found.trails, **figures))
