"""The longest gap in one client's stream, while another model loads or reads a long prompt.

    python -m benchmarks.service.load_gaps smollm2-135m smollm2-1.7b

The first load includes the other model's plan and its first timing on this machine.
"""

import argparse
import os
import tempfile
import threading
import time
from functools import partial
from itertools import pairwise

from localspec.models.resolve import obtain
from localspec.reporting import Reporter
from localspec.store.servers import running_servers
from testkit.clients.serving import Server, wait_until


def listen(server, arrivals, is_over):
    """Note when text comes. A reply that fills its context is followed by another."""
    body = {"prompt": "Once upon a time", "ignore_eos": True, "stream": True}
    while not is_over.is_set():
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if is_over.is_set():
                    break
                if '"text":"' in line and '"text":""' not in line:  # A keep-alive has none.
                    arrivals.append(time.perf_counter())


def report(label, action, arrivals):
    first, started = len(arrivals) - 1, time.perf_counter()
    action()
    ended = time.perf_counter()
    wait_until(lambda: arrivals[-1] > ended)
    gap = max(later - earlier for earlier, later in pairwise(arrivals[first:]))
    print(f"{label}: {ended - started:.1f} s, and the stream's longest gap is {gap:.2f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("streaming")
    parser.add_argument("other")
    parser.add_argument("--tokens", type=int, default=2000, help="of the long prompt, roughly")
    options, flags = parser.parse_known_args()  # The rest are for `serve`.
    reporter, arrivals, is_over = Reporter(assume_yes=True), [], threading.Event()
    streaming, other = (obtain(it, reporter).shards[0] for it in (options.streaming, options.other))
    with tempfile.TemporaryDirectory() as home:
        os.environ["LOCALSPEC_HOME"] = home
        with Server(streaming, "--also", other, "--parallel", 2, *flags) as server:
            (own,), name = running_servers(), server.openai.models.list().data[1].id
            client = threading.Thread(target=listen, args=(server, arrivals, is_over), daemon=True)
            client.start()
            wait_until(lambda: arrivals)
            report("Alone", lambda: time.sleep(1), arrivals)
            report("The first load", lambda: server.ollama.generate(name), arrivals)
            report("Unloading", lambda: own.unload(name), arrivals)
            report("A later load", lambda: server.ollama.generate(name), arrivals)
            for label, model in (("Its own model's", "local"), ("The other's", name)):
                text = " ".join(map(str, range(options.tokens // 4)))
                body = {"model": model, "prompt": text, "max_tokens": 1}
                prefill = partial(server.http.post, "/v1/completions", json=body, timeout=None)
                report(f"{label} prefill", lambda send=prefill: send().raise_for_status(), arrivals)
            is_over.set()
            client.join()


if __name__ == "__main__":
    main()
