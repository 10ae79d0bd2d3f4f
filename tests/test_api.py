import asyncio
import base64
import inspect
import json
import logging
import subprocess
import sys

import numpy as np
import pytest

from localspec.api import LocalspecError, load, load_embedder
from localspec.config import LoadConfig, described
from localspec.models import generated
from localspec.models.generated.tokenizer import TOKENS
from testkit.clients.commands import run_json
from testkit.clients.in_process import InProcess
from testkit.models.minilm import write_minilm
from testkit.models.vision import GEMMA, picture, write_projector


def test_a_reply_streams_with_its_statistics_and_is_the_command_lines(tiny, capfd):
    with load(tiny, draft=[tiny], draft_tokens=3, threads=1) as pair:
        reply = pair.stream("Hi", max_tokens=20, seed=1)
        first = next(reply)
        assert (reply.statistics.tokens, reply.finish_reason) == (1, None)
        pieces = [first, *reply]
    assert (pair.name, pair.drafters, pair.context) == ("tiny", ("tiny",), 1024)
    assert "".join(pieces) == reply.text == "".join(TOKENS[token] for token in reply.tokens)
    assert (len(pieces), reply.finish_reason, reply.statistics.acceptance_rate) == (6, "length", 1)
    assert capfd.readouterr() == ("", "")
    same = run_json("chat", tiny, "-p", "Hi", "--max-tokens", 20, "--seed", 1, "--draft", "none")
    assert (reply.text, reply.tokens) == (same["text"], same["tokens"])


def test_a_conversation_reuses_the_cache_and_stops_where_it_is_told(tiny, caplog):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    with caplog.at_level(logging.INFO), load(tiny, threads=1) as pair:
        text = "".join(pair.stream(messages, max_tokens=20, temperature=0))
        again = pair.stream(messages, temperature=0, stop=text[8:11])
        assert ("".join(again), again.finish_reason) == (text.split(text[8:11])[0], "stop")
    assert again.statistics.cached_tokens == again.statistics.prompt_tokens - 1
    assert "Timed tiny" in caplog.text


def test_nothing_reaches_a_model_that_has_moved_on_or_is_closed(tiny):
    with load(tiny, draft="none", threads=1) as pair:
        next(first := pair.stream("Hi"))
        next(second := pair.stream("Ho"))
        assert (list(first), first.finish_reason) == ([], "interrupted")
    pair.close()
    assert (list(second), second.finish_reason) == ([], "interrupted")
    with pytest.raises(LocalspecError, match="is closed"):
        pair.stream("Hi")


def test_bad_arguments_are_named(tiny):
    for name, value in {"threads": 0, "ctx": -1, "kv_type": "q2", "draft_tokens": 500}.items():
        with pytest.raises(LocalspecError, match=f"`{name}` is wrong"):
            load(tiny, **{name: value})
    with load(tiny, draft="none", ctx=64) as pair:
        with pytest.raises(LocalspecError, match="`top_p` is wrong"):
            pair.stream("Hi", top_p=2)
        with pytest.raises(LocalspecError, match=r"`prompt\[0\].role` is wrong"):
            pair.stream([{"role": "robot", "content": ""}])
        with pytest.raises(LocalspecError, match="no room for a reply"):
            pair.stream("word " * 50)


def test_importing_it_does_not_load_llama_cpp_which_may_have_to_be_installed():
    code = "import sys, localspec.api; sys.exit('llama_cpp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_tool_loop_goes_on_from_the_replys_message(tiny):
    parameters = {
        "type": "object",
        "properties": {"port": {"enum": ["Brest"]}},
        "required": ["port"],
    }
    tools = [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]
    messages, choice = [{"role": "user", "content": "Tide?"}], {"function": {"name": "tide"}}
    with load(tiny, threads=1) as pair:
        reply = pair.stream(messages, tools=tools, tool_choice=choice, seed=1)
        assert list(reply) == []
        (call,) = reply.tool_calls
        assert (call.name, call.arguments, reply.finish_reason) == (
            "tide",
            {"port": "Brest"},
            "stop",
        )
        messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "At noon"}]
        list(pair.stream(messages, tools=tools, max_tokens=1))
        prompt = pair._llm.vocabulary.detokenize(pair._llm.pair.slots[0].tokens)
    assert prompt.rindex("Brest") < prompt.index("At noon") and prompt.count("Brest") == 2


