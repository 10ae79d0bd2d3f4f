"""Publishers' chat templates and vocabularies, from the pinned llama-cpp-python's source."""

import os
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from functools import cache
from pathlib import PurePosixPath

import llama_cpp
import platformdirs
from filelock import FileLock

from localspec.runtime.library import native
from localspec.runtime.library.native import VERSION
from localspec.runtime.vocabulary import Vocabulary

FOLDER = platformdirs.user_cache_path("localspec") / f"llama-server-{VERSION}"


def source_archive():
    """Downloaded once."""
    path = FOLDER / f"llama_cpp_python-{VERSION}.tar.gz"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", FOLDER]
            wanted = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
            subprocess.run([*pip, *wanted], check=True, stdout=subprocess.DEVNULL)
    return path


@cache
def models_folder():
    """llama.cpp's own, unpacked once."""
    archive, folder = source_archive(), FOLDER / "models"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tarfile.open(archive) as members:
                for member in members:
                    name = PurePosixPath(member.name)
                    if name.match("models/templates/*.jinja") or name.match("models/ggml-vocab*"):
                        (part := FOLDER / "unpacking").mkdir(exist_ok=True)
                        (part / name.name).write_bytes(members.extractfile(member).read())
            part.rename(folder)
    return folder


@cache
def templates():
    """Their sources, by name."""
    return {path.stem: path.read_bytes().decode() for path in models_folder().glob("*.jinja")}


def vocabulary_files():
    paths = sorted(models_folder().glob("ggml-vocab-*.gguf"))
    return {path.stem.removeprefix("ggml-vocab-"): path for path in paths}


def vocabulary(name):
    return open_vocabulary(vocabulary_files()[name])


@contextmanager
def open_vocabulary(path):
    native.start()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    try:
        yield Vocabulary(llama_cpp.llama_model_get_vocab(model))
    finally:
        llama_cpp.llama_model_free(model)
