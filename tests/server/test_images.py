"""Images in every dialect, and prompts that are too large to be worth tokenizing."""

import shutil

import pytest

from localspec.runtime.vocabulary import Vocabulary
from testkit.clients.in_process import InProcess, assistant, user
from testkit.models.vision import data_url, in_base64, picture, write_projector
from testkit.pairs import home_at

GREEDY = {"temperature": 0, "max_tokens": 16}
SHORT = {"num_predict": 4}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    write_projector(folder / "mmproj.gguf")
    with home_at(folder / "home"), InProcess(shutil.copy(tiny, folder)) as running:
        yield running


def asking(url):
    image = {"type": "image_url", "image_url": {"url": url}}
    return user([image, {"type": "text", "text": "What?"}])


def prompt_of(server):
    assert len(server.prepared.request.images) == 1
    return server.prepared.prompt


def test_every_dialect_gives_the_model_the_same_image(server):
    data, url = in_base64(picture()), data_url(picture())
    reply = server.chat([asking(url)], **GREEDY)
    expected = prompt_of(server)
    assert reply.usage.prompt_tokens == len(expected) and reply.timings["draft_n"]

    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    server.respond([user(parts)], max_output_tokens=16)
    assert prompt_of(server) == expected
    said = [{"role": "user", "content": "What?", "images": [data]}]
    server.ollama.chat("local", said, options=SHORT)
    assert prompt_of(server) == expected
    first = server.ollama.generate("local", "What?", images=[data], options=SHORT)
    assert prompt_of(server) == expected
    assert server.ollama.generate("local", "More", context=first.context, options=SHORT).done

    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    for messages in ([user([block])], [user("Look."), assistant([use]), user([result])]):
        server.message(messages, max_tokens=4)
        assert max(prompt_of(server)) == max(expected)

    other = server.chat([asking(data_url(picture(1)))], **GREEDY)
    assert other.choices[0].message.content != reply.choices[0].message.content
    assert server.http.get("/props").json()["modalities"]["vision"]
    assert "vision" in server.ollama.show("local").capabilities


def test_no_address_is_fetched_and_a_bad_image_fails_only_the_newest_turn(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(picture())
    for url, cause in {
        f"{server.url}/a.png": "an image's address",
        path.as_uri(): "an image's address",
        str(path): "an image",
        "data:image/png;base64,AAAA": "unknown format",
        data_url(picture(size=(400, 400))[:300]): "damaged",
    }.items():
        response = server.http.post("/v1/chat/completions", json={"messages": [asking(url)]})
        assert response.status_code == 400 and cause in response.json()["error"]["message"]
    server.chat([asking(path.as_uri()), assistant("A boat."), user("Why?")])
    assert "(Here was an image, which is left out.)" in server.prompt()
    assert not any("a.png" in each.path for each in server.seen.requests)


def test_a_large_photo_is_taken_and_too_many_are_refused(server):
    assert server.chat([asking(data_url(picture() + b"\0" * 9 * 2**20))]).usage.completion_tokens
    many = [asking(data_url(picture(seed))) for seed in range(80)]
    response = server.http.post("/v1/chat/completions", json={"messages": many})
    assert response.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("text", ["word " * 1_600_000, "<" * 8_000_000], ids=["words", "marks"])
def test_a_huge_prompt_is_refused_or_shortened_without_being_tokenized(server, monkeypatch, text):
    tokenized, tokenize = [], Vocabulary.tokenize

    def counting(vocabulary, text, **options):
        tokenized.append(len(text))
        return tokenize(vocabulary, text, **options)

    monkeypatch.setattr(Vocabulary, "tokenize", counting)
    huge, small = user(text), user("Hi")
    tool = {"type": "function", "function": {"name": "f", "description": text[: 10**5]}}
    for route, body in (
        ("/v1/chat/completions", {"messages": [huge]}),
        ("/v1/chat/completions", {"messages": [small], "tools": [tool]}),
        ("/v1/completions", {"prompt": text}),
        ("/v1/responses", {"input": text}),
        ("/v1/messages", {"messages": [huge]}),
        ("/v1/messages/count_tokens", {"messages": [huge]}),
        ("/api/generate", {"prompt": text}),
    ):
        response = server.http.post(route, json=body)
        assert response.status_code == 400 and "estimated from its size" in response.text
    history = [huge, assistant("Yes."), small]
    assert server.ollama.chat("local", history, options={"num_predict": 2}).done
    assert server.chat("Hi", prediction={"type": "content", "content": text}).choices
    assert sum(tokenized) < 100_000
