"""`localspec serve` over HTTP: one client against `chat`, or throughput against other servers.

    python serving.py MODEL chat
    python serving.py MODEL throughput --clients 1 2 4 8

All lanes run side by side in slices, as race.py describes.
"""

import argparse
import json
import multiprocessing
import secrets
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from statistics import geometric_mean

import httpx2
from common import GREEDY, PROMPTS, REPLY_TOKENS, encode, open_pair, server_flags
from llama_server import Server
from race import SLICE_SECONDS, Lane, Localspec, race
from tune_server import ngram

from localspec.server.listener import Listener
from localspec.server.loading import ModelSettings
from localspec.server.service import Service
from localspec.ui.live.server_view import ServerView
from localspec.ui.terminal.reporter import TerminalReporter
from testkit.plans import parse_flags

CONTEXT = 1024  # of each slot, where several servers are open at once
CHARACTERS_A_TOKEN = 4  # Only the order of the slices depends on it.


def serve(model, flags, parent):
    """Its policy would take SIGSTOP for a slow step, so it stops itself between two steps."""
    reporter, listener, deadline = TerminalReporter(), Listener("127.0.0.1", 0), 0.0

    def between_steps():
        nonlocal deadline
        if time.monotonic() >= deadline or parent.poll():
            parent.send(listener.url)
            while not parent.recv():  # False asks to end a slice early, and may come too late.
                pass
            deadline = time.monotonic() + SLICE_SECONDS
        return False

    settings = ModelSettings(drafts=flags[0], config=flags[1], recalibrate=True)
    with (
        ServerView(meter=False) as view,
        Service().open(model, settings, listener, reporter, view) as pool,
    ):
        pool.work(between_steps)


class Clients(Lane):
    """Each sends its next request as soon as it has a reply. A subclass has `http`."""

    clients, remembers = 1, False

    def begin(self, prompts, sampling, max_tokens):
        prompts = prompts if isinstance(prompts[0], list) else [prompts]
        body = vars(sampling) | {"max_tokens": max_tokens, "stream": True}
        body["cache_prompt"] = self.remembers
        self._characters = 0
        self._pool = ThreadPoolExecutor(self.clients)
        self._replies = [self._pool.submit(self._read, body | {"prompt": p}) for p in prompts]

    def is_done_within(self, seconds):
        if wait(self._replies, seconds).not_done:
            return False
        self.result = self.result._replace(tokens=sum(each.result() for each in self._replies))
        self._pool.shutdown()
        return True

    def _read(self, body):
        body = body if self.remembers else body | {"cache_salt": secrets.token_hex()}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    (choice,) = chunk["choices"]
                    self._characters += len(choice["text"])
                    if choice["text"] or choice["finish_reason"]:  # A keep-alive has neither.
                        self.reached(1 + self._characters / CHARACTERS_A_TOKEN)
        return chunk["timings"]["predicted_n"] + self.end_tokens(chunk)

    def end_tokens(self, chunk):
        return 0


class Ours(Clients):
    def __init__(self, model, flags):
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self._child, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(model, flags, theirs), daemon=True)
        self._process.start()
        theirs.close()  # so that a child that fails ends the wait
        self.http = httpx2.Client(base_url=self._child.recv(), timeout=None, trust_env=False)

    def work(self):
        self._child.send(True)
        if is_done := self.is_done_within(SLICE_SECONDS):
            self._child.send(False)
        self._child.recv()
        return not is_done

    def close(self):
        self._process.kill()

    def end_tokens(self, chunk):
        """Unlike llama-server, localspec does not count it."""
        return chunk["choices"][0]["finish_reason"] == "stop"


class Theirs(Clients, Server):
    def work(self):
        with self.running():
            return not self.is_done_within(SLICE_SECONDS)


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
