"""The checks. Each writes its models to an empty folder, and returns what it has found."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from localspec.config import LoadConfig
from localspec.drafters.request import DraftRequest
from localspec.engine.costs.cost_model import CostModel
from localspec.engine.decoder import prefill_all
from localspec.engine.events import Finished, Step
from localspec.engine.loop import Engine
from localspec.engine.request import Request
from localspec.engine.spec_decode.drafter import NeuralDrafter
from localspec.engine.spec_decode.policy import DraftPolicy, FixedPolicy
from localspec.engine.spec_decode.reproducible import CostTable, ReproduciblePolicy
from localspec.llm.pair import Pair
from localspec.models import generated
from localspec.models.generated.model import Generated
from localspec.models.generated.targets import wide_shape, write_large_target
from localspec.models.gguf.shape import Cache, Experts
from localspec.plan.hardware.detect import detect, detect_afresh
from localspec.plan.load_plan import LoadPlan
from localspec.plan.prepare import footprint_of, prepare
from localspec.reporting import Reporter, format_memory
from localspec.runtime.library.quantize import quantize
from localspec.selftest.memory import predicted_and_allocated
from localspec.selftest.steering import SAMPLING, Steered, first_departure, text_of

MARGIN = 0.15  # in logits that spread by about 3. A GPU may compute in half precision.
QUANTIZED_MARGIN = 0.6  # The CPU rounds a product's inputs to 8 bits, and a GPU need not.
_LEAST_REUSE = 0.9
_DRAFT_LENGTH = 3
_ROWS = (2, 4, 8, 16)


class CheckError(Exception):
    """A check has found a fault."""


class _Refusals(Reporter):
    """A load would go on without a drafter that fails."""

    def notice(self, message: str, *, command: str | None = None) -> None:
        _expect(not message.startswith("Going on without"), message)


def drafts_keep_the_reply(
    folder: Path, architecture: str, drafter: str | Callable[[], Generated]
) -> str:
    """A `drafter` is "mtp", "model" for the target itself, or makes a head."""
    target = generated.target(architecture, mtp_layers=int(drafter == "mtp"))
    path = target.write(folder / "target.gguf")
    draft = drafter().write(folder / "head.gguf") if callable(drafter) else drafter
    with _load(path, path if draft == "model" else draft, length=_DRAFT_LENGTH) as pair:
        steered = Steered(pair.neural_drafters[0])
        policy = FixedPolicy(_DRAFT_LENGTH, None, [cast(NeuralDrafter, steered)])
        prompt, turns, accepted = text_of(64), [], set[int]()
        for _ in range(2):
            steered.truth = [*prompt, *_reply(pair, FixedPolicy(), prompt, 24)[1].tokens]
            steps, finished = _reply(pair, policy, prompt, 24)
            accepted |= {len(step.accepted) for step in steps if step.drafted}
            turns.append((prompt, finished.tokens))
            prompt = [*prompt[:-4], *finished.tokens[:9], *text_of(12, seed=1)]
        _expect(accepted == {*range(_DRAFT_LENGTH + 1)}, "some depth of rollback never came up")
        return _compared_with_plain(pair, turns)


def lookup_keeps_the_reply(folder: Path) -> str:
    path = generated.target("llama", context=0.1).write(folder / "target.gguf")
    with _load(path, "lookup", length=_DRAFT_LENGTH) as pair:
        prompt = text_of(20)
        prompt += [*_reply(pair, FixedPolicy(), prompt, 30)[1].tokens, *prompt]
        _, finished = _reply(pair, pair.engine.policy, prompt, 40)
        _expect(finished.statistics.accepted > 0, "none of its tokens was accepted")
        return _compared_with_plain(pair, [(prompt, finished.tokens)])


def branches_hold_the_graph(folder: Path) -> str:
    """The policy is given a fast GPU's costs, and a draft model that is often torn."""
    target = generated.target("llama")
    noise = np.random.default_rng(0).normal(0, 0.1, target.weights["output"].shape)
    draft = target.changed(weights={"output": target.weights["output"] + noise.astype("f4")})
    paths = target.write(folder / "target.gguf"), draft.write(folder / "draft.gguf")
    seconds = {rows: 1 + 0.05 * rows for rows in (1, 2, 3, 4, 6, 8, 12, 16)}
    costs = CostModel.measured(seconds, reshape=(0.3,))
    table = CostTable(costs.to_json(), [CostModel.measured({1: 0.1, 128: 0.5}).to_json()])
    with _load(*paths, length=_DRAFT_LENGTH) as pair:
        policy = ReproduciblePolicy(None, None, pair.neural_drafters, None, table)
        prompt = text_of(20)
        before = pair.context.graphs_reused
        (_, *steps), finished = _reply(pair, policy, prompt, 400)
        share = (pair.context.graphs_reused - before) / len(steps)
        _expect(len({len(step.branches) for step in steps}) > 2, "the branches hardly varied")
        _expect(share > _LEAST_REUSE, f"only {share:.0%} of the steps reused their graph")
        same = _compared_with_plain(pair, [(prompt, finished.tokens[:80])])
    return f"{share:.0%} of {len(steps)} steps reused their graph. {same}"


