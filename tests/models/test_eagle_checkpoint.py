"""Converting a folder. tests/drafters/test_heads.py checks what the result computes."""

import json
import os

import numpy as np
import pytest

from localspec.errors import LocalspecError
from localspec.models.convert.eagle_checkpoint import EagleCheckpoint
from localspec.models.generated.targets import target
from localspec.models.gguf.local import open_model
from testkit.models.variants import Eagle
from testkit.pairs import resolved


@pytest.fixture
def convert(tmp_path):
    def converting(folder, architecture="llama"):
        model = open_model(target(architecture).write(tmp_path / "m.gguf"))
        return resolved(model, folder).specs[0].info.files

    return converting


@pytest.fixture
def folder(tmp_path):
    return Eagle(scored=100, fc_norm=True, norm_output=True).write(tmp_path / "head")


def configure(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_flags_are_in_the_metadata_and_the_gains_in_no_tensor(convert, folder):
    head = convert(folder)
    assert head.header.value("fc_norm") is head.header.value("norm_output") is True
    assert not any("fc_norm" in tensor.name for tensor in head.tensors)
    assert (head.name, head.reference) == ("head", str(folder))


def test_it_is_converted_once_and_again_when_its_files_change(convert, folder, home, monkeypatch):
    first = convert(folder).shards[0]
    with monkeypatch.context() as patch:
        patch.setattr(EagleCheckpoint, "write", None)
        patch.chdir(folder.parent)
        for spelling in ("head", "./head/", folder / "model.safetensors"):
            assert convert(spelling).shards[0] == first
    configure(folder, norm_output=False)
    changed = convert(folder)
    assert changed.header.value("norm_output") is False
    assert {path.stem for path in (home / "heads").iterdir()} == {changed.shards[0].stem}


def test_the_usual_taps_follow_the_targets_depth(convert, folder):
    assert convert(folder).header.value("target_layers").tolist() == [2, 3, 3]
    assert convert(folder, "gpt-oss").header.value("target_layers").tolist() == [2, 2, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(convert, folder, encoding):
    clean, path = convert(folder).header.fingerprint, folder / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    (folder / "._model.safetensors").write_bytes(b"a Mac's twin")
    assert convert(folder).header.fingerprint == clean


def test_rope_parameters_and_yarn_are_read(convert, folder):
    configure(folder, rope_parameters={"rope_type": "yarn", "rope_theta": 150000, "factor": 32})
    value = convert(folder).header.value
    keys = ("freq_base", "scaling.type", "scaling.factor")
    assert [value(f"rope.{key}") for key in keys] == [150000, "yarn", 32]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"hidden_size": None}, "missing required field `hidden_size`"),
        ({"hidden_size": "wide"}, "does not describe a head"),
        ({"eagle_config": [1]}, "does not describe a head"),
        ({"intermediate_size": 32}, r"gate_proj is \(96, 64\), where \(32, 64\)"),
        ({"num_hidden_layers": 2}, "num_hidden_layers of 2"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type of longrope"),
        ({"norm_before_fc": True}, "lacks the tensor input_norm"),
        ({"vocab_size": 32000}, "tokenizer has 32,000 tokens"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, "reads layer 16"),
    ],
)
def test_a_config_that_does_not_suit_is_explained(convert, folder, home, fields, reason):
    configure(folder, **fields)
    with pytest.raises(LocalspecError, match=reason):
        convert(folder)
    assert not list(home.rglob("*.gguf"))


def with_tensor(name, values):
    head = Eagle()
    head.weights[name] = values
    head.weights = {name: each for name, each in head.weights.items() if each is not None}
    return head


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (with_tensor("L.self_attn.q_norm", np.ones(32, "f4")), "no place for its tensor self_attn"),
        (with_tensor("fc", None), "lacks the tensor fc"),
        (with_tensor("fc", np.ones((64, 64), "i8")), "fc is of type I64"),
        (with_tensor("L.hidden_norm", None), "not an EAGLE-3 or 3.1 head"),
    ],
)
def test_tensors_that_do_not_suit_are_explained(convert, tmp_path, head, reason):
    with pytest.raises(LocalspecError, match=reason):
        convert(head.write(tmp_path / "head"))


def test_a_bad_id_map_leaves_no_file(convert, tmp_path, home):
    head = Eagle(scored=100)
    head.ids[1] = head.ids[0]
    with pytest.raises(LocalspecError, match="names a token twice"):
        convert(head.write(tmp_path / "head"))
    assert not list((home / "heads").iterdir())


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda file: os.truncate(file, file.stat().st_size - 400), "truncated"),
        (lambda file: file.write_bytes(b""), "damaged"),
        (lambda file: file.write_text("<!doctype html>"), "damaged"),
        (lambda file: file.write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "PyTorch's own files"),
        (lambda file: file.with_name("config.json").unlink(), "holds no config.json"),
        (lambda file: file.with_name("config.json").write_text("{\n,"), "config.json, line 2"),
    ],
)
def test_damaged_files_are_named_for_what_they_are(convert, folder, damage, reason):
    damage(folder / "model.safetensors")
    with pytest.raises(LocalspecError, match=reason):
        convert(folder)
