"""A name means the same files to every command and every route."""

import os

from localspec import api
from localspec.models.library.installed import installed_models
from testkit.clients.commands import error_of, run, run_json
from testkit.clients.serving import Server
from testkit.models.tiny import write_tiny_model
from testkit.models.variants import Eagle
from testkit.surroundings.other_programs import add_to_ollama, copy_to, place

HI = [{"role": "user", "content": "Hi"}]
QUICK = ("--draft", "lookup", "--threads", 1)
ROUTES = {
    "/v1/chat/completions": ({"messages": HI}, lambda it: it["usage"]["prompt_tokens"]),
    "/v1/responses": ({"input": HI}, lambda it: it["usage"]["input_tokens"]),
    "/v1/messages/count_tokens": ({"messages": HI}, lambda it: it["input_tokens"]),
    "/v1/messages": (
        {"messages": HI, "cache_prompt": False},
        lambda it: it["usage"]["input_tokens"],
    ),
    "/api/chat": (
        {"messages": HI, "stream": False, "cache_prompt": False},
        lambda it: it["prompt_eval_count"],
    ),
}


def marked(path, number):
    """The length of its prompts, its context and its size each tell which file it is."""
    template = "x" * 32 * number + "{{ messages[-1].content }}"
    metadata = {"context_length": 512 * number}
    return write_tiny_model(place(path), template=template, metadata=metadata)


def test_every_name_in_the_list_is_the_same_file_everywhere(user, home, hub, tmp_path):
    numbers, spare = iter(range(1, 20)), tmp_path / "spare.gguf"
    for repo in ("acme/one", "other/one"):
        hub.repos[repo] = {"m-Q4_0.gguf": marked(spare, next(numbers)).read_bytes()}
        run_json("pull", f"{repo}:Q4_0")
    for name in ("mine:latest", "qwen3:8b", "gpt-4o:latest"):
        add_to_ollama(user, name, model=marked(spare, next(numbers)))
    for name in ("a/Guide-Q4_0", "b/Guide-Q4_0", "c/smollm2-135m"):  # Two names are taken.
        marked(user / f".lmstudio/models/{name}.gguf", next(numbers))
    ran_once = marked(tmp_path / "disk/Ran Once.gguf", next(numbers))
    run_json("chat", ran_once, "Hi", "--max-tokens", 1)
    marked(home / "preset.gguf", next(numbers))
    (home / "models.toml").write_text("[models.pirate]\npath = 'preset.gguf'")
    default = marked(tmp_path / "disk/mine.gguf", next(numbers))  # Ollama has this name too.

    listed = run_json("list")
    paths = {each["name"]: each["files"][0] for each in listed["models"] if each["ready"]}
    paths |= {each["name"]: each["path"] for each in listed["others"] if each["ready"]}
    assert len(paths) == 10
    (prompts := tmp_path / "prompts.txt").write_text("Hi")
    bench = ("--prompts", prompts, "--repeat", 1, "--max-tokens", 2, *QUICK)
    with Server(default, "--max-tokens", 1, *QUICK) as server:

        def lengths(name):
            for route, (body, length_in) in ROUTES.items():
                yield length_in(server.http.post(route, json=body | {"model": name}).json())

        seen = set()
        for name, path in paths.items():
            with api.load(path, draft="none") as pair:
                list(reply := pair.stream("Hi", max_tokens=1))
            seen.add(length := reply.statistics.prompt_tokens)
            answered = run_json("chat", name, "Hi", "--max-tokens", 1, *QUICK)
            assert answered["prompt_tokens"] == length
            assert run_json("fit", name, *QUICK)["plans"][0]["context"] == 512 * (length // 32)
            assert run_json("bench", name, *bench)["files"][0]["bytes"] == os.stat(path).st_size  # noqa: PTH116
            assert set(lengths(name)) == {length}, name
        offered = [each.id for each in server.openai.models.list()]
        assert len(seen) == 10 and not any(str(tmp_path) in name for name in offered)
        assert {next(lengths(name)) for name in offered[1:]} == seen
        assert next(lengths(server.announced["model"])) == next(lengths("local")) not in seen


def test_what_cannot_run_is_not_called_ready_and_no_other_model_answers(user, tiny, hub):
    add_to_ollama(user, "tuned:latest", model=tiny, adapter="weights")
    add_to_ollama(user, "garbled:latest", model=tiny, params="{")
    copy_to(user / ".lmstudio/models/cut.gguf", tiny).write_bytes(tiny.read_bytes()[:9000])
    Eagle().as_gguf().write(user / ".lmstudio/models/helper.gguf")
    hub.repos["acme/one"] = {"m-Q4_0.gguf": tiny.read_bytes()}
    run_json("pull", "acme/one")
    installed_models()[0].shards[0].write_text("<html>")
    causes = {"tuned:latest": "LoRA adapter", "garbled:latest": "parameters", "cut": "truncated"}
    causes |= {"helper": "draft head", "acme/one:Q4_0": "web page"}
    listed = run_json("list")
    assert {it["name"]: it["ready"] for it in (*listed["models"], *listed["others"])} == (
        dict.fromkeys(causes, False)
    )
    assert "ready" not in run("list").stdout
    with Server(tiny, "--fallback") as server:
        assert [each.id for each in server.openai.models.list()] == ["tiny"]
        for name, cause in causes.items():
            refused = server.http.post("/api/generate", json={"model": name, "prompt": "Hi"})
            assert refused.status_code == 400 and cause in refused.json()["error"]
            assert cause in error_of("chat", name, "Hi")


def test_rm_without_a_quant_takes_every_quant(hub, tiny):
    quants = ("Q4_0", "Q6_K", "Q8_0")
    hub.repos["acme/one"] = {f"m-{it}.gguf": tiny.read_bytes() + it.encode() for it in quants}
    for quant in quants:
        run_json("pull", f"acme/one:{quant}")
    assert run_json("rm", "acme/one:Q6_K")["removed"] == ["acme/one:Q6_K"]
    assert sorted(run_json("rm", "acme/one")["removed"]) == ["acme/one:Q4_0", "acme/one:Q8_0"]
