"""`serve --learn` against a server without it, after both have had one user's traffic.

    python -m benchmarks.python_prompts train.jsonl test.jsonl
    python -m benchmarks.service.learning MODEL train.jsonl test.jsonl --minutes 60 --kills 3

The learning server gets the traffic first, with pauses, and trains no further after that. The other
then gets the same requests without any pause, and the two race on unseen prompts, in slices as
racing/race.py describes. With the same --home, a later run goes on with new prompts, and
--minutes 0 only races. Each model needs a home of its own.
"""

import argparse
import json
import os
import random
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from benchmarks.racing.comparison import race_cases
from benchmarks.racing.http_lanes import Ours
from benchmarks.racing.tuning import Peer
from benchmarks.support.loading import open_llm
from benchmarks.support.workloads import GREEDY, Case, question
from localspec.store.home import home
from localspec.store.learned import head_folders, learned_folder
from localspec.train.data.features import stored_samples
from localspec.train.optim.journal import place_in
from testkit.prompt_files import read_cases

CONTEXT, TUNING_PROMPTS = 2048, 3
BURST = 3  # A user sends up to so many requests with no pause between them.
LOOK_SECONDS = 0.2


class Watcher:
    """It follows the disk. A step that the journal goes back on was lost."""

    def __init__(self):
        self.started, self.rounds = time.monotonic(), None
        self.place, self.lost_steps = (0, 0), 0

    def look(self):
        for folder in head_folders()[-1:]:
            (number, step), (before, taken) = place_in(folder.journal), self.place
            if (number, step) < self.place:
                self.lost_steps += taken - (step if number == before else 0)
            self.place, progress = (number, step), folder.progress()
            if progress.rounds and progress.rounds != self.rounds:
                self.rounds, gain = progress.rounds, progress.latest.gain
                tokens = sum(sample.scored for sample in stored_samples(folder.path))
                print(
                    f"{(time.monotonic() - self.started) / 60:.1f} min: round {self.rounds} had "
                    f"{tokens:,} tokens, and {progress.acceptance:.0%} are accepted.",
                    f"The gain is put at {gain:.2f}×." if gain else "No head has won.",
                    flush=True,
                )

    def sleep_until(self, end):
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, LOOK_SECONDS))
            self.look()


def ask(server, prompt, options):
    """Return the reply, and the seconds that the request spent before it got a slot."""
    body = vars(options.sampling) | {"prompt": prompt, "max_tokens": options.max_tokens}
    started = time.perf_counter()
    reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
    working = (reply["timings"]["prompt_ms"] + reply["timings"]["predicted_ms"]) / 1000
    return reply["choices"][0]["text"], time.perf_counter() - started - working


def count_kept():
    return len(list(learned_folder().glob("*/replies/*.json")))


def kill(server):
    children = psutil.Process(server.pid).children(recursive=True)
    server.__exit__()
    _, left = psutil.wait_procs(children, timeout=5)
    orphans = [it for it in left if it.status() != psutil.STATUS_ZOMBIE]
    assert not orphans, orphans


def live_through(open_server, prompts, options):
    """Send prompts until the time is over. Return the server, and each reply with its wait."""
    server, answers, chance = open_server(), [], random.Random(len(prompts))
    watcher, lives, kept = Watcher(), options.kills + 1, count_kept()
    for life in range(1, lives + 1):
        end = watcher.started + 60 * options.minutes * life / lives
        with server.running():
            while time.monotonic() < end:
                for prompt in prompts[len(answers) :][: chance.randint(1, BURST)]:
                    answers.append(ask(server, prompt, options))
                pause = chance.expovariate(1 / options.pause)
                watcher.sleep_until(min(time.monotonic() + pause, end))
            watcher.look()
            if life < lives:
                kill(server)
        server = open_server() if life < lives else server
    if options.kills:
        lost = sum(bool(text) for text, _ in answers) - (count_kept() - kept)
        print(
            f"{options.kills} kills left no process behind, and lost {max(0, lost)} of "
            f"{len(answers)} replies and {watcher.lost_steps} finished steps of training."
        )
    return server, answers


