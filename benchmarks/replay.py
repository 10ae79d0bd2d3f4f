"""A simulation: recorded replies go through the real loop and policy, on published GPU curves.

A batch whose shape differs from the one before it takes longer, since its graph is built again.

    python -m benchmarks.replay --traces FILE --spec-bench question.jsonl
"""

import argparse
import pickle
from pathlib import Path
from statistics import geometric_mean

import msgspec
import numpy as np

from benchmarks.support.loading import open_llm
from benchmarks.support.traces import BlockHead, Clock, Recording, record
from benchmarks.support.workloads import DATA, GREEDY, REPLY_TOKENS, eight_prompts, spec_bench
from localspec.drafters.kinds.lookup import LookupDrafter
from localspec.drafters.kinds.model import ModelDrafter
from localspec.engine.costs.cost_model import CostModel
from localspec.engine.costs.profiling import DRAFTER_SIZES, TARGET_SIZES
from localspec.engine.events import Step
from localspec.engine.loop import Engine
from localspec.engine.request import Request
from localspec.engine.spec_decode.adaptive import AdaptivePolicy
from localspec.engine.spec_decode.drafter_state import DrafterStats
from localspec.engine.spec_decode.policy import FixedPolicy
from localspec.plan.speed.published import Curve, published
from localspec.runtime.layout import MAX_BRANCHES

FIXED_LENGTHS = (1, 2, 3, 4, 5, 7, 15)
UNBRANCHED = ("gemma3", "gpt-oss", "nemotron")  # These have a window or recurrent state.


def gpu_curves(named):
    others = msgspec.toml.decode((DATA / "curves.toml").read_bytes())["curves"]
    curves = [*published().curves, *msgspec.convert(others, list[Curve])]
    return [curve for curve in curves if "cpu" not in curve.family and named in curve.model]


def cost_table(curve, sizes, scale=1.0):
    """In plain steps of the target. Sizes beyond the published ones are left out."""
    sizes = [rows for rows in sizes if rows <= curve.rows[-1]]
    return {rows: scale * float(np.interp(rows, curve.rows, curve.costs)) for rows in sizes}


def speedups(traces, curve, draft_cost, reshape, kind, length=None, *, lookup=True, tree=True):
    """Return the rate of each reply. The policy starts knowing the costs and nothing else."""
    clock, size = Clock(), max(trace.vocabulary_size for trace in traces)
    tables = cost_table(curve, TARGET_SIZES), cost_table(curve, DRAFTER_SIZES, draft_cost)
    target = Recording(tables[0], clock, size, reshape, is_draft=False)
    draft = Recording(tables[1], clock, size, reshape * draft_cost, is_draft=True)
    target.max_branches = MAX_BRANCHES if tree and not curve.model.startswith(UNBRANCHED) else 0
    costs = [CostModel.measured(table) for table in tables]
    costs[0].reshape, costs[1].reshape = (reshape,), (reshape * draft_cost,)
    models = [kind("model", draft, costs[1], clock=clock)]
    copier, records = LookupDrafter() if lookup else None, {"model": DrafterStats()}
    if length is None:
        records["lookup"] = DrafterStats()
        policy = AdaptivePolicy(costs[0], copier, models, records)
    else:
        policy = FixedPolicy(length, copier, models)
    engine, rates = Engine(target, target, policy, clock), []
    for trace in traces:
        target.trace = draft.trace = trace
        request = Request(sampling=GREEDY, max_tokens=len(trace.reply))
        events, before = engine.generate(trace.prompt, request), draft.seconds
        next(event for event in events if isinstance(event, Step))
        began = clock.now - (draft.seconds - before)  # The draft's prefill counts, early or late.
        *_, finished = events
        assert list(finished.tokens) == trace.reply
        # A plain step takes one second, and the first of them has a new shape.
        rates.append((len(trace.reply) - 1 + reshape) / (clock.now - began))
    return rates


def load_traces(arguments):
    if not arguments.traces.exists():
        with open_llm(arguments.model, "none") as llm:
            cases = eight_prompts(llm) + spec_bench(llm, arguments.spec_bench, 1)
            prompts = [case.prompt for case in cases]
            traces = list(record(llm.pair, arguments.draft, prompts, arguments.max_tokens))
        arguments.traces.write_bytes(pickle.dumps(traces))
    return pickle.loads(arguments.traces.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--traces", type=Path, required=True, help="recorded if it is missing")
    parser.add_argument("--model", default="smollm2-1.7b:Q4_0")
    parser.add_argument("--draft", default="smollm2-135m:Q4_0")
    parser.add_argument("--spec-bench", type=Path, help="Spec-Bench's questions, as JSON Lines")
    parser.add_argument("--draft-cost", type=float, default=0.15, help="of a plain step")
    parser.add_argument("--reshape", type=float, default=0.62, help="in plain steps")
    parser.add_argument("--max-tokens", type=int, default=REPLY_TOKENS, help="of a recording")
    parser.add_argument("--curves", default="", help="only those whose names have this text")
    parser.add_argument("--block-head", action="store_true", help="in place of the draft model")
    arguments = parser.parse_args()
    kind = BlockHead if arguments.block_head else ModelDrafter
    traces, costs = load_traces(arguments), (arguments.draft_cost, arguments.reshape, kind)
    print("| Curve (simulated) | Policy | Worst reply | Best fixed length | Ratio | Over a chain |")
    for curve in gpu_curves(arguments.curves):
        ours = speedups(traces, curve, *costs)
        chain = geometric_mean(speedups(traces, curve, *costs, tree=False))
        fixed, length, lookup = max(
            (geometric_mean(speedups(traces, curve, *costs, length, lookup=lookup)), length, lookup)
            for length in FIXED_LENGTHS
            for lookup in (False, True)
            if length < curve.rows[-1]
        )
        mean, best = geometric_mean(ours), f"{length} with lookup" if lookup else length
        print(
            f"| {curve.model} | {mean:.2f}× | {min(ours):.2f}× | {fixed:.2f}× ({best}) "
            f"| {mean / fixed:.2f} | {mean / chain:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
