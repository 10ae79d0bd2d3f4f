import logging

import pytest

from localspec.api import LocalspecError, load
from localspec.models.generated.tokenizer import TOKENS
from testkit.clients.commands import run_json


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
