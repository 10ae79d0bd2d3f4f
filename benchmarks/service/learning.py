"""`serve --learn` against a server without it, after both have had one user's traffic.

    python -m benchmarks.python_prompts train.jsonl test.jsonl
    python -m benchmarks.service.learning MODEL train.jsonl test.jsonl --minutes 60 --kills 3

The learning server gets the traffic first, with pauses. The other then gets the same requests
without any, and the two race on unseen prompts, in slices as racing/race.py describes. With the
same --home, a later run goes on with new prompts. --minutes 0 only races.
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
from localspec.store.learned import kept_for_each_model
from localspec.train.data.features import stored_samples
from localspec.train.optim.journal import place_in
from testkit.prompt_files import read_cases

CONTEXT, TUNING_PROMPTS = 2048, 3
BURST = 3  # A user sends up to so many requests with no pause between them.


def ask(server, prompt, options):
    """Return the reply, and the seconds that the request spent before it got a slot."""
    body = vars(options.sampling) | {"prompt": prompt, "max_tokens": options.max_tokens}
    started = time.perf_counter()
    reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
    working = (reply["timings"]["prompt_ms"] + reply["timings"]["predicted_ms"]) / 1000
    return reply["choices"][0]["text"], time.perf_counter() - started - working


def stored():
    """Return the replies that are kept, those with features, and the latest lesson and step."""
    for kept in kept_for_each_model():
        kept.load()
        for course in kept.folder.glob("*/index"):
            journal = place_in(course.with_name("journal.npy"))
            return len(kept.replies), len(stored_samples(course.parent)), *journal
        return len(kept.replies), 0, 0, 0
    return 0, 0, 0, 0


def kill(server):
    before, children = stored(), psutil.Process(server.pid).children(recursive=True)
    server.__exit__()
    time.sleep(1)
    orphans = [it for it in children if it.is_running() and it.status() != psutil.STATUS_ZOMBIE]
    after = stored()
    print(f"Killed with (replies, features, lesson, step) = {before}, which left {after}.")
    assert not orphans, orphans
    assert after[0] == before[0] and after[2:] >= before[2:]


def live_through(open_server, prompts, options):
    """Send prompts until the time is over. Return the server, and each reply with its wait."""
    server, answers, chance = open_server(), [], random.Random(len(prompts))
    started, lives = time.monotonic(), options.kills + 1
    for life in range(1, lives + 1):
        end = started + 60 * options.minutes * life / lives
        with server.running():
            while time.monotonic() < end and len(answers) < len(prompts):
                for prompt in prompts[len(answers) :][: chance.randint(1, BURST)]:
                    answers.append(ask(server, prompt, options))
                pause = chance.expovariate(1 / options.pause)
                time.sleep(max(0, min(pause, end - time.monotonic())))
            if life < lives:
                kill(server)
        server = open_server() if life < lives else server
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

    def open_server(*, learn=True):
        flags = {"ctx": CONTEXT, "threads": threads, "learn": learn}
        return stack.enter_context(Ours(options.model, *options.draft, **flags))

    learning, answers = live_through(open_server, traffic[sent:], options)
    sent, prompts = sent + len(answers), unseen[raced : raced + options.races]
    record.write_text(json.dumps([sent, raced + len(prompts)]))  # The races are kept too.
    describe_waits("With --learn", answers)
    for kept in kept_for_each_model():
        print(kept.latest_course.progress())

    lanes, same = {"serve --learn": learning}, []
    if not options.only_peer:
        plain = lanes["serve"] = open_server(learn=False)
        with plain.running():
            theirs = [ask(plain, prompt, options) for prompt in traffic[:sent]]
        describe_waits("Without", theirs)
        same += [a[0] == b[0] for a, b in zip(answers, theirs[sent - len(answers) :], strict=True)]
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
    print(f"{sum(same)} of {len(same)} replies are the same with and without --learn.")
    assert all(same)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("traffic", type=Path, help="the user's prompts")
    parser.add_argument("unseen", type=Path, help="others of their kind, for the race")
    parser.add_argument("--minutes", type=float, default=60, help="of traffic")
    parser.add_argument(
        "--pause", type=float, default=25, help="seconds between bursts, on average"
    )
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
    options.sampling = replace(GREEDY, temperature=options.temperature)
    with ExitStack() as stack:
        options.home = options.home or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options.home.mkdir(parents=True, exist_ok=True)
        os.environ["LOCALSPEC_HOME"] = str(options.home)
        run(options, stack)


if __name__ == "__main__":
    main()
