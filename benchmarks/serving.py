"""`localspec serve` over HTTP: one client against `chat`, or throughput against other servers.

    python -m benchmarks.serving MODEL chat
    python -m benchmarks.serving MODEL throughput --clients 1 2 4 8

All lanes run side by side in slices, as racing/race.py describes.
"""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean

from benchmarks.racing.http_lanes import Ours, Theirs
from benchmarks.racing.llama_server import server_flags
from benchmarks.racing.race import Localspec, race
from benchmarks.racing.tuning import ngram
from benchmarks.support.loading import open_llm
from benchmarks.support.workloads import GREEDY, REPLY_TOKENS, eight_prompts

CONTEXT = 1024  # of each slot, where several servers are open at once


def against_chat(options):
    model = options.model
    with open_llm(model) as llm, Ours(model, parallel=1) as one, Ours(model, parallel=8) as eight:
        chat, cases = Localspec(llm.pair), eight_prompts(llm)
        servers = {"--parallel 1": one, "--parallel 8": eight}
        ratios = {name: [] for name in servers}
        for case in cases * options.rounds:
            llm.pair.slots[0].rewind(0)
            llm.pair.rewind_drafts(0)
            limits = dict.fromkeys((chat, one, eight), options.max_tokens)
            results = race(limits, case.prompt, GREEDY)
            for name, lane in servers.items():
                ratios[name].append(results[lane].rate / results[chat].rate)
    for name, each in ratios.items():
        by_round = [each[at : at + len(cases)] for at in range(0, len(each), len(cases))]
        parts = ", ".join(f"{geometric_mean(part):.3f}" for part in by_round)
        print(f"| serve {name} | {geometric_mean(each):.3f}× chat | by round: {parts} |")
        print("By prompt:", *(f"{ratio:.2f}" for ratio in each))


def throughput(options):
    with open_llm(options.model, "none") as llm:
        path, threads = llm.pair.target.shards[0], llm.pair.plan.machine.threads
        prompts = [case.prompt for case in eight_prompts(llm)]
    print("| Clients | localspec | --draft none | llama-server, drafting | llama-server | Ratio |")
    for clients in options.clients:
        slots = {"parallel": clients, "ctx-size": clients * CONTEXT}
        with ExitStack() as stack:
            lanes = [
                stack.enter_context(Ours(options.model, name, ctx=CONTEXT, parallel=clients))
                for name in ("auto", "none")
            ]
            for setting in (options.drafting, {}):
                server = Theirs(path, server_flags(setting | slots), threads, options.peer)
                lanes.append(stack.enter_context(server))
            for lane in lanes:
                lane.clients = clients
            requests = prompts * max(1, 2 * clients // len(prompts))
            results = race(dict.fromkeys(lanes, options.max_tokens), requests, GREEDY).values()
        rates = [result.tokens / result.seconds for result in results]
        cells = " | ".join(f"{rate:.1f}" for rate in rates)
        print(f"| {clients} | {cells} | {rates[0] / rates[1]:.3f}× |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("what", choices=["chat", "throughput"])
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--rounds", type=int, default=2, help="against chat")
    parser.add_argument(
        "--drafting", type=json.loads, default=ngram(6, 15), help="llama-server's flags, as JSON"
    )
    parser.add_argument("--max-tokens", type=int, default=REPLY_TOKENS)
    parser.add_argument("--peer", type=Path, help="llama-server's program; else it is built")
    options = parser.parse_args()
    if options.what == "chat":
        against_chat(options)
    else:
        throughput(options)


if __name__ == "__main__":
    main()
