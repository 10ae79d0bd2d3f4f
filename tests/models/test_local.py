import contextlib
import struct

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.errors import LocalspecError
from localspec.models.header import read_header
from localspec.models.local import open_model
from tests.support.tiny import write_tiny_model


def test_the_header_agrees_with_the_gguf_package(tiny):
    header, reader = read_header(tiny), gguf.GGUFReader(tiny)
    assert [(each.name, each.type, each.size) for each in header.tensors] == [
        (each.name, each.tensor_type.name, each.n_bytes) for each in reader.tensors
    ]
    assert set(header.metadata) == {key for key in reader.fields if not key.startswith("GGUF.")}
    for key, value in header.metadata.items():
        if isinstance(value, list):
            value = [item.decode() for item in value]
        assert reader.fields[key].contents() == (
            value.tolist() if hasattr(value, "tolist") else value
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"just some text", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (struct.pack("<Q", 9) + b'{"a": {}}', "safetensors"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "damaged"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "damaged"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(LocalspecError, match=message):
        open_model(tmp_path / "m.gguf")


@pytest.mark.parametrize("kept", [4, 30, 3000, 50_000, -1])
def test_a_file_cut_anywhere_is_truncated(tiny, tmp_path, kept):
    (tmp_path / "m.gguf").write_bytes(tiny.read_bytes()[:kept])
    with pytest.raises(LocalspecError, match="is truncated"):
        open_model(tmp_path / "m.gguf")


@settings(max_examples=300)
@given(changes=st.dictionaries(st.integers(0, 5500), st.integers(0, 255), min_size=1, max_size=8))
def test_a_damaged_header_raises_nothing_but_our_error(tiny, changes):
    content, path = bytearray(tiny.read_bytes()), tiny.with_name("damaged.gguf")
    for offset, byte in changes.items():
        content[offset] = byte
    path.write_bytes(content)
    with contextlib.suppress(LocalspecError):
        assert open_model(path).shape.context > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "clip"}, "mmproj"),
        ({"architecture": "eagle3"}, "draft head"),
        ({"metadata": {"pooling_type": 1}}, "embedding model"),
        ({"metadata": {"block_count": 0}}, "block_count is 0"),
    ],
)
def test_gguf_files_that_cannot_chat_are_refused(tmp_path, options, message):
    with pytest.raises(LocalspecError, match=message):
        open_model(write_tiny_model(tmp_path / "m.gguf", **options))


def test_a_missing_shard_and_a_folder_are_explained(tmp_path):
    first = write_tiny_model(tmp_path / "m.gguf", shard_tensors=5)
    first.with_name("m-00003-of-00003.gguf").unlink()
    with pytest.raises(LocalspecError, match=r"00003-of-00003\.gguf is missing"):
        open_model(first)
    with pytest.raises(LocalspecError, match=r"is a folder.*00001-of"):
        open_model(tmp_path)
