"""Each benchmark runs once, on a tiny model. Its figures must be sane, and may be of any size."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from localspec.models import generated
from testkit.caches import slow_prefills
from testkit.clients.commands import linux_only, posix_only
from testkit.models.tiny import write_tiny_model
from testkit.models.upstream import vocabulary_files

pytestmark = posix_only

ROOT = Path(__file__).parents[1]
FIGURE = r"(?=[\d,.]*[1-9])[\d,.]*\d"  # It is above zero, and finite.
PRESETS = """version = 1
[models.tiny]
path = "tiny.gguf"
drafts = ["twin"]
[models.twin]
path = "twin.gguf"
"""
# Some benchmarks generate a model with the shape of a catalog entry. These entries are made small.
SMALL = "layers = 4\nwidth = 256\nheads = 4\nfeed_forward = 256\nvocabulary = 100_000"
DENSE = "caches = [{ layers = 4, kv_heads = 1, head_size = 64 }]"
HYBRID = """caches = [{ layers = 1, kv_heads = 1, head_size = 64 }]
recurrent = { layers = 3, inner_size = 64, state_size = 32, groups = 2, conv_kernel = 4 }"""
SHAPES = {
    **dict.fromkeys(("smollm2-1.7b", "qwen3-8b", "qwen3-0.6b"), DENSE),
    **dict.fromkeys(("qwen3.5-0.8b", "qwen3.5-9b"), HYBRID),
    "qwen3-30b-a3b": DENSE + "\nexperts = { count = 4, used = 2, feed_forward = 256 }",
}
LLAMA_SERVER = '''
"""It streams as many tokens as are asked for, on either of llama-server's routes."""
import json, os, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

flags = dict(zip(sys.argv, sys.argv[1:]))
if "--help" in sys.argv:
    sys.exit()
assert all(os.path.isfile(flags[name]) for name in ("--model", "--model-draft") if name in flags)

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET()
        for count in range(1, 1 + body.get("max_tokens", body.get("n_predict"))):
            time.sleep(0.0002)
            chunk = {"tokens_predicted": count, "timings": {"predicted_n": count}}
            chunk["choices"] = [{"text": "word", "finish_reason": None}]
            self.wfile.write(f"data: {json.dumps(chunk)}\\n\\n".encode())

ThreadingHTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
'''
OPENCODE = '''
"""It reads and edits a file, as the model calls for."""
import json, os, pathlib, sys, urllib.request

(provider,) = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])["provider"].values()
url, messages = provider["options"]["baseURL"], [{"role": "user", "content": sys.argv[-1]}]
schema = {"type": "object", "additionalProperties": True}
functions = [{"name": name, "parameters": schema} for name in ("read", "edit")]
tools = [{"type": "function", "function": each} for each in functions]
while True:
    body = json.dumps({"model": "local", "messages": messages, "tools": tools}).encode()
    answer = json.load(urllib.request.urlopen(f"{url}/chat/completions", body))
    reply = answer["choices"][0]["message"]
    if not reply.get("tool_calls"):
        break
    (call,) = reply["tool_calls"]
    given = json.loads(call["function"]["arguments"])
    path = pathlib.Path(given["filePath"])
    if call["function"]["name"] == "edit":
        path.write_text(path.read_text().replace(given["oldString"], given["newString"]))
    messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": path.read_text()}]
'''
RUN_PY = f'''
"""The real one takes minutes to install localspec. This one borrows an installation."""
import os, shutil, sys, urllib.request