def write_experts(folder: Path) -> Path:
    shape = wide_shape(4, Cache(4, 1, 64), experts=Experts(4, 4, 256))
    source = generated.target("qwen3moe", shape=shape).write(folder / "source.gguf")
    quantize(source, folder / "experts.gguf", "Q4_K_M", lambda done: None)
    return folder / "experts.gguf"


def placements_agree(folder: Path, placements: Sequence[dict[str, Any]]) -> str:
    """The prompt is long enough to send the CPU's weights to the GPU."""

    def logits(**flags: Any) -> Any:
        with _load(path, "none", **flags) as pair:
            prefill_all(pair.slots[0], text_of(64))
            return pair.slots[0].decode(text_of(4, seed=1), 4).copy()

    path = write_experts(folder)
    expected = logits(gpu_layers=0)
    errors = [float(np.abs(logits(**flags) - expected).max()) for flags in placements]
    for flags, error in zip(placements, errors, strict=True):
        _expect(error < QUANTIZED_MARGIN, f"with {flags or 'no flags'}, logits are {error:.2f} off")
    return f"Logits are within {max(errors):.2f} of the CPU's."


def memory_is_as_predicted(folder: Path) -> str:
    plan = _plan(write_large_target(folder / "large.gguf"), "none", ctx=4096)
    predicted, allocated = predicted_and_allocated(plan)
    found = f"{sum(predicted):.0f} MiB predicted, and {sum(allocated.values()):.0f} MiB allocated"
    _expect(sum(predicted) >= 0.99 * sum(allocated.values()) > 0, found)
    if not plan.machine.gpus or plan.machine.unified:
        return f"{found}."
    with Pair(plan, Reporter()):  # Other programs move this too, so it is only reported.
        taken = format_memory(plan.machine.budget - detect_afresh().budget)
    allowed = format_memory(footprint_of(plan).total)
    return f"{found}. With the driver's share, {allowed} were planned and {taken} taken."


def measure_step_costs(folder: Path) -> str:
    with _load(write_large_target(folder / "large.gguf"), "lookup") as pair:
        costs = pair.engine.policy.costs
    assert costs is not None
    table = costs.table(0)
    ratios = [f"{rows} rows {table[rows] / table[1]:.2f}×" for rows in _ROWS if rows in table]
    change = f"{1000 * costs.reshape_seconds:.2f} ms" if costs.reshape else "too little to measure"
    return (
        f"A step of a 0.3B model takes {1000 * table[1]:.2f} ms; {', '.join(ratios)}. "
        f"A change of shape adds {change}."
    )


def _drafts(architecture: str, drafter: Any) -> Callable[[Path], str]:
    return partial(drafts_keep_the_reply, architecture=architecture, drafter=drafter)


CHECKS: dict[str, Callable[[Path], str]] = {
    "Lookup": lookup_keeps_the_reply,
    "Draft model": _drafts("llama", "model"),
    "Branches": branches_hold_the_graph,
    "Rollback in a window": _drafts("gemma4", "model"),
    "Rollback by snapshots": _drafts("qwen35", "model"),
    "Rollback by checkpoints": _drafts("qwen3next", "model"),
    "MTP": _drafts("qwen35", "mtp"),
    "Gemma's assistant": _drafts("gemma4", generated.assistant),
    "EAGLE-3": _drafts("llama", generated.eagle),
    "DFlash": _drafts("llama", generated.dflash),
    "DFlash2": _drafts("llama", partial(generated.dflash, 2)),
    "DSpark": _drafts("llama", partial(generated.dflash, "dspark")),
    "Memory": memory_is_as_predicted,
    "Step costs": measure_step_costs,
}
_PLACEMENTS: list[dict[str, Any]] = [{}, {"kv_type": "q8_0"}, {"gpu_layers": 3}, {"cpu_experts": 3}]
GPU_CHECKS = {"Offloading": partial(placements_agree, placements=_PLACEMENTS)}


def checks_here() -> dict[str, Callable[[Path], str]]:
    return {**GPU_CHECKS, **CHECKS} if detect().gpus else CHECKS


def _plan(path: Path, draft: str | Path, length: int | None = None, **flags: Any) -> LoadPlan:
    request = DraftRequest.parse([str(draft)], length)
    return prepare(str(path), request, LoadConfig().with_flags(**{"ctx": 512} | flags), _Refusals())


def _load(path: Path, draft: str | Path, length: int | None = None, **flags: Any) -> Pair:
    return Pair(_plan(path, draft, length, **flags), _Refusals())


def _reply(
    pair: Pair, policy: DraftPolicy, prompt: Sequence[int], tokens: int
) -> tuple[list[Step], Finished]:
    engine = Engine(pair.slots[0], pair.vocabulary, policy)
    *events, finished = engine.generate(prompt, Request(sampling=SAMPLING, max_tokens=tokens))
    assert isinstance(finished, Finished)
    return [event for event in events if isinstance(event, Step)], finished


def _compared_with_plain(pair: Pair, turns: Sequence[tuple[Sequence[int], Sequence[int]]]) -> str:
    margin = 0.0 if pair.context.model.is_invariant else MARGIN
    for prompt, reply in turns:
        place = first_departure(pair.slots[0], prompt, reply, margin)
        _expect(place is None, f"token {place} of a reply is not plain decoding's")
    return f"The reply is plain decoding's{', but for near-ties' if margin else ''}."


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)
