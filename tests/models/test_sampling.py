"""Who decides how a model samples: the request, a flag, the catalog, its file, or llama.cpp."""

from dataclasses import replace

import localspec.api
from localspec.models.gguf.local import open_model
from localspec.models.names import resolve
from localspec.models.presets import advised_settings
from localspec.sampling import Sampling
from testkit.clients.commands import run_json
from testkit.clients.in_process import InProcess
from testkit.models.tiny import write_tiny_model
from testkit.prompt_files import saved

ADVICE = {"temp": 0.6, "top_k": 20, "top_p": 0.8, "min_p": 0.0, "penalty_repeat": 1.05}


def test_each_source_gives_way_to_the_one_before_it(tmp_path, home):
    model = open_model(write_tiny_model(tmp_path / "m.gguf", sampling=ADVICE))
    advised = Sampling(temperature=0.6, top_k=20, top_p=0.8, min_p=0, repeat_penalty=1.05)
    assert Sampling(**advised_settings(model)) == advised
    saved(home / "models.toml", '[models."smollm2-135m".sampling]\ntop_k = 5\ntop_p = 0.5\n')
    listed = advised_settings(replace(model, preset=resolve("smollm2-135m:Q4_0").preset))
    assert Sampling(**listed) == replace(advised, top_k=5, top_p=0.5)


def test_advice_that_makes_no_sense_is_passed_over(tmp_path):
    odd = {"temp": float("nan"), "top_p": 7.0, "min_p": "low", "top_k": -1, "penalty_repeat": 0.0}
    model = open_model(write_tiny_model(tmp_path / "m.gguf", sampling=odd))
    assert Sampling(**advised_settings(model)) == Sampling(top_k=0)


def test_chat_serve_and_python_all_follow_the_file(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", sampling={"top_k": 1})
    asked = ("chat", path, "-p", "Hi", "--max-tokens", 30, "--draft", "none")
    greedy = run_json(*asked, "--temperature", 0)["text"]
    assert run_json(*asked)["text"] == greedy
    assert run_json(*asked, "--top-k", 40, "--seed", 1)["text"] != greedy
    with localspec.api.load(path, draft="none") as pair:
        assert "".join(pair.stream("Hi", max_tokens=30)) == greedy
    with InProcess(path, options={"settings": {"top_p": 0.5}}) as server:
        server.chat("Hi", temperature=2)
    assert server.prepared.request.sampling == Sampling(temperature=2, top_k=1, top_p=0.5)
