"""Mixed requests, disconnects and malformed bodies: is a slot left stuck, or does memory grow?

    python soak.py smollm2-135m:Q4_0 --rounds 8

Each round is 500 requests from eight clients on four slots.
"""

import argparse
import json
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil

from localspec.reporting import MIB
from testkit.serving import Server

REQUESTS, CLIENTS, SLOTS = 500, 8, 4
WORDS = "the harbour lamp tide rope gull salt keel mast pier fog net oar".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"word": {"enum": WORDS}}, "required": ["word"]}
MALFORMED = (b"", b"{", b"[1]", b"\xff\xfe{", b'{"messages": 3}', b'{"n": 2}', b"[" * 5000)


def request(dice):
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
        ]
    )
    return f"/v1/{route}", body | {"max_tokens": 12, "stream": dice.random() < 0.5}


def send(server, seed):
    """What kind of request it was, and the status if it waited for one."""
    dice = random.Random(seed)
    (route, body), roll = request(dice), dice.random()
    if roll < 0.55:
        response = server.http.post(route, json=body)
        return "sound", "error in stream" if '"error":{' in response.text else response.status_code
    if roll < 0.7:
        return "malformed", server.http.post(route, content=dice.choice(MALFORMED)).status_code
    if roll < 0.75:
        return "too long", server.http.post(
            "/v1/completions", json={"prompt": "a " * 2000}
        ).status_code
    data, address = (
        json.dumps(body | {"max_tokens": 900, "ignore_eos": True}),
        httpx2.URL(server.url),
    )
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall((head + data[: -9 if roll < 0.8 else None]).encode())
        time.sleep(dice.uniform(0, 4))
    return "disconnect", "in mid-body" if roll < 0.8 else "later"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    flags = ("--parallel", SLOTS, "--ctx", 1024)
    with Server(options.model, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        process = psutil.Process(server.process.pid)
        print(f"At the start: {process.memory_info().rss / MIB:.1f} MiB")
        for number in range(options.rounds):
            seeds = range(number * REQUESTS, (number + 1) * REQUESTS)
            outcomes = Counter(pool.map(lambda seed: send(server, seed), seeds))
            server.wait_for_load(busy=0, waiting=0)
            time.sleep(1)  # An idle server returns its free pages.
            memory, cached = process.memory_info().rss, server.metric("parked_bytes")
            sizes = f"{(memory - cached) / MIB:.1f} MiB and {cached / MIB:.1f} of prompt cache"
            print(f"After {seeds.stop}: {sizes}, {process.num_fds()} open files, no slot busy.")
            print(dict(sorted(outcomes.items(), key=str)), flush=True)
        endless = {"prompt": "One", "max_tokens": 200, "ignore_eos": True}
        last = [
            pool.submit(server.http.post, "/v1/completions", json=endless) for _ in range(SLOTS)
        ]
        server.wait_for_load(busy=SLOTS)
        print(f"All slots at once: {[each.result().status_code for each in last]}")
        print(f"Status 500: {server.metric('requests_total', status='500'):.0f}")
        print(f"Cut short by a disconnect: {server.metric('requests_total', status='499'):.0f}")


if __name__ == "__main__":
    main()
