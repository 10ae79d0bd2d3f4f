"""The forms that a MODEL argument takes, and what the catalog says of each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote, urlsplit

from localspec.errors import LocalspecError
from localspec.models.catalog.entries import Entry, ModelSource, load_catalog
from localspec.models.gguf.filenames import is_gguf_name, stays_inside

DEFAULT_REVISION = "main"
PATH_START = re.compile(r"[./\\~]|[A-Za-z]:[/\\]")

_REPO = r"\w[\w.-]*/\w[\w.-]*"
_HUB_HOST = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_URL_PATH = re.compile(
    rf"/(?P<repo>{_REPO})(?::(?P<quant>[^/]+))?"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/]+)(?:/(?P<inside>.+?))?)?/?"
)
_HUB_NAME = re.compile(rf"(?P<repo>{_REPO})(?:@(?P<revision>[^:]+))?(?::(?P<selector>.+))?")
_OLLAMA_TAG = re.compile(r"(?P<size>e?[\d.]+[bm](-a\d+b)?)(-instruct|-it)?(-(?P<quant>\w+))?")
_FORMS = "Give a catalog name, owner/repo[:QUANT], a huggingface.co address or a .gguf file."


@dataclass(frozen=True)
class NamedReference:
    model: str
    """This is a name of the catalog, or a repository's owner/repo."""
    selector: str | None = None
    revision: str = DEFAULT_REVISION

    def __post_init__(self) -> None:
        if not stays_inside(self.revision):  # The cache has a file of that name.
            raise LocalspecError(f'"{self.revision}" is no branch or commit.', _FORMS)

    @property
    def is_repo(self) -> bool:
        return "/" in self.model

    @property
    def name(self) -> str:
        return self.model if self.revision == DEFAULT_REVISION else f"{self.model}@{self.revision}"


def parse_name(text: str) -> NamedReference | None:
    """Return None for what has the form of a path. This does not look at the disk."""
    if "\0" in (text := text.strip()):
        raise LocalspecError("A model's name cannot hold a zero byte.", _FORMS)
    if host := _HUB_HOST.match(text):
        return _parse_url(text, "/" + text[host.end() :])
    if not text or "://" in text:
        raise LocalspecError(f'"{text}" does not name a model.', _FORMS)
    name, _, tag = text.lower().partition(":")
    if PATH_START.match(text) or is_gguf_name(name):
        return None
    if hub := _HUB_NAME.fullmatch(text):
        return NamedReference(hub["repo"], hub["selector"], hub["revision"] or DEFAULT_REVISION)
    if "/" in text or "\\" in text:
        return None
    # Ollama's names work too: qwen3:8b is qwen3-8b, and llama3.1:8b-instruct-q8_0 has a quant.
    if sized := _OLLAMA_TAG.fullmatch(tag := tag.removeprefix("latest")):
        name, tag = f"{name}-{sized['size']}", sized["quant"] or ""
    return NamedReference(load_catalog().name_for(name) or name, tag.upper() or None)


def parse_named(text: str) -> NamedReference:
    """Parse what is known to be no path."""
    reference = parse_name(text)
    assert reference is not None
    return reference


def entry_for(reference: NamedReference | None) -> Entry | None:
    if reference and reference.is_repo:
        return (load_catalog().find_repo(reference.model) or [None])[0]
    return load_catalog().entries.get(reference.name) if reference else None


def where_to_look(reference: NamedReference) -> tuple[str | None, Sequence[ModelSource]]:
    catalog = load_catalog()
    if not reference.is_repo:
        entry = catalog.entry(reference.name)
        if not entry.sources:
            cause = f"{entry.name} is one file, and has no quants to choose from."
            raise LocalspecError(cause, f"Leave out :{reference.selector}.")
        quant = entry.quant_for(reference.selector)
        return quant, entry.sources_for(quant)
    if known := catalog.find_repo(reference.model):
        entry, source = known
        # A checkpoint has no quants of its own to choose from.
        has_usual = source.format != "gguf" or entry.quant in source.gib
        return reference.selector or (entry.quant if has_usual else None), [source]
    return reference.selector, [ModelSource(reference.model)]


def _parse_url(text: str, after_host: str) -> NamedReference:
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
    return NamedReference(match["repo"], selector or None, revision)
