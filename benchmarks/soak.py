"""Mixed requests, disconnects and malformed bodies: is a slot left stuck, or does memory grow?

    python -m benchmarks.soak smollm2-135m:Q4_0 --also smollm2-135m:Q8_0 --rounds 8

Each round is 500 requests from eight clients on four slots. One in twenty goes to a model of
--also, and each model is unloaded whenever it has been unused for a second.
"""

import argparse
import json
import random
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil

from localspec.reporting import MIB
from testkit.clients.serving import Server

CLIENTS, SLOTS = 8, 4
OTHERS_SHARE = 0.05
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


def send(server, others, seed):
    """What kind of request it was, and the status if it waited for one."""
    dice = random.Random(seed)
    (route, body), roll = request(dice, others), dice.random()
    if roll < 0.55:
        response = server.http.post(route, json=body)
        has_error = re.search('"error":[{"]', response.text)
        return "sound", "error in stream" if has_error else response.status_code
    if roll < 0.7:
        return "malformed", server.http.post(route, content=dice.choice(MALFORMED)).status_code
    if roll < 0.75:
        response = server.http.post("/v1/completions", json={"prompt": "a " * 2000})
        return "too long", response.status_code
    data, address = json.dumps(body | LONG_REPLY), httpx2.URL(server.url)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall((head + data[: -9 if roll < 0.8 else None]).encode())
        time.sleep(dice.uniform(0, 4))
    return "disconnect", "in mid-body" if roll < 0.8 else "later"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=500, help="in each round")
    parser.add_argument(
        "--also", action="append", default=[], help='An embedder needs "embed" in its name.'
    )
    options = parser.parse_args()
    flags = ["--parallel", SLOTS, "--ctx", 1024, "--unload-after", 1]
    flags += [word for each in options.also for word in ("--also", each)]
    with Server(options.model, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        process = psutil.Process(server.process.pid)
        print(f"At the start, with the model: {process.memory_info().rss / MIB:.1f} MiB")
        for number in range(options.rounds):
            seeds = range(number * options.requests, (number + 1) * options.requests)
            outcomes = Counter(pool.map(lambda seed: send(server, options.also, seed), seeds))
            server.wait_for_load(slots=0, waiting=0)  # A stuck slot would keep its model loaded.
            time.sleep(1)
            memory, loads = process.memory_info().rss / MIB, server.log.count("A request asks for")
            held = f"{memory:.1f} MiB and {process.num_fds()} open files"
            print(f"After {seeds.stop} requests and {loads} loads, with no model: {held}.")
            print(dict(sorted(outcomes.items(), key=str)), flush=True)
        endless = {"prompt": "One"} | LONG_REPLY
        last = [
            pool.submit(server.http.post, "/v1/completions", json=endless) for _ in range(SLOTS)
        ]
        server.wait_for_load(busy=SLOTS)
        print(f"All slots at once: {[each.result().status_code for each in last]}")
        print(f"Status 500: {server.metric('requests_total', status='500'):.0f}")
        print(f"Cut short by a disconnect: {server.metric('requests_total', status='499'):.0f}")


if __name__ == "__main__":
    main()
