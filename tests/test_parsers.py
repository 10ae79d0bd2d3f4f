"""Whatever a parser of ours is given, it gives a usable result or one of our errors."""

import json
import math
import struct
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest
import tomlkit
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.cli.options import memory_size
from localspec.engine.costs.cost_model import CostModel
from localspec.engine.spec_decode.drafter import DraftToken
from localspec.engine.spec_decode.drafter_state import DrafterStats
from localspec.errors import LocalspecError
from localspec.messages.saved_chat import read_chat
from localspec.models.catalog import entries
from localspec.models.convert.eagle_config import parse_config
from localspec.models.convert.safetensors import read_listing
from localspec.models.gguf.filenames import choose_files, shard_names, stays_inside
from localspec.models.library.installed import installed_models
from localspec.models.names import resolve
from localspec.store import calibration
from localspec.store.records import MAX_NESTING, json_records
from localspec.store.stamps import Stamp
from localspec.store.text import decode_text
from testkit.clients.chats import texts_of
from testkit.pairs import home_at
from testkit.prompt_files import read_cases

SCALARS = st.sampled_from([True, 0, -1, 3, 2**70, 0.5, 1e300, math.nan, "", "user", "../x"])
KEYS = st.sampled_from(["", "a", "A ", "1", "-9", "99999999999", "role", "content", "prompt"])
VALUES = st.recursive(
    SCALARS, lambda each: st.lists(each, max_size=3) | st.dictionaries(KEYS, each, max_size=3)
)
JSON_VALUES = VALUES | st.none()


def texts(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=8).map("".join)


def damaged(value, others=JSON_VALUES):
    """With one part, at any depth, replaced, renamed or left out."""
    if not isinstance(value, dict | list) or not value:
        return others

    def at(key):
        changed = st.deferred(lambda: damaged(value[key], others))
        if isinstance(value, list):
            return changed.map(lambda new: [*value[:key], new, *value[key + 1 :]])
        rest = {name: each for name, each in value.items() if name != key}
        renamed = KEYS.map(lambda name: rest | {name: value[key]})
        return changed.map(lambda new: value | {key: new}) | renamed

    keys = list(value) if isinstance(value, dict) else range(len(value))
    return st.one_of(*map(at, keys), others)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@given(st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf"]), st.binary(max_size=20))
def test_text(mark, data):
    with suppress(LocalspecError):
        assert not {"\r", "\0"} & set(decode_text(mark + data, "x"))


@settings(max_examples=400)
@given(texts("hf.co/", "https://", "a", "/", ":", "@", "..", "[", "~", ".gguf", "/blob/", "%", "?"))
def test_references(text):
    with suppress(LocalspecError):
        named = resolve(text)
        assert named.path.anchor if named.path else named.source.revision


NAMES = texts("m", "-Q4_0", "-00001-of-00002", "-00002-of-00002", ".gguf", ".GGUF", "/", "..", "\\")


@given(st.lists(NAMES, max_size=4), st.none() | NAMES)
def test_file_names(names, selector):
    with suppress(LocalspecError):
        chosen = choose_files("a/b", names, selector)
        assert set(chosen) <= set(names) and chosen == shard_names(chosen[0])
    for name in filter(stays_inside, names):
        for path in (PurePosixPath(name), PureWindowsPath(name)):
            assert not path.anchor and ".." not in path.parts


@given(texts("1", "24", ".", ",", " ", "GB", "MiB", "t", "e9", "-"))
def test_sizes(text):
    with suppress(typer.BadParameter):
        assert 0 < memory_size(text) <= 2**42


@given(st.lists(VALUES, min_size=1, max_size=4), st.sampled_from([None, 0, 2]))
def test_a_record_knows_its_line(values, indent):
    text = "\n" + "\n\n".join(json.dumps(each, indent=indent) for each in [*values, "here"])
    *_, last = json_records(text, Path("f"))
    assert last == ("here", f"f, line {len(text.splitlines())}")


def test_the_limit_on_nesting():
    def read(depth):
        return list(json_records("1\n" + "[" * depth + "]" * depth, Path("f")))

    assert len(read(MAX_NESTING)) == 2
    for depth in (MAX_NESTING + 1, 10**5):
        with pytest.raises(LocalspecError, match="f, line 2: it is nested too deeply"):
            read(depth)


TALK = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@settings(max_examples=200)
@given(
    damaged([{"messages": TALK, "category": "c"}]) | damaged([{"turns": ["a"]}, {"prompt": "a"}])
)
def test_prompt_files_and_saved_chats(folder, document):
    (path := folder / "p.json").write_text(json.dumps(document))
    with suppress(LocalspecError):
        assert all(turn.strip() for case in read_cases(path) for turn in case.turns)
    with suppress(LocalspecError):
        texts = texts_of(read_chat(path).conversation)
        assert all(isinstance(text, str) for text in texts)


SHAPE = {"billions": 1, "layers": 2, "width": 8, "heads": 2, "vocabulary": 9, "context": 64}
ENTRY = {"sources": [{"repo": "a/b", "gib": {"Q4_0": 1}}], "shape": SHAPE, "drafts": ["x"]}


@given(damaged({"version": 1, "starter": "mine", "models": {"mine": ENTRY}}, VALUES))
def test_a_users_catalog(folder, document):
    path = folder / "models.toml"
    path.write_text(tomlkit.dumps(document if isinstance(document, dict) else {"a": document}))
    try:
        loaded = entries._load.__wrapped__(Stamp.of([path]))
        assert loaded.entries[loaded.starter].sources
    except LocalspecError as error:
        assert str(path) in error.cause


@given(damaged({"a": {"dtype": "F16", "shape": [2, 2], "data_offsets": [0, 8]}}))
def test_safetensors(listing):
    header = json.dumps(listing).encode()
    content = struct.pack("<Q", len(header)) + header + bytes(8)
    with suppress(LocalspecError):
        for tensor in read_listing(Path("f"), len(content), lambda _: content).values():
            assert 0 <= tensor.size <= len(content) - tensor.offset


LAYER = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}


@given(damaged(LAYER | {"rope_scaling": {"type": "yarn"}, "eagle_config": {"fc_norm": True}}))
def test_a_heads_config(config):
    with suppress(LocalspecError):
        assert parse_config(json.dumps(config), "f").gguf_metadata(8)["eagle3.vocab_size"] > 0


@settings(max_examples=200)
@given(
    damaged({"0": [[1, 0.1, 6], [2, 0.2, 6]]}),
    damaged(json.loads(json.dumps(DrafterStats().to_json()))),
)
def test_calibration(folder, steps, proposals):
    with home_at(folder):
        calibration.save("steps", steps)
        calibration.save("stats", proposals)
        if costs := calibration.load("steps", CostModel.from_json):
            assert 0 < costs.seconds(3, 5000) < math.inf
        if record := calibration.load("stats", DrafterStats.from_json):
            assert 0 <= record.acceptance.probability(DraftToken(1, "d", 0.9)) <= 1
            assert record.probe_seconds < 1e6


RECORD = {"name": "a/b", "selector": "Q4_0", "repo": "a/b", "converted": "models/b.gguf"}
RECORD |= {"downloads": [{"path": "p", "blob": "b", "ours": True}]}


@given(damaged({"format": "localspec-model", "version": 1} | RECORD))
def test_the_record_that_rm_goes_by(folder, record):
    (folder / "library").mkdir(exist_ok=True)
    (folder / "library" / "r.json").write_text(json.dumps(record))
    with home_at(folder):
        for model in installed_models():
            assert not model.complete
            assert not model.converted or model.shards == [folder / "models" / "b.gguf"]
