"""The forms that a MODEL argument takes."""

import functools
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from localspec.errors import LocalspecError
from localspec.models.catalog.entries import Entry, load_catalog
from localspec.models.gguf.filenames import is_gguf_name, quant_spellings, stays_inside
from localspec.models.gguf.header import read_header
from localspec.models.library.installed import installed_models
from localspec.models.library.ollama import OllamaModel, ollama_models
from localspec.models.library.other_programs import FoundFile, files_of_others
from localspec.store.home import user_path

DEFAULT_REVISION = "main"

_REPO = r"\w[\w.-]*/\w[\w.-]*"
_HUB_HOST = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_URL_PATH = re.compile(
    rf"/(?P<repo>{_REPO})(?::(?P<quant>[^/]+))?"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/]+)(?:/(?P<inside>.+?))?)?/?"
)
_HUB_NAME = re.compile(rf"(?P<repo>{_REPO})(?:@(?P<revision>[^:]+))?(?::(?P<selector>.+))?")
_OLLAMA_TAG = re.compile(r"(?P<size>e?[\d.]+[bm](-a\d+b)?)(-instruct|-it)?(-(?P<quant>\w+))?")
_PATH_START = re.compile(r"[./\\~]|[A-Za-z]:[/\\]")
_FORMS = "Give a catalog name, owner/repo[:QUANT], a huggingface.co address or a .gguf file."


@dataclass(frozen=True)
class CatalogReference:
    name: str
    selector: str | None = None
    revision: ClassVar[str] = DEFAULT_REVISION


@dataclass(frozen=True)
class HubReference:
    repo: str
    selector: str | None = None
    revision: str = DEFAULT_REVISION

    def __post_init__(self) -> None:
        if not stays_inside(self.revision):  # The cache has a file of that name.
            raise LocalspecError(f'"{self.revision}" is no branch or commit.', _FORMS)

    @property
    def name(self) -> str:
        return self.repo if self.revision == DEFAULT_REVISION else f"{self.repo}@{self.revision}"


NamedReference = CatalogReference | HubReference
Reference = NamedReference | Path


class NamedFile(NamedTuple):
    """This is a file that localspec did not fetch, and that a MODEL names without its path."""

    path: Path
    entry: Entry | None = None
    ollama: OllamaModel | None = None

    @property
    def reference(self) -> str | None:
        """A file that goes by its own name is known by its path, since another may share that."""
        return self.entry.name if self.entry else self.ollama.name if self.ollama else None


def parse_reference(text: str) -> Reference:
    return named.path if (named := named_file(text)) else _parse(text)


def named_file(text: str, found: Iterable[FoundFile] | None = None) -> NamedFile | None:
    """A preset comes first, then what localspec fetched, then Ollama's model, then a download.

    What other programs have is looked for, unless it has been `found` already.
    """
    parsed, text = _parse(text), text.strip()
    if isinstance(parsed, Path) and (_PATH_START.match(text) or os.path.lexists(parsed)):
        return None
    entries = load_catalog().entries if isinstance(parsed, CatalogReference) else {}
    bare = parsed.name if isinstance(parsed, CatalogReference) and not parsed.selector else None
    if (entry := entries.get(bare or "")) and entry.path:
        return NamedFile(Path(entry.path), entry)
    if text.lower() in entries:
        return None
    if (ollama := next(ollama_models(text), None)) and not _has_better(parsed, ollama):
        return NamedFile(ollama.path, ollama=ollama)
    if bare and not entry:
        files = (file for file in found or files_of_others() if file.name.lower() == text.lower())
        return next((NamedFile(file.path) for file in files), None)
    return None


def could_be_a_file(text: str) -> bool:
    """Say whether a text with spaces, which no other MODEL has, is meant as a file."""
    if _PATH_START.match(text) or is_gguf_name(text.strip()) or os.path.lexists(user_path(text)):
        return True
    return any(file.name.lower() == text.strip().lower() for file in files_of_others())


def _has_better(parsed: Reference, ollama: OllamaModel) -> bool:
    """Say whether localspec has the model itself, or must fetch a build that llama.cpp runs."""
    if isinstance(parsed, Path):
        return False
    quants = quant_spellings(parsed.selector) if parsed.selector else None
    for model in installed_models():
        is_named = model.name.lower() == parsed.name.lower()
        if is_named and model.complete and (not quants or model.selector.upper() in quants):
            return True
    return parsed.name in load_catalog().entries and _needs_ollamas_engine(ollama.path)


@functools.cache
def _needs_ollamas_engine(path: Path) -> bool:
    """It puts a vision tower into the model's own file, and has its own form of gpt-oss."""
    with suppress(LocalspecError):
        header = read_header(path)
        has_tower = any(tensor.name.startswith(("v.", "mm.")) for tensor in header.tensors)
        return has_tower or header.architecture == "gptoss"
    return False


def _parse(text: str) -> Reference:
    text = text.strip()
    if "\0" in text:
        raise LocalspecError("A model's name cannot hold a zero byte.", _FORMS)
    if host := _HUB_HOST.match(text):
        return _parse_url(text, "/" + text[host.end() :])
    if not text or "://" in text:
        raise LocalspecError(f'"{text}" does not name a model.', _FORMS)
    path = user_path(text)
    if path.is_file() or _PATH_START.match(text):
        return path
    name, _, quant = text.partition(":")
    if is_gguf_name(name):
        return path
    if hub := _HUB_NAME.fullmatch(text):
        return HubReference(hub["repo"], hub["selector"], hub["revision"] or DEFAULT_REVISION)
    if "/" in text or "\\" in text:
        return path
    return _in_catalog(name.lower(), quant.lower().removeprefix("latest"))


def _in_catalog(name: str, tag: str) -> CatalogReference:
    """Ollama's names work too: qwen3:8b is qwen3-8b, and llama3.1:8b-instruct-q8_0 has a quant."""
    if sized := _OLLAMA_TAG.fullmatch(tag):
        name, tag = f"{name}-{sized['size']}", sized["quant"] or ""
    return CatalogReference(load_catalog().name_for(name) or name, tag.upper() or None)


def parse_named(text: str) -> NamedReference:
    """Parse the name of a model that is known not to be on disk, and so is no path."""
    reference = _parse(text)
    assert not isinstance(reference, Path)
    return reference


def _parse_url(text: str, after_host: str) -> HubReference:
    url = urlsplit(after_host)
    match = _URL_PATH.fullmatch(url.path)
    if match is None:
        raise LocalspecError(
            f"{text} is not the address of a model or of one of its files.", _FORMS
        )
    # The Hub's file viewer names the file in the query. A folder is named after its quant.
    viewed = parse_qs(url.query).get("show_file_info", [""])[0]
    selector = viewed or unquote(match["inside"] or match["quant"] or "")
    revision = unquote(match["revision"] or DEFAULT_REVISION)
    return HubReference(match["repo"], selector or None, revision)
