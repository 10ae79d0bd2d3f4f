"""Find a peer's best setting for a model and some prompts, as an expert would: in stages."""

import json
import subprocess
from contextlib import ExitStack
from functools import cached_property
from statistics import geometric_mean

from benchmarks.racing.http_lanes import Theirs
from benchmarks.racing.llama_server import server_flags
from benchmarks.racing.race import race
from benchmarks.support.workloads import REPLY_TOKENS

_TUNING_TOKENS = 64


def draft(length, p_min=0.0):
    sizes = {"spec-draft-n-max": length, "spec-draft-n-min": 0, "spec-draft-p-min": p_min}
    return {"spec-type": "draft-simple"} | sizes


def ngram(n, m):
    sizes = {"spec-ngram-simple-size-n": n, "spec-ngram-simple-size-m": m}
    return {"spec-type": "ngram-simple"} | sizes


def ngram_mod(match, least, most):
    sizes = {"match": match, "min": least, "max": most}
    return {"spec-type": "ngram-mod"} | {f"spec-ngram-mod-n-{k}": n for k, n in sizes.items()}


class LlamaServer:
    name = "llama-server"
    runtimes = ({"load-mode": "none"}, {"load-mode": "none", "flash-attn": "off"}, {})
    lookups = (ngram(3, 3), ngram(3, 7), ngram(6, 15), ngram_mod(6, 3, 15))
    drafts = (draft(3), draft(7, 0.4))

    @staticmethod
    def both(lookup, model):
        return lookup | model | {"spec-type": f"{lookup['spec-type']},{model['spec-type']}"}


class IkLlama:
    name = "ik_llama.cpp"
    runtimes = (
        {"run-time-repack": True},
        {"run-time-repack": True, "merge-qkv": True, "merge-up-gate-experts": True},
        {"no-mmap": True},
    )
    lookups = tuple(
        {"spec-type": stage}
        for stage in (
            "suffix:n_max=3,n_min=1,suffix_min_match_len=3",
            "suffix:n_max=8,n_min=2,suffix_min_match_len=5",
            "ngram-simple:n_max=7,ngram_size_n=4,ngram_size_m=7",
            "ngram-mod:n_max=15,n_min=3,ngram_size_n=6",
        )
    )
    drafts = tuple(
        {"spec-type": f"draft:n_max={length},p_min={p_min}"}
        for length, p_min in ((2, 0.0), (3, 0.0), (4, 0.0), (6, 0.4))
    )

    @staticmethod
    def both(lookup, model):
        return model | {"spec-type": [lookup["spec-type"], model["spec-type"]]}


class Peer:
    """This is one program with one model. Its best settings are kept in the file `store`."""

    def __init__(self, program, model, threads, store):
        self._program, self._model, self._threads, self._store = program, model, threads, store

    @cached_property
    def dialect(self):
        usage = subprocess.run([self._program, "--help"], capture_output=True, text=True).stdout
        return IkLlama if "--run-time-repack" in usage else LlamaServer

    def open(self, setting):
        return Theirs(self._model, server_flags(setting), self._threads, self._program)

    def best_runtime(self, prompts, sampling):
        """Return the best setting without any drafts."""
        runtimes = self.dialect.runtimes
        return self._kept("runtime", lambda: self._ranked(runtimes, prompts[:1], sampling, {})[0])

    def best(self, workload, prompts, sampling, draft_model):
        """Return the best setting for the workload. `draft_model` may be None."""
        runtime, dialect = self.best_runtime(prompts, sampling), self.dialect

        def tune():
            drafts = [each | {"model-draft": draft_model} for each in dialect.drafts if draft_model]
            ranking = self._ranked([{}, *dialect.lookups, *drafts], prompts, sampling, runtime)
            if not drafts:
                return ranking[0]
            lookups = [each for each in ranking if each in dialect.lookups][:2]
            model = next(each for each in ranking if each in drafts)
            finalists = [ranking[0], *(dialect.both(lookup, model) for lookup in lookups)]
            return self._ranked(finalists, prompts, sampling, runtime)[0]

        return runtime | self._kept(f"{workload} at {sampling.temperature}", tune)

    def _kept(self, what, tune):
        key = f"{self._program}, {self._model.name}, {what}"
        stored = json.loads(self._store.read_text()) if self._store.exists() else {}
        if key not in stored:
            stored[key] = tune()
            self._store.write_text(json.dumps(stored, indent=1))
        return stored[key]

    def _ranked(self, settings, prompts, sampling, runtime):
        """The quickest for a whole request comes first. All are loaded at once."""
        with ExitStack() as stack:
            servers = [stack.enter_context(self.open(runtime | each)) for each in settings]
            race(dict.fromkeys(servers, 2), prompts[0][:8], sampling)
            limits = dict.fromkeys(servers, _TUNING_TOKENS)
            races = [race(limits, prompt, sampling) for prompt in prompts]
        seconds = [
            geometric_mean(each[server].seconds_for(REPLY_TOKENS) for each in races)
            for server in servers
        ]
        ranking = sorted(zip(seconds, settings, strict=True), key=lambda each: each[0])
        for time, setting in ranking:
            print(f"{time:6.2f} s: {self.dialect.name} {setting}", flush=True)
        return [setting for _, setting in ranking]
