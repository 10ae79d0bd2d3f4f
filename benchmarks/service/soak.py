"""Mixed requests and mishaps: is a reply wrong, a request stuck, or a limit passed?

    python -m benchmarks.service.soak smollm2-135m:Q4_0 --also smollm2-135m:Q8_0 --small-disk FOLDER

Each round is 300 requests from eight clients on four slots. One in twenty goes to a model of
--also, and each model is unloaded whenever it has been unused for a second. Some requests have a
long system message, and their replies are held to those of a server without a cache on disk.
Meanwhile the server is killed or restarted, or its disk is full. With `--mishaps none`, the same
process runs throughout, which shows whether its memory grows.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import psutil

from localspec.models.names import resolve
from localspec.reporting import GIB, MIB
from localspec.store.caches import cache_files, prompt_cache_folder
from testkit.clients.serving import Server

CLIENTS, SLOTS = 8, 4
OTHERS_SHARE = 0.05
MISHAPS = ("none", "full disk", "kill", "restart")
SYSTEMS, QUESTIONS = 4, 3  # of the requests whose replies are known
LONG_REPLY = {"max_tokens": 900, "ignore_eos": True}
WORDS = "the harbour lamp tide rope gull salt keel mast pier fog net oar".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"word": {"enum": WORDS}}, "required": ["word"]}
MALFORMED = (b"", b"{", b"[1]", b"\xff\xfe{", b'{"messages": 3}', b'{"n": 0}', b"[" * 5000)


def request(dice, others):
    """A route and a sound body."""
    text = " ".join(dice.choices(WORDS, k=dice.choice((3, 10, 60))))
    messages = [{"role": "user", "content": f"Repeat this: {text}"}]
    tool = {"name": f"pick_{dice.randrange(10**6)}"}
    route, body = dice.choice(
        [
            ("chat/completions", {"messages": messages}),
            ("chat/completions", {"messages": messages, "prediction": {"content": text}}),
            ("chat/completions", {"messages": messages, "json_schema": SCHEMA | {"title": text}}),
            ("completions", {"prompt": text, "stop": ["."]}),
            ("responses", {"input": text, "max_output_tokens": 12}),
            ("messages", {"messages": messages}),
            ("messages/count_tokens", {"messages": messages}),
            (
                "messages",
                {
                    "messages": messages,
                    "tools": [tool | {"input_schema": SCHEMA}],
                    "tool_choice": tool | {"type": "tool"},
                },
            ),
            ("chat/completions", {"messages": messages, "n": 2, "logprobs": True}),
            ("api/chat", {"messages": messages, "options": {"num_predict": 12}}),
            ("tokenize", {"content": text}),
        ]
    )
    model = dice.choice(others) if others and dice.random() < OTHERS_SHARE else "local"
    if "embed" in model:
        route, body = "embeddings", {"input": [text] * 3}
    return f"/{route}", body | {"model": model, "max_tokens": 12, "stream": dice.random() < 0.5}


def long_bodies(words):
    for system in range(SYSTEMS):
        rules = " ".join(random.Random(system).choices(WORDS, k=words))
        for question in WORDS[:QUESTIONS]:
            said = {"system": rules, "user": f"What is a {question}?"}
            messages = [{"role": role, "content": text} for role, text in said.items()]
            yield {"messages": messages, "temperature": 0, "max_tokens": 12}


def answer_to(server, body):
    response = server.http.post("/v1/chat/completions", json=body)
    return response.json()["choices"][0]["message"] if response.is_success else response.status_code


def send(server, others, known, seed):
    """What kind of request it was, and the status if it waited for one."""
    dice = random.Random(seed)
    (route, body), roll = request(dice, others), dice.random()
    if roll < 0.15:
        body, expected = dice.choice(known)
        answer = answer_to(server, body)
        return "known", answer if isinstance(
            answer, int
        ) else "right" if answer == expected else "WRONG"
    if roll < 0.6:
        response = server.http.post(route, json=body)
        has_error = re.search('"error":[{"]', response.text) and response.is_success
        return "sound", "error in stream" if has_error else response.status_code
    if roll < 0.7:
        return "malformed", server.http.post(route, content=dice.choice(MALFORMED)).status_code
    if roll < 0.75:
        response = server.http.post("/v1/completions", json={"prompt": "a " * 3000})
        return "too long", response.status_code
    how, seconds = "in mid-body" if roll < 0.8 else "later", dice.uniform(0, 4)
    if roll > 0.98:  # Its buffers fill, and it holds on for longer than the server waits.
        how, seconds, route = "after stalling", 15, "/v1/completions"
        body = {"prompt": "One", "stream": True, "logprobs": 20}
    data, address = json.dumps(body | LONG_REPLY), httpx2.URL(server.url)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((address.host, address.port))
        connection.sendall((head + data[: -9 if how == "in mid-body" else None]).encode())
        time.sleep(seconds)
    return "disconnect", how


class Service:
    """This is a server that comes back whenever it is stopped."""

    def __init__(self, arguments, resources):
        self._arguments, self._resources = arguments, resources
        self._lock, self._runs, self.largest_cache = threading.Lock(), [], 0
        self._start()
        threading.Thread(target=self._watch_cache, daemon=True).start()

    def _start(self):
        self.server = self._resources.enter_context(Server(*self._arguments))
        self._runs.append(self.server)

    def _watch_cache(self):
        while True:
            sizes = {it.st_ino: it.st_size for _, it in cache_files(prompt_cache_folder())}
            self.largest_cache = max(self.largest_cache, sum(sizes.values()))
            time.sleep(0.02)

    def stop(self, number):
        with self._lock:
            assert self.server.stop(number) == (0 if number == signal.SIGTERM else -number)
            self._start()

    def send(self, *arguments):
        """A request may fail only if its server was stopped under it."""
        with self._lock:
            server = self.server
        try:
            kind, outcome = send(server, *arguments)
        except httpx2.TimeoutException:
            return "any", "STUCK"
        except (httpx2.TransportError, OSError):
            kind, outcome = "any", "no answer"
        if outcome in ("no answer", "error in stream", 503):
            with self._lock:
                outcome = outcome if server is self.server else "cut off by a stop"
        return kind, outcome

    def logged(self, pattern):
        return sum(len(re.findall(pattern, server.log)) for server in self._runs)


def fill(path):
    with suppress(OSError), path.open("wb", buffering=0) as file:
        while file.write(bytes(MIB)):
            pass


def soak(service, clients, seeds, mishap, *asked):
    ballast = prompt_cache_folder().with_name("ballast")
    if mishap == "full disk":  # Every system message then has to be written again.
        shutil.rmtree(prompt_cache_folder(), ignore_errors=True)
        fill(ballast)
    replies = [clients.submit(service.send, *asked, seed) for seed in seeds]
    for reply in replies[len(seeds) // 4 :: max(1, len(seeds) // 4)]:
        reply.result()
        if mishap in ("kill", "restart"):
            service.stop(signal.SIGKILL if mishap == "kill" else signal.SIGTERM)
    outcomes, server = Counter(reply.result() for reply in replies), service.server
    ballast.unlink(missing_ok=True)
    server.wait_for_load(slots=0, waiting=0)  # A stuck slot would keep its model loaded.
    time.sleep(1)
    process, loads = psutil.Process(server.process.pid), service.logged("A request asks for")
    held = f"{process.memory_info().rss / MIB:.1f} MiB and {process.num_fds()} open files"
    print(f"After {seeds.stop} requests and {loads} loads, with no model: {held}.")
    print(f"Mishap: {mishap}.", dict(sorted(outcomes.items(), key=str)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--requests", type=int, default=300, help="in each round")
    parser.add_argument(
        "--also", action="append", default=[], help='An embedder needs "embed" in its name.'
    )
    parser.add_argument("--mishaps", nargs="+", choices=MISHAPS, default=MISHAPS, help="in turn")
    parser.add_argument("--small-disk", type=Path, help="a file system to fill, such as a tmpfs")
    parser.add_argument("--words", type=int, default=1200, help="of a long system message")
    parser.add_argument("--cache-disk", type=float, default=0.1, help="too little for them all")
    options = parser.parse_args()
    is_small = options.small_disk and shutil.disk_usage(options.small_disk).total < 2 * GIB
    if "full disk" in options.mishaps and not is_small:
        parser.error("a full disk needs a --small-disk of under 2 GiB")
    model, *paths = (resolve(name).path for name in (options.model, *options.also))
    flags = ["--parallel", SLOTS, "--ctx", 2048, "--unload-after", 1, "--cache-ram", 0.03]
    flags += [word for each in paths for word in ("--also", each)]
    with ExitStack() as resources:
        home = resources.enter_context(tempfile.TemporaryDirectory(dir=options.small_disk))
        os.environ["LOCALSPEC_HOME"] = home
        with Server(model, *flags, "--cache-disk", 0) as server:
            known = [(body, answer_to(server, body)) for body in long_bodies(options.words)]
            others = [each.id for each in server.openai.models.list().data[1:]]
        assert not any(isinstance(answer, int) for _, answer in known), known
        service = Service([model, *flags, "--cache-disk", options.cache_disk], resources)
        clients = resources.enter_context(ThreadPoolExecutor(CLIENTS))
        for number in range(options.rounds):
            seeds = range(number * options.requests, (number + 1) * options.requests)
            mishap = options.mishaps[number % len(options.mishaps)]
            soak(service, clients, seeds, mishap, others, known)
        endless, http = {"prompt": "One"} | LONG_REPLY, service.server.http
        last = [clients.submit(http.post, "/v1/completions", json=endless) for _ in range(SLOTS)]
        service.server.wait_for_load(busy=SLOTS)
        print(f"All slots at once: {[each.result().status_code for each in last]}")
        print(f"Status 500: {service.logged(r'(?m)^.{0,12}500 ')}")
        print(f"Stalled readers cut off: {service.logged('stalled reader')}")
        print(f"Failed writes announced: {service.logged('not cached on disk')}")
        limit = options.cache_disk * 1e3
        print(f"The cache's largest size: {service.largest_cache / 1e6:.1f} of {limit:g} MB")


if __name__ == "__main__":
    main()
