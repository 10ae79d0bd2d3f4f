"""How long a user waits: for a long chat to go on, for a chat through a server, and for a refusal.

    python -m benchmarks.waits smollm2-1.7b --tokens 2000

The chat is reopened with its cache and without, in turn. Its file is in the page cache.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, PIPE, Popen

from localspec.models.resolve import obtain
from localspec.reporting import Reporter
from testkit.clients.commands import PROGRAM, run
from testkit.clients.serving import Server


def timed(action):
    started = time.perf_counter()
    return action(), time.perf_counter() - started


def reopening(model, tokens, rounds, home):
    text = " ".join(f"Boat {number} is moored." for number in range(tokens // 9))
    run("chat", model, "Sum this up.", "--max-tokens", 8, "--save", stdin=text.encode())
    for name in ("chats", "chat-caches"):
        shutil.copytree(home / name, home / "start" / name)
    seconds = {True: [], False: []}
    for has_cache in [True, False] * rounds:
        shutil.copytree(home / "start", home, dirs_exist_ok=True)
        if not has_cache:
            shutil.rmtree(home / "chat-caches")
        result, taken = timed(lambda: run("chat", "-c", "How many?", "--json"))
        assert ("Restored" in result.stderr) == has_cache, result.stderr
        seconds[has_cache].append(taken)
    length = json.loads(result.stdout)["prompt_tokens"]
    cached, plain = median(seconds[True]), median(seconds[False])
    print(f"A chat of {length:,} tokens: {cached:.1f} s with its cache, {plain:.1f} s without.")


def first_token(*arguments):
    started, pipes = time.perf_counter(), {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
    with Popen([*PROGRAM, "chat", *arguments, "Hi", "--max-tokens", "32"], **pipes) as process:
        first, seconds = process.stdout.read(1), time.perf_counter() - started
        notices = process.communicate()[1].decode()
    assert first and ("on the server" in notices) != ("--no-server" in arguments), notices
    return seconds


def through_a_server(model, rounds):
    with Server(model):
        first, *later = (first_token(model) for _ in range(1 + rounds))
    alone = median(first_token(model, "--no-server") for _ in range(rounds))
    served = f"{first:.2f} s with a server, {median(later):.2f} s again"
    print(f"From the start to the first token: {served}, {alone:.2f} s alone.")


def refusals(model, home):
    words = "word " * 1_600_000
    result, seconds = timed(lambda: run("chat", model, stdin=b"word " * (63 * 2**20 // 5)))
    print(f"63 MiB of piped text: status {result.returncode} in {seconds:.2f} s.")
    with Server(model) as server:
        body = {"messages": [{"role": "user", "content": words}]}
        response, seconds = timed(lambda: server.http.post("/v1/chat/completions", json=body))
    print(f"1.6 million words to serve: {response.status_code} in {seconds:.2f} s.")
    (home / "models.toml").write_text("a." * 20_000 + "a = 1")
    result, seconds = timed(lambda: run("list"))
    print(f"A key of 20,000 parts: status {result.returncode} in {seconds:.2f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = obtain(options.model, Reporter(assume_yes=True)).shards[0]
    with tempfile.TemporaryDirectory() as home:
        os.environ["LOCALSPEC_HOME"] = home
        reopening(model, options.tokens, options.rounds, Path(home))
        through_a_server(model, options.rounds)
        refusals(model, Path(home))


if __name__ == "__main__":
    main()
