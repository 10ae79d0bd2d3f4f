from pathlib import Path

import pytest

from localspec.errors import LocalspecError
from localspec.models.catalog.entries import load_catalog
from localspec.models.names import resolve
from localspec.models.reference import NamedReference, parse_name

SITE = "https://huggingface.co/"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("smollm2-1.7b", NamedReference("smollm2-1.7b")),
        (" SmolLM2-1.7B:q8_0 ", NamedReference("smollm2-1.7b", "Q8_0")),
        ("qwen3:8b", NamedReference("qwen3-8b")),
        ("qwen3:30b", NamedReference("qwen3-30b-a3b")),
        ("gemma3:270m", NamedReference("gemma-3-270m")),
        ("gpt-oss-20b:latest", NamedReference("gpt-oss-20b")),
        ("llama3.1:8b-instruct-q4_K_M", NamedReference("llama-3.1-8b", "Q4_K_M")),
        ("a/b-GGUF", NamedReference("a/b-GGUF")),
        ("a/b:Q4_K_M", NamedReference("a/b", "Q4_K_M")),
        ("a/b:Q8_0/m.gguf", NamedReference("a/b", "Q8_0/m.gguf")),
        ("a/b@v2:Q8_0", NamedReference("a/b", "Q8_0", "v2")),
        ("hf.co/a/b:Q4_0", NamedReference("a/b", "Q4_0")),
        (SITE + "a/b/", NamedReference("a/b")),
        (SITE + "a/b/tree/main", NamedReference("a/b")),
        (SITE + "a/b/tree/main/Q6_K", NamedReference("a/b", "Q6_K")),
        (SITE + "a/b/blob/v2/x/m%20n.gguf", NamedReference("a/b", "x/m n.gguf", "v2")),
        (SITE + "a/b/resolve/main/m.gguf?download=true", NamedReference("a/b", "m.gguf")),
        (SITE + "a/b?show_file_info=m.gguf", NamedReference("a/b", "m.gguf")),
        ("models/My Model.GGUF", Path.cwd() / "models/My Model.GGUF"),
        ("./weights", Path.cwd() / "weights"),
        ("~/m.gguf", Path.home() / "m.gguf"),
    ],
)
def test_every_form_of_model(text, expected):
    assert (resolve(text).source or resolve(text).path) == expected


@pytest.mark.parametrize(
    "text", ["", "https://example.com/a/b", SITE + "a", SITE + "a/b/discussions"]
)
def test_what_is_no_model_is_refused(text):
    with pytest.raises(LocalspecError, match="catalog name"):
        parse_name(text)


def test_only_a_name_with_an_owner_is_a_repository():
    assert parse_name("a/b").is_repo and parse_name(SITE + "a/b").is_repo
    assert not parse_name("qwen3:8b").is_repo


def test_the_starter_has_a_draft_and_both_kinds_of_source():
    catalog = load_catalog()
    starter = catalog.entry(catalog.starter)
    for entry in (starter, catalog.entry(starter.drafts[0])):
        assert [source.format for source in entry.sources] == ["gguf", "safetensors"]
        assert entry.quant == "Q4_0"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("llama3.1", "mean llama-3.1-8b"),
        ("qwen3:latest", "mean qwen3-8b. There are also qwen3-14b"),
        ("llama3.1:405b", "mean llama-3.1-8b"),
        ("smolm2-1.7b", "mean smollm2-1.7b"),
    ],
)
def test_a_name_without_a_known_size_suggests_the_usual_one(text, message):
    with pytest.raises(LocalspecError, match=message):
        resolve(text)
