"""`localspec serve` over HTTP: one client against `chat`, or throughput against other servers.

    python serving.py MODEL chat
    python serving.py MODEL throughput --clients 1 2 4 8

All lanes run side by side in slices, as race.py describes.
"""

import argparse
import json
from contextlib import ExitStack, closing
from statistics import geometric_mean

from common import GREEDY, PROMPTS, REPLY_TOKENS, encode, open_pair, server_flags
from http_lanes import Ours, Theirs
from race import Localspec, race
from tuning import ngram

from testkit.plans import parse_flags

CONTEXT = 1024  # of each slot, where several servers are open at once


def against_chat(model, rounds):
    with open_pair(model) as pair:
        chat = Localspec(pair)
        servers = {
            f"--parallel {slots}": Ours(model, parse_flags(parallel=slots)) for slots in (1, 8)
        }
        ratios = {name: [] for name in servers}
        for case in PROMPTS * rounds:
            pair.slots[0].rewind(0)
            pair.rewind_drafts(0)
            lanes = dict.fromkeys((chat, *servers.values()), REPLY_TOKENS)
            results = race(lanes, encode(pair, case), GREEDY)
            for name, lane in servers.items():
                ratios[name].append(results[lane].rate / results[chat].rate)
    for name, each in ratios.items():
        by_round = [each[at : at + len(PROMPTS)] for at in range(0, len(each), len(PROMPTS))]
        parts = ", ".join(f"{geometric_mean(part):.3f}" for part in by_round)
        print(f"| serve {name} | {geometric_mean(each):.3f}× chat | by round: {parts} |")
        print("By prompt:", *(f"{ratio:.2f}" for ratio in each))


def throughput(model, levels, drafting, max_tokens):
    with open_pair(model, "none") as pair:
        path, threads = pair.target.shards[0], pair.plan.machine.threads
        prompts = [encode(pair, case) for case in PROMPTS]
    print("| Clients | localspec | --draft none | llama-server, drafting | llama-server | Ratio |")
    for clients in levels:
        slots = {"parallel": clients, "ctx-size": clients * CONTEXT}
        with ExitStack() as stack:
            lanes = [
                stack.enter_context(
                    closing(Ours(model, parse_flags(name, ctx=CONTEXT, parallel=clients)))
                )
                for name in ("auto", "none")
            ]
            for setting in (drafting, {}):
                lanes.append(
                    stack.enter_context(Theirs(path, server_flags(setting | slots), threads))
                )
            for lane in lanes:
                lane.clients = clients
            requests = prompts * max(1, 2 * clients // len(prompts))
            results = race(dict.fromkeys(lanes, max_tokens), requests, GREEDY).values()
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
    parser.add_argument("--max-tokens", type=int, default=REPLY_TOKENS, help="for throughput")
    options = parser.parse_args()
    if options.what == "chat":
        against_chat(options.model, options.rounds)
    else:
        throughput(options.model, options.clients, options.drafting, options.max_tokens)


if __name__ == "__main__":
    main()