def test_a_reply_keeps_to_its_schema_and_its_bias(tiny):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    with load(tiny, threads=1) as pair:
        assert json.loads("".join(pair.stream("Hi", schema=schema, seed=1)))["ok"] in (True, False)
        assert (
            "".join(pair.stream("Hi", logit_bias={TOKENS.index("z"): 100}, max_tokens=3)) == "zzz"
        )
        with pytest.raises(LocalspecError, match="needs a name"):
            pair.stream("Hi", tools=[{"function": {"name": "a b"}}])


def test_the_first_image_loads_the_projector_and_gives_the_command_lines_reply(tmp_path):
    model = generated.target("llama").write(tmp_path / "target.gguf")
    write_projector(tmp_path / "mmproj.gguf", GEMMA)
    (photo := tmp_path / "photo.png").write_bytes(picture())
    url = {"url": "data:image/png;base64," + base64.b64encode(picture()).decode()}
    parts = [{"type": "image_url", "image_url": url}]
    with load(model, threads=1, ctx=1024) as pair:
        assert pair._llm.pair.projector is None
        texts = [
            "".join(pair.stream(prompt, images=images, seed=1, max_tokens=12))
            for prompt, images in (("What?", photo), ("What?", [picture()]), ("What?", ()))
        ]
        assert pair.stream([{"role": "user", "content": parts}]).statistics.prompt_tokens > 20
    same = run_json("chat", model, "What?", "-f", photo, "--seed", 1, "--max-tokens", 12)
    assert texts[0] == texts[1] == same["text"] != texts[2]


def test_load_takes_every_flag_of_a_device(tiny, tmp_path):
    (template := tmp_path / "t.jinja").write_text("Q: {{ messages[0].content }}")
    flags = {"cpu_experts": 0, "draft_device": "cpu", "parallel": 2, "fit": False}
    with load(tiny, chat_template=template, lookup_corpus=template, **flags) as pair:
        assert {name: getattr(pair._llm.pair.config, name) for name in flags} == flags
        assert pair.stream("Hi").statistics.prompt_tokens == len("Q: Hi") + 1
    assert described(LoadConfig).keys() <= inspect.signature(load).parameters.keys()
    with pytest.raises(LocalspecError, match="no keyword `snapshots`"):
        load(tiny, snapshots=2)


@pytest.mark.parametrize("parallel", [1, 2])
def test_async_replies_all_finish_with_the_texts_that_they_have_alone(tiny, parallel):
    async def read(seed):
        return "".join([text async for text in pair.stream("Hi", seed=seed, max_tokens=30)])

    async def together():
        return await asyncio.gather(*map(read, range(4)))

    with load(tiny, threads=1, parallel=parallel) as pair:
        alone = ["".join(pair.stream("Hi", seed=seed, max_tokens=30)) for seed in range(4)]
        assert asyncio.run(together()) == alone and len(set(alone)) > 1


def test_a_cancelled_task_stops_its_reply_and_frees_the_model(tiny):
    async def cancel_and_ask():
        async def read():
            async for _ in reply:
                task.cancel()

        await asyncio.wait([task := asyncio.create_task(read())])
        later = pair.stream("Ho", max_tokens=5)
        assert [text async for text in later]
        return later.tokens

    with load(tiny, draft="none", threads=1) as pair:
        reply = pair.stream("Hi")
        assert len(asyncio.run(cancel_and_ask())) == 5
        assert reply.finish_reason == "interrupted" and len(reply.tokens) < 5


def test_embeddings_are_those_of_the_server(tiny, tmp_path):
    texts, model = ["A tide.", "The moon pulls the sea."] * 10, write_minilm(tmp_path / "e.gguf")
    with load_embedder(model, threads=1) as embedder, InProcess(model) as server:
        served = server.openai.embeddings.create(model="local", input=texts).data
        assert np.allclose(embedder.embed(texts), [it.embedding for it in served], atol=1e-5)
        assert np.linalg.norm(embedder.embed("Hi", dimensions=8), axis=1) == pytest.approx([1])
        assert embedder.embed("word " * 600, truncate=True).shape == (1, embedder.dimensions)
        with pytest.raises(LocalspecError, match="maximum context length"):
            embedder.embed("word " * 600)
    with pytest.raises(LocalspecError, match="is closed"):
        embedder.embed("Hi")
    with pytest.raises(LocalspecError, match="no embedding model"):
        load_embedder(tiny)
