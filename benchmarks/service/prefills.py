"""The first token of a long prompt that was read before a restart, or that others send at once.

    python -m benchmarks.service.prefills restart smollm2-1.7b
    python -m benchmarks.service.prefills restart --hybrid FOLDER
    python -m benchmarks.service.prefills siblings smollm2-1.7b --tokens 2000

Times run from the request to the end of a reply of one token, and the contestants take turns.
On Linux, the cache's files are dropped from RAM before each start.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.hybrid import make_model
from benchmarks.racing import llama_server
from benchmarks.service.soak import WORDS
from localspec.models.resolve import obtain
from localspec.plan.hardware.limits import default_threads
from localspec.reporting import Reporter
from localspec.store.caches import cache_files, prompt_cache_folder
from testkit.clients.commands import run
from testkit.clients.serving import Server

QUESTIONS = ("Which word is first?", "Name a boat.", "Is there fog today?", "Write a short poem.")
# It stands in for a coding tool, and prints what `first_and_whole` returns.
TOOL = """
import json, os, sys, time, urllib.request
url = sys.argv[sys.argv.index("--openai-api-base") + 1] + "/chat/completions"
body, key = json.load(open(sys.argv[-1])), {"x-api-key": os.environ["OPENAI_API_KEY"]}
def post(tokens):
    data = json.dumps(body | {"max_tokens": tokens}).encode()
    return json.load(urllib.request.urlopen(urllib.request.Request(url, data, key)))
started = time.perf_counter()
post(1)
print(json.dumps([time.perf_counter() - started, post(48)["choices"][0]["message"]]))
"""


def system_message(server, tokens, seed):
    text = " ".join(random.Random(seed).choices(WORDS, k=tokens))
    whole = server.http.post("/tokenize", json={"content": text}).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": whole[:tokens]}).json()["content"]


def body_of(system, question):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"messages": messages, "temperature": 0}


def post(http, body, tokens):
    started, body = time.perf_counter(), body | {"max_tokens": tokens}
    response = http.post("/v1/chat/completions", json=body, timeout=None).raise_for_status()
    return time.perf_counter() - started, response


def first_and_whole(server, body):
    seconds, _ = post(server.http, body, 1)
    return seconds, post(server.http, body, 48)[1].json()["choices"][0]["message"]


def drop_from_ram():
    for path, _ in cache_files(prompt_cache_folder()) if sys.platform == "linux" else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(model, options, folder):
    flags = "--ctx", (context := 2 * options.tokens + 512)
    with Server(model, *flags, "--cache-disk", 0) as server:
        system = system_message(server, options.tokens, 0)
        unaided, expected = first_and_whole(server, body := body_of(system, QUESTIONS[1]))
    (tool := folder / "aider").write_text(f"#!{sys.executable}{TOOL}")
    tool.chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"

    def launch(body):
        (path := folder / "body.json").write_text(json.dumps(body))
        return json.loads(run("launch", "aider", model, *flags, "--", path).stdout)

    def serve(body):
        with Server(model, *flags) as server:
            return first_and_whole(server, body)

    def peer(body):
        words = ["--ctx-size", str(context)]
        other = llama_server.Server(model, words, default_threads(), options.peer)
        with other, other.running():
            return post(other.http, body, 1)[0], expected

    writing, _ = launch(body_of(system, QUESTIONS[0]))
    size = sum(status.st_size for _, status in cache_files(prompt_cache_folder()))
    print(f"Without the cache: {unaided:.1f} s. Leaving {size / 1e6:.1f} MB: {writing:.1f} s.")
    results = {"llama-server": [], "serve": [], "launch": []}
    for _ in range(options.rounds):
        for name, start in zip(results, (peer, serve, launch), strict=True):
            drop_from_ram()
            results[name].append(start(body))
    theirs = median(seconds for seconds, _ in results.pop("llama-server"))
    print(f"llama-server after a restart: {theirs:.2f} s.")
    for name, each in results.items():
        ours, same = median(seconds for seconds, _ in each), all(it == expected for _, it in each)
        verdict = "the same" if same else "ANOTHER"
        print(
            f"{name} after a restart: {ours:.2f} s, {theirs / ours:.1f}× sooner, {verdict} reply."
        )


def siblings(model, options, _):
    flags = "--ctx", 2 * options.tokens + 512, "--parallel", len(QUESTIONS)
    seconds = {1: [], len(QUESTIONS): []}
    with Server(model, *flags) as server, ThreadPoolExecutor(len(QUESTIONS)) as clients:
        for seed, count in enumerate([*seconds] * options.rounds):
            system = system_message(server, options.tokens, seed)
            bodies = [body_of(system, question) for question in QUESTIONS[:count]]
            times = clients.map(lambda body: post(server.http, body, 1)[0], bodies)
            seconds[count].append(max(times))
            time.sleep(options.tokens / 500)  # for the write
    one, last = map(median, seconds.values())
    print(f"One request: {one:.2f} s. The last of four: {last:.2f} s, or {last / one:.2f}×.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["restart", "siblings"])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--hybrid", type=Path, help="generate a hybrid with MTP in this folder")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", type=Path, help="llama-server's program; else it is built")
    options = parser.parse_args()
    if options.hybrid:
        model = make_model(options.hybrid)
    else:
        model = obtain(options.model, Reporter(assume_yes=True)).shards[0]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOCALSPEC_HOME"] = folder
        (restart if options.what == "restart" else siblings)(model, options, Path(folder))


if __name__ == "__main__":
    main()
