import contextlib
import os
import struct

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.errors import LocalspecError
from localspec.models.gguf.header import read_header
from localspec.models.gguf.local import open_model
from testkit.clients.commands import posix_only
from testkit.models.tiny import edited, write_tiny_model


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
        (b"\xef\xbb\xbf<HTML>", "web page"),
        (b'{"error": "Invalid credentials"}', "a server's error"),
        (b"PK\x03\x04" + bytes(9), "PyTorch checkpoint"),
        (b"tjgg\x03\0\0\0", "old GGML format"),
        (bytes(100), "unfinished download"),
        (b"GG", "truncated"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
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
        ({"architecture": "nomic-bert"}, "embedding model"),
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


def test_any_shard_opens_the_model_unless_it_was_renamed(tmp_path):
    first = write_tiny_model(tmp_path / "m.gguf", shard_tensors=5)
    second, third = (first.with_name(f"m-0000{n}-of-00003.gguf") for n in (2, 3))
    assert open_model(third).shards == (first, second, third)
    for shard, number in ((first, 1), (second, 2)):
        (tmp_path / "alone.gguf").write_bytes(shard.read_bytes())
        with pytest.raises(LocalspecError, match=f"is shard {number} of 3, which its name"):
            open_model(tmp_path / "alone.gguf")
    third.write_bytes(second.read_bytes())
    with pytest.raises(LocalspecError, match=r"named as shard 3 .* is shard 2 of 3"):
        open_model(first)


def strings(count):
    return struct.pack("<QcIIQ", 1, b"k", 9, 8, count)


@pytest.mark.parametrize(
    ("counts", "fields", "what"),
    [((10**6, 0), b"", "tensors"), ((0, 10**6), b"", "keys"), ((0, 1), strings(10**7), "strings")],
    ids=["tensors", "keys", "strings"],
)
def test_absurd_counts_are_refused_before_anything_is_read(
    tmp_path, peak_bytes, counts, fields, what
):
    """Zeros follow, which are valid entries."""
    (path := tmp_path / "m.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, *counts) + fields)
    os.truncate(path, 10**8)
    with pytest.raises(LocalspecError, match=f"absurd count of {what}"):
        read_header(path)
    assert peak_bytes() < 10**6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"llama", b"novel", 'unknown architecture "novel"'),
        (struct.pack("<f", 1e-5), struct.pack("<f", -1), "epsilon is -1"),
    ],
)
def test_values_that_a_dry_run_would_miss_are_refused(tiny, tmp_path, old, new, message):
    with pytest.raises(LocalspecError, match=message):
        open_model(edited(tiny, tmp_path / "m.gguf", old, new))


@posix_only
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    with pytest.raises(LocalspecError, match="pipe"):
        open_model(tmp_path / "m.gguf")
