"""What the shell offers for a model's name. If nothing matches, it offers files."""

from contextlib import suppress

from localspec.errors import LocalspecError


def model_names(incomplete: str) -> list[str]:
    from localspec.models.catalog import load_catalog

    names = list[str]()
    with suppress(LocalspecError):  # A shell is no place for the message.
        names += load_catalog().entries
    return _starting(names, incomplete)


def draft_names(incomplete: str) -> list[str]:
    return [*_starting(["auto", "none", "lookup", "mtp"], incomplete), *model_names(incomplete)]


def _starting(names: list[str], incomplete: str) -> list[str]:
    return [name for name in names if name.startswith(incomplete)]
