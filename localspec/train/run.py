"""One `localspec train`, from its flags to a registered head."""

import os

from msgspec.structs import replace

from localspec.errors import LocalspecError, writing_under
from localspec.models.convert.eagle_config import EAGLE_TAPS
from localspec.models.gguf.local import open_model
from localspec.models.library.own_heads import TrainedHead, register
from localspec.reporting import Reporter, format_size
from localspec.train.config import TimeBudget, TrainConfig
from localspec.train.data.features import Features
from localspec.train.data.split import Data, read_data
from localspec.train.plan import (
    TrainPlan,
    check_destination,
    features_budget,
    plan_training,
    require_torch,
)
from localspec.train.result import TrainResult
from localspec.train.stages.evaluate import evaluate_head
from localspec.train.stages.generate import generate_features
from localspec.train.workspace import Workspace


def run_training(model: str, config: TrainConfig, reporter: Reporter) -> TrainResult:
    """Ctrl-C ends it early, and is raised again only if there is no head yet."""
    time_budget = TimeBudget(config.minutes)
    require_torch()
    check_destination(config.out)
    data = read_data(config.data, config.system, reporter)
    plan = plan_training(model, config, data, time_budget, reporter)
    with _workspace(config, plan, data).locked() as workspace:
        if config.out.exists() and config.out.stat().st_size and not workspace.checkpoint.exists():
            reporter.confirm(f"replace the head {config.out}")
        resumes = f"The same command resumes from {workspace.features}."
        try:
            with writing_under("LOCALSPEC_HOME"):
                features = _features(config, plan, data, workspace, time_budget, reporter)
            from localspec.train.stages.optimize import train_head  # It imports PyTorch.

            with plan.device.in_use():
                result = train_head(config, plan, features, workspace, time_budget, reporter)
        except KeyboardInterrupt:
            reporter.notice(resumes)
            raise
        _evaluate_and_register(config, plan, data, result, time_budget, reporter)
        if result.interrupted:
            reporter.notice(resumes)
        elif config.keep:
            reporter.notice(f"Keeping {format_size(workspace.size)} in {workspace.features}.")
        else:
            workspace.remove()
    result.seconds = time_budget.spent
    return result


def _workspace(config: TrainConfig, plan: TrainPlan, data: Data) -> Workspace:
    prompting = config.template and config.template[0], config.reasoning, config.max_tokens
    start = plan.start.header.fingerprint if plan.start else (config.with_norms, config.width)
    return Workspace(
        (plan.target.header.fingerprint, plan.wiring.layers, data.digest, prompting),
        (start, os.path.realpath(config.out)),
    )


def _features(
    config: TrainConfig,
    plan: TrainPlan,
    data: Data,
    workspace: Workspace,
    time_budget: TimeBudget,
    reporter: Reporter,
) -> Features:
    if others := workspace.size_of_others:
        place = workspace.features.parent
        reporter.notice(
            f"Other runs have left {format_size(others)} in {place}. You may delete it."
        )
    features = Features(workspace.features, EAGLE_TAPS * plan.target.shape.width)
    sizes = plan.target.shape.vocabulary, features.row_type.itemsize
    budget = features_budget(config, workspace, plan.design, *sizes)
    reporter.notice(
        f"{len(data.training):,} prompts to learn from and {len(data.held_out)} held out. Their "
        f"features may take {format_size(budget)} on disk."
    )
    if features.samples:
        reporter.notice(f"Resuming, with {len(features.samples):,} replies already written.")
    time_budget.charge(features.seconds + workspace.trained_seconds)
    generate_features(config, plan, data, features, budget, time_budget, reporter)
    return features


def _evaluate_and_register(
    config: TrainConfig,
    plan: TrainPlan,
    data: Data,
    result: TrainResult,
    time_budget: TimeBudget,
    reporter: Reporter,
) -> None:
    target, head = plan.target, open_model(config.out, as_draft=True)
    record = TrainedHead(
        str(config.out), head.header.fingerprint, target.reference, target.header.fingerprint
    )
    register(record)
    if result.interrupted:
        return
    cases = [source.case for source in data.held_out]
    try:
        result.results = evaluate_head(config, plan, cases, time_budget.for_evaluation(), reporter)
    except KeyboardInterrupt:
        result.interrupted = True
    except LocalspecError as error:  # The head is made, and may well fit with other flags.
        reporter.notice(f"The head could not be measured. {error}")
    register(
        replace(record, leads=result.leads, trails=result.pays is not None and not result.leads)
    )