assert not shutil.which("c++")
index = os.environ["LOCALSPEC_WHEEL_INDEX"]
assert b".whl" in urllib.request.urlopen(index + "/cpu/llama-cpp-python/").read()
os.chdir({str(ROOT)!r})
os.execv({sys.executable!r}, [{sys.executable!r}, "-m", "localspec", *sys.argv[1:]])
'''


@pytest.fixture(autouse=True)
def model(home, monkeypatch):
    """It goes by the name "tiny" too, and then has the draft model "twin"."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    home.mkdir()
    shapes = (f'[models."{name}".shape]\n{SMALL}\n{rest}\n' for name, rest in SHAPES.items())
    (home / "models.toml").write_text(PRESETS + "".join(shapes))
    write_tiny_model(home / "twin.gguf", metadata={"context_length": 8192})
    return write_tiny_model(home / "tiny.gguf", metadata={"context_length": 8192})


@pytest.fixture
def peer(tmp_path):
    return write_program(tmp_path / "llama-server", LLAMA_SERVER)


@pytest.fixture
def questions(tmp_path):
    (path := tmp_path / "question.jsonl").write_text('{"category": "qa", "turns": ["Why?"]}\n')
    return path


def write_program(path, source):
    path.write_text(f"#!{sys.executable} -S\n{source}")
    path.chmod(0o755)
    return path


def run(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, input=b"", capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    output = result.stdout.decode()
    assert not re.search(r"\b(nan|inf)\b", output), output
    return output


def count(output, line):
    """Count the lines that begin so. A # stands for a positive figure, and a * for any text."""
    pattern = re.escape(line).replace(r"\#", FIGURE).replace(r"\*", ".*")
    return len(re.findall(f"^{pattern}", output, re.MULTILINE))


def test_every_benchmark_is_run_here():
    files = ROOT.glob("benchmarks/**/*.py")
    scripts = (path for path in files if '"__main__"' in path.read_text("utf-8"))
    modules = (path.relative_to(ROOT / "benchmarks").with_suffix("") for path in scripts)
    names = {".".join(module.parts).removesuffix(".__main__") for module in modules}
    assert names == set(re.findall(r'= run\(\s*"([\w.]+)"', Path(__file__).read_text("utf-8")))


def test_accuracy():
    output = run("accuracy")
    assert count(output, "| * | +0.0% |") > 20
    assert count(output, "The median error of # scores is #%.")


def test_agents(model, tmp_path, monkeypatch):
    write_program(tmp_path / "opencode", OPENCODE)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    output = run("agents", model, "opencode", "--scripted", "--ctx", 4096)
    assert "Exit status: 0," in output and "The file was edited: True" in output
    assert count(output, "200 /v1/chat/completions * prompt #, #% cached, reply #") == 2


def test_divergence(tmp_path):
    paths = (generated.target("llama").write(tmp_path / f"{it}.gguf", it) for it in ("F16", "Q4_0"))
    output = run("divergence", *paths, "--passages", 1)
    assert count(output, "| *Q4_0.gguf | # | # | # ± ")


def test_first_reply(model, tmp_path):
    (repository := tmp_path / "repository").mkdir()
    (repository / "run.py").write_text(RUN_PY)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Start"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    output = run("first_reply", model, "--repository", repository)
    assert re.fullmatch(r"[a-z]{32,}\s+\d+ s from the clone to the end of the reply\n", output)


@pytest.mark.parametrize(("race", "settings"), [("dense", 4), ("hybrid", 4), ("experts", 1)])
def test_full_size(peer, tmp_path, race, settings):
    output = run("full_size", tmp_path, peer, "--small", race)
    assert count(output, "qwen3*-small.gguf at 0.8, against ") == settings
    assert count(output, "| all (4) | #, # tokens/s | *× (*, *) |") == 2 * settings


def test_hybrid(peer, tmp_path):
    output = run("hybrid", tmp_path, "--peer", peer, "--max-tokens", 16)
    assert count(output, "*, four rows: # plain steps") == 3
    assert count(output, "| plain | 1.00 | 1.00 to 1.00 |")
    assert count(output, "| * | # | * to # |") == 9


def test_lookup_replay(model, tmp_path):
    texts = {"user": "Where is the ferry?", "assistant": "It leaves from the quay at noon."}
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    (path := tmp_path / "talks.jsonl").write_text(2 * f"{json.dumps({'messages': messages})}\n")
    output = run("lookup_replay", model, path)
    rates = dict(re.findall(rf"\| (.*) \| ({FIGURE}) \| {FIGURE} ms \| {FIGURE} ms", output))
    assert len(rates) == 4
    assert float(rates["Earlier replies"]) > 2 * float(rates["Its own conversation alone"])


def test_matrix_of_requests(peer, questions, tmp_path):
    flags = ["--peer", peer, "--tuned", tmp_path / "tuned.json", "--peer-draft", "twin"]
    flags += ["--questions", questions, "--sample", 1, "--temperature", 0]
    output = run("matrix", "requests", "tiny", *flags)
    assert count(output, "* s: llama-server {*,draft-simple'*'model-draft': 'twin'") == 2
    assert count(output, "| qa (1) | #, # tokens/s | *× (*, *) |")
    tuned = json.loads((tmp_path / "tuned.json").read_text())
    assert list(tuned) == [f"{peer}, tiny.gguf, {what}" for what in ("runtime", "chat at 0.0")]


def test_matrix_of_deep_requests_and_agent_traffic(model, peer, tmp_path):
    flags = ["--peer", peer, "--tuned", tmp_path / "tuned.json", "--temperature", 0, "--plain"]
    output = run("matrix", "requests", model, *flags, "--workload", "deep", "agents")
    assert count(output, "| deep (1) | #, # tokens/s | *× (*, *) |")
    assert count(output, "| * (9) | #, # tokens/s | *× (*, *) | *× (*, *) |") == 2


def test_matrix_of_steps():
    output = run("matrix", "steps", "Q4_K", "--rows", 1, 4, "--rounds", 1)
    assert count(output, "| Q4_K, depth 128, f16, stock | 1.00 (*) | * | 1.00× (# tokens/s) |")
    assert count(output, "| Q4_K, depth 128, f16, ours | * | *× (# tokens/s) |")


def test_memory(model):
    output = run("memory", model, "twin", "--ctx", 256)
    assert count(output, "| *tiny.gguf + twin | 256 | # | # | *% |")


def test_never_slower_on_short_replies(model, questions):
    output = run("never_slower", model, "short", "--questions", questions, "--sample", 1)
    assert re.findall(rf"tokens \| {FIGURE}× \| {FIGURE}× \| (\d+)", output) == ["8", "24", "32"]


def test_never_slower_in_hard_cases(model):
    flags = ["--useless", "twin", "--expensive", "twin", "--every", 8, "--tokens", 200]
    output = run("never_slower", model, "hard", *flags)
    assert count(output, "| edit | # (#) | # (#) | # (#) |")
    assert count(output, "# + 128 tokens in * s: whole request #, tokens/s #")


def test_python_prompts(tmp_path):
    source, train, test = Path(json.__file__).parent, tmp_path / "train", tmp_path / "test"
    output = run("python_prompts", train, test, "--source", source)
    prompts = [json.loads(line)["prompt"] for line in train.read_text().splitlines()]
    assert f"{train}: {len(prompts)} prompts" in output
    assert prompts and all("Python" in prompt for prompt in prompts)


@pytest.mark.parametrize("drafter", [[], ["--block-head"]], ids=["model", "block-head"])
def test_replay(model, tmp_path, drafter):
    flags = ["--model", model, "--draft", "twin", "--max-tokens", 16, "--curves", "7B Q4_0 on RTX"]
    output = run("replay", "--traces", tmp_path / "traces", *flags, *drafter)
    assert count(output, "| llama 7B Q4_0 on RTX 3090 | #× | #× | #× (#*) | # | # |")


def test_serving_against_chat(model):
    output = run("serving", model, "chat", "--rounds", 1, "--max-tokens", 16)
    assert count(output, "| serve --parallel # | #× chat | by round: # |") == 2


def test_serving_several_clients(model, peer):
    output = run("serving", model, "throughput", "--peer", peer, "--clients", 2, "--max-tokens", 8)
    assert count(output, "| 2 | # | # | # | # | #× |")


def test_soak(model, tmp_path, monkeypatch):
    slow_prefills(monkeypatch, tmp_path)
    sizes = "--rounds", 1, "--requests", 8, "--words", 30
    output = run("service.soak", model, "--also", "twin", "--mishaps", "kill", *sizes)
    assert count(output, "After 8 requests and * loads, with no model: # MiB and # open files.")
    assert not re.search("error in stream|no answer|WRONG|STUCK", output) and ", 200)" in output
    assert "All slots at once: [200, 200, 200, 200]\nStatus 500: 0\n" in output


def test_batch(model, questions):
    output = run("batch", model, questions, "--count", 6)
    assert count(output, "| 4 | # | # | #× | #× | 6 |")


def test_learning(model, questions, tmp_path):
    (traffic := tmp_path / "traffic.jsonl").write_text(3 * questions.read_text())
    sizes = "--minutes", 0.01, "--kills", 1, "--max-tokens", 8, "--threads", 1
    output = run("service.learning", model, traffic, questions, *sizes)
    assert count(output, "1 kills left no process behind, and lost 0 of # replies and 0 finished")
    assert count(output, "With --learn: # requests waited up to * s")
    assert count(output, "| all (1) | #, # tokens/s | #× ") and count(output, "# of # replies are")


def test_load_gaps(model):
    output = run("service.load_gaps", model, "twin", "--tokens", 200)
    assert count(output, "*: * s, and the stream's longest gap is * s.") == 6


def test_prefills(model, peer, tmp_path, monkeypatch):
    slow_prefills(monkeypatch, tmp_path)
    sizes = "--tokens", 200, "--rounds", 1
    output = run("service.prefills", "restart", model, "--peer", peer, *sizes)
    assert count(output, "Without the cache: * s. Leaving # MB: * s.")
    assert count(output, "* after a restart: * s, *× sooner, the same reply.") == 2
    output = run("service.prefills", "siblings", model, *sizes)
    assert count(output, "One request: * s. The last of four: * s, or #×.")


def test_step_time():
    output = run("step_time", "--rounds", 1, "--max-tokens", 200)
    assert count(output, "| * | # ms, # ms | # ms, # ms |") == 11
    assert count(output, "| * | # ms | # ms | # ms |") == 2


def test_subset_coverage():
    gguf, text = vocabulary_files()["qwen2"], "docs/[df]*.md"
    output = run("subset.coverage", gguf, text, "--prompts", "localspec/runtime/*.py")
    assert count(output, "| * | # | #% (*%) | #% (*%) | #% (*%) | #% |")


def test_subset_step(home, tmp_path):
    presets = home / "models.toml"
    presets.write_text(presets.read_text().replace("100_000", "124_000"))
    output = run("subset.step", tmp_path, "--rounds", 1)
    assert count(output, "A draft's * token: # ms with the whole layer, and # ms with the") == 2


def test_tool_loop(model):
    output = run("tool_loop", model)
    for client in ("openai", "anthropic", "ollama"):
        assert count(output, f"{client}: failed, []") == 2


@linux_only
def test_versus_ollama(model):
    ollama = shutil.which("ollama")
    assert ollama, "It needs Ollama 0.24, which .ci/run installs."
    output = run("service.versus_ollama", ollama, model)
    assert count(output, "| * | #, #, # | same |") == 10


def test_waits(model, tmp_path, monkeypatch):
    slow_prefills(monkeypatch, tmp_path)
    output = run("waits", model, "--tokens", 500, "--rounds", 1)
    assert count(output, "A chat of # tokens: # s with its cache, # s without.")
    assert count(
        output, "From the start to the first token: # s with a server, # s again, # s alone."
    )
    assert count(output, "*: status 1 in # s.") == 2
    assert count(output, "1.6 million words to serve: 400 in ")
