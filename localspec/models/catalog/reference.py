"""The forms that a MODEL argument takes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar
from urllib.parse import parse_qs, unquote, urlsplit

from localspec.errors import LocalspecError
from localspec.models.catalog.entries import load_catalog
from localspec.models.gguf.filenames import is_gguf_name, stays_inside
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


def parse_reference(text: str) -> Reference:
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
    reference = parse_reference(text)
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
