"""`localspec serve` and other servers as lanes of a race, which get the same HTTP requests."""

import json
import math
import multiprocessing
import secrets
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import httpx2

from benchmarks.racing.llama_server import Server
from benchmarks.racing.race import SLICE_SECONDS, Lane
from benchmarks.support.loading import options_of
from localspec.server.service import Service
from localspec.server.transport.listener import Listener
from localspec.train.learning.learner import with_learning
from localspec.ui.live.server_view import ServerView
from localspec.ui.terminal.reporter import TerminalReporter

CHARACTERS_A_TOKEN = 4  # Only the order of the slices depends on it.


def serve(model, options, parent):
    """Its policy would take SIGSTOP for a slow step, so it stops itself between two steps."""
    reporter, listener, deadline = TerminalReporter(), Listener("127.0.0.1", 0), 0.0

    def pause_learning():
        """A pause outlasts a slice, so nothing is trained during a race."""
        for resident in pool.residents.values():
            if resident.worker.learner:
                resident.worker.learner.pause()

    def between_steps():
        nonlocal deadline
        if time.monotonic() >= deadline or parent.poll():
            pause_learning()
            parent.send(listener.url)
            while not (seconds := parent.recv()):  # 0 ends a slice early, and may come too late.
                pass
            pause_learning()
            deadline = time.monotonic() + seconds
        return False

    with (
        ServerView(meter=False) as view,
        Service().open(model, options, listener, reporter, view) as pool,
    ):
        pool.work(between_steps)


class Clients(Lane):
    """Each sends its next request as soon as it has a reply. A subclass has `http`."""

    clients, remembers = 1, False

    def begin(self, prompts, sampling, max_tokens):
        """`prompts` has the tokens of one prompt or of several."""
        self._pool = ThreadPoolExecutor(self.clients)
        prompts = prompts if isinstance(prompts[0], list) else [prompts]
        body = vars(sampling) | {"max_tokens": max_tokens, "stream": True}
        body["cache_prompt"] = self.remembers
        self.text = ""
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
                    self.text += choice["text"]
                    if choice["text"] or choice["finish_reason"]:  # A keep-alive has neither.
                        self.reached(1 + len(self.text) / CHARACTERS_A_TOKEN)
        return chunk["timings"]["predicted_n"] + self.end_tokens(chunk)

    def end_tokens(self, chunk):
        return 0


class Ours(Clients):
    """This is `localspec serve` with these drafts and flags. Use it as a context manager."""

    def __init__(self, model, *drafts, learn=False, **flags):
        super().__init__()
        context, options = multiprocessing.get_context("spawn"), options_of(*drafts, **flags)
        self._child, theirs = context.Pipe()
        given = model, with_learning(options) if learn else options, theirs
        self._process = context.Process(target=serve, args=given, daemon=True)
        self._process.start()
        theirs.close()  # so that a child that fails ends the wait
        self.http = httpx2.Client(base_url=self._child.recv(), timeout=None, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    @property
    def pid(self):
        return self._process.pid

    @contextmanager
    def running(self):
        """Within the block it is an ordinary server, with no slices."""
        self._child.send(math.inf)
        yield
        if self._process.is_alive():
            self._child.send(0)
            self._child.recv()

    def work(self):
        self._child.send(SLICE_SECONDS)
        if is_done := self.is_done_within(SLICE_SECONDS):
            self._child.send(0)
        self._child.recv()
        return not is_done

    def end_tokens(self, chunk):
        """Unlike llama-server, localspec does not count it."""
        return chunk["choices"][0]["finish_reason"] == "stop"


class Theirs(Clients, Server):
    def work(self):
        with self.running():
            return not self.is_done_within(SLICE_SECONDS)
