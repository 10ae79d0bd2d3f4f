"""`localspec serve` in a process of its own, on loopback, with the official clients."""

import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import anthropic
import httpx2
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families

from testkit.clients.commands import PROGRAM


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Clients:
    def __init__(self, url, key="unused"):
        self.url = url
        self.http = httpx2.Client(base_url=url, timeout=120, trust_env=False)
        options = {"api_key": key, "max_retries": 0, "timeout": 120}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.ollama = ollama.Client(
            url, headers={"authorization": f"Bearer {key}"}, trust_env=False
        )
        self.anthropic = anthropic.Anthropic(base_url=url, **options)

    def chat(self, question, **options):
        messages = (
            [{"role": "user", "content": question}] if isinstance(question, str) else question
        )
        options = {"model": "local", "temperature": 0, "max_tokens": 24} | options
        return self.openai.chat.completions.create(messages=messages, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        wanted = (each for each in samples if each.name == f"localspec_{name}")
        return sum(each.value for each in wanted if labels.items() <= each.labels.items())

    def wait_for_load(self, **counts):
        deadline = time.monotonic() + 60
        while not counts.items() <= (health := self.http.get("/health").json()).items():
            assert time.monotonic() < deadline, health
            time.sleep(0.01)


class Server(Clients):
    """Use as a context manager. Without a `model` it starts empty."""

    def __init__(self, model, *flags, home=None):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        words = [*([model] if model else []), "--port", 0, "--json", *flags]
        self.process = subprocess.Popen(
            [*PROGRAM, "serve", *map(str, words)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | ({"LOCALSPEC_HOME": str(home)} if home else {}),
        )
        line = self.process.stdout.readline()
        assert line, self.log
        self.announced = json.loads(line)
        super().__init__(self.announced["url"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)