def describe_waits(name, answers):
    if waits := [wait for _, wait in answers]:
        longest, usual = max(waits), median(waits)
        print(f"{name}: {len(waits)} requests waited up to {longest:.2f} s, usually {usual:.2f} s.")


def run(options, stack):
    with open_llm(options.model, "none") as llm:
        path, threads = llm.pair.target.shards[0], options.threads or llm.pair.plan.machine.threads
        traffic, unseen = (
            [question(llm, case.turns[0]) for case in read_cases(file)]
            for file in (options.traffic, options.unseen)
        )
    record = options.home / "benchmark.json"
    sent, raced = json.loads(record.read_text()) if record.exists() else (0, 0)
    if not (prompts := unseen[raced : raced + options.races]):
        raise SystemExit(f"Earlier runs in this home have used all of {options.unseen}.")

    def open_server(*, learn=True):
        flags = {"ctx": CONTEXT, "threads": threads, "learn": learn}
        return stack.enter_context(Ours(options.model, *options.draft, **flags))

    learning, answers = live_through(open_server, traffic[sent:], options)
    sent += len(answers)
    record.write_text(json.dumps([sent, raced + len(prompts)]))  # The races are kept too.
    describe_waits("With --learn", answers)

    lanes, same = {"serve --learn": learning}, []
    if not options.only_peer:
        plain = lanes["serve"] = open_server(learn=False)
        with plain.running():
            theirs = [ask(plain, prompt, options) for prompt in unseen[:raced] + traffic[:sent]]
        describe_waits("Without", theirs)
        latest = theirs[len(theirs) - len(answers) :]
        same += [ours[0] == other[0] for ours, other in zip(answers, latest, strict=True)]
    if options.peer:
        peer = Peer(options.peer, path, threads, options.home / "peer.json")
        tuning = traffic[:TUNING_PROMPTS]
        setting = peer.best(options.traffic.name, tuning, options.sampling, options.peer_draft)
        print(f"{peer.dialect.name} runs with {setting}.")
        lanes[peer.dialect.name] = stack.enter_context(peer.open(setting))

    def compare():
        same.extend([learning.text == plain.text] if "serve" in lanes else [])

    cases = [Case("unseen", prompt, options.max_tokens) for prompt in prompts]
    race_cases(lanes, cases, options.sampling, remembers=True, check=compare)
    if same:
        print(f"{sum(same)} of {len(same)} replies are the same with and without --learn.")
    assert all(same)


def move_home(folder):
    """The new home has the models of the old one."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("models", "library"):
        if (home() / name).exists() and not (folder / name).exists():
            (folder / name).symlink_to(home() / name)
    os.environ["LOCALSPEC_HOME"] = str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("traffic", type=Path, help="the user's prompts")
    parser.add_argument("unseen", type=Path, help="others of their kind, for the race")
    parser.add_argument("--minutes", type=float, default=60, help="of traffic")
    parser.add_argument("--pause", type=float, default=25, help="mean seconds between bursts")
    parser.add_argument("--kills", type=int, default=0, help="of the learning server, on the way")
    parser.add_argument("--races", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--draft", action="append", default=[], help="as for both servers")
    parser.add_argument("--home", type=Path, help="keep what is learned in this home folder")
    parser.add_argument("--peer", type=Path, help="race this llama-server too, at its best")
    parser.add_argument("--peer-draft", help="a draft model that the peer may use")
    parser.add_argument("--only-peer", action="store_true", help="skip the server without --learn")
    options = parser.parse_args()
    if options.only_peer and not options.peer:
        parser.error("--only-peer needs --peer.")
    options.sampling = replace(GREEDY, temperature=options.temperature)
    with ExitStack() as stack:
        options.home = options.home or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        move_home(options.home)
        run(options, stack)


if __name__ == "__main__":
    main()
