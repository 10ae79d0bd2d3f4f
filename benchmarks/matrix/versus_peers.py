"""Whole requests over HTTP: `localspec serve` with no flags, against each peer's best setting."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks.racing import llama_server
from benchmarks.racing.comparison import PLAIN, race_cases
from benchmarks.racing.http_lanes import Ours
from benchmarks.racing.tuning import Peer
from benchmarks.support.loading import open_llm
from benchmarks.support.workloads import GREEDY, agent_traffic, deep, eight_prompts, spec_bench
from localspec.sampling import Sampling

TUNED = llama_server.FOLDER / "tuned.json"


def add_arguments(parser):
    add = parser.add_argument
    add("models", nargs="+")
    add("--peer", type=Path, action="append", help="a server's program")
    add("--tuned", type=Path, default=TUNED, help="keeps the peers' best settings")
    add("--peer-draft", default="smollm2-135m:Q4_0", help="tried if localspec has a draft model")
    add("--workload", nargs="+", choices=["chat", "deep", "agents"], default=["chat"])
    add("--temperature", nargs="+", type=float, default=[0.0, 0.8])
    add("--questions", type=Path, help="Spec-Bench's, as JSON Lines; else the eight prompts")
    add("--sample", type=int, default=2, help="questions of each subtask")
    add("--plain", action="store_true", help="race our own plain decoding too")


def compare(options):
    programs = options.peer or [llama_server.build()]
    for model in options.models:
        _compare_on(model, programs, options)


def _workload(llm, name, options):
    """Return its cases, and the prompts on which the peers are tuned for it."""
    if name == "agents":
        cases = agent_traffic(llm)
        return cases, [case.prompt for case in cases[::9]]
    eight = eight_prompts(llm)
    cases = deep(llm) if name == "deep" else spec_bench(llm, options.questions, options.sample)
    return cases or eight, [case.prompt for case in eight[::3]]


def _compare_on(model, programs, options):
    with open_llm(model) as llm:
        path, threads = llm.pair.target.shards[0], llm.pair.plan.machine.threads
        has_draft = any(not spec.is_foreign for spec in llm.pair.drafters.specs)
        workloads = {name: _workload(llm, name, options) for name in options.workload}
    draft = options.peer_draft if has_draft else None
    peers = [Peer(program, path, threads, options.tuned) for program in programs]
    for name, kv_type, temperature in product(workloads, options.kv_type, options.temperature):
        cases, tuning_prompts = workloads[name]
        sampling = replace(Sampling(seed=1), temperature=temperature)
        is_deep = name == "deep"  # At depth, every program decodes plainly.
        settings = [
            peer.best_runtime(tuning_prompts, GREEDY)
            if is_deep
            else peer.best(name, tuning_prompts, sampling, draft)
            for peer in peers
        ]
        print(f"\n{model}, {name}, {kv_type} cache, temperature {temperature}")
        with ExitStack() as stack:
            ours = Ours(model, "none" if is_deep else "auto", kv_type=kv_type)
            lanes = {"localspec": stack.enter_context(ours)}
            if options.plain and not is_deep:
                lanes[PLAIN] = stack.enter_context(Ours(model, "none", kv_type=kv_type))
            longest = max(len(case.prompt) + case.max_tokens for case in cases)
            sizes = {"ctx-size": longest + 256, "cache-type-k": kv_type, "cache-type-v": kv_type}
            for peer, setting in zip(peers, settings, strict=True):
                print(f"{peer.dialect.name}: {setting}")
                if kv_type != "f16":
                    setting = setting | {"flash-attn": "on"}
                lanes[peer.dialect.name] = stack.enter_context(peer.open(setting | sizes))
            race_cases(lanes, cases, sampling, remembers=name == "agents")
