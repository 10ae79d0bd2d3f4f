"""What a program can rely on: the flags, JSON fields, routes and Python names of localspec.

`observe` uses nothing but that interface, so it also runs on an earlier release.
"""

import inspect
import re

from localspec import api
from testkit.clients.commands import run, run_json
from testkit.clients.serving import Server

_QUESTION = [{"role": "user", "content": "Hi"}]
_POSTS = {
    "/v1/chat/completions": {"messages": _QUESTION},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": _QUESTION},
    "/v1/messages/count_tokens": {"messages": _QUESTION},
}


def observe(folder, tiny, trainable, hub):
    """Return a sorted list of facts. A later release may add to them, and must lose none."""
    return sorted({*_flags(), *_python(tiny), *_routes(tiny), *_json(folder, tiny, trainable, hub)})


def _flags():
    """Each flag is given with its value's form, and with its default and its limits."""
    for name in re.findall(r"^  (\w+)  ", run("--help").stdout.partition("Commands:")[2], re.M):
        options = run(name, "--help").stdout.partition("\nOptions:")[2]
        for entry in re.split(r"\n  (?=-)", options)[1:]:
            yield f"flag {name} {(flag := re.split(r'  |$', entry, flags=re.M)[0])}"
            if notes := re.search(r"\[([^][]*)\]$", " ".join(entry.split())):
                yield from (f"flag {name} {flag}: {note}" for note in notes[1].split("; "))


def _python(tiny):
    for function in (api.load, api.LoadedPair.stream):
        for each in inspect.signature(function).parameters.values():
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"python {function.__name__}({each.name}{default})"
    with api.load(tiny) as pair:
        list(reply := pair.stream("Hi", max_tokens=3))
        for value in (pair, reply, reply.statistics, api.LocalspecError("", "")):
            names = (name for name in dir(value) if not name.startswith("_"))
            yield from (f"python {type(value).__name__}.{name}" for name in names)


def _routes(tiny):
    with Server(tiny, "--max-tokens", 3) as server:
        yield from _fields("json serve", server.announced)
        for route, body in _POSTS.items():
            yield from _fields(f"route {route}", server.http.post(route, json=body).json())
        for route in ("/v1/models", "/health"):
            yield from _fields(f"route {route}", server.http.get(route).json())
        lines = server.http.get("/metrics").text.splitlines()
        yield from (f"route /metrics {line[7:]}" for line in lines if line.startswith("# TYPE"))


def _json(folder, tiny, trainable, hub):
    hub.repos["maker/tiny"] = {"tiny-Q4_K_M.gguf": tiny.read_bytes()}
    (prompts := folder / "prompts.txt").write_text("".join(f"Question {n}?\n" for n in range(20)))
    training = ["--out", folder / "head.gguf", "--max-tokens", 48, "--disk", 0.008, "--threads", 1]
    for name, *arguments in (
        ["chat", tiny, "-p", "Hi", "--max-tokens", 3],
        ["bench", tiny, "--prompts", prompts, "--limit", 1, "--repeat", 1],
        ["train", trainable, "--data", prompts, *training],
        ["fit", tiny, "--vram", 8, "--export", "vllm"],
        ["doctor"],
        ["drafts", tiny],
        ["pull", "maker/tiny"],
        ["list"],
        ["rm", "maker/tiny"],
    ):
        yield from _fields(f"json {name}", run_json(name, *arguments))


def _fields(path, value):
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _fields(f"{path} .{key}", each)
    elif isinstance(value, list) and value and not path.endswith(("problems", "differences")):
        yield from _fields(path, value[0])
    else:
        yield path
