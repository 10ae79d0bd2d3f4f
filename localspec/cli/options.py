"""Arguments and flags that several commands share."""

import re
from contextlib import suppress
from typing import Annotated

import typer

from localspec.errors import LocalspecError
from localspec.reporting import GIB, MIB

MODEL_HELP = (
    "Give a name from `localspec list` (NAME[:QUANT]), owner/repo[:QUANT], a huggingface.co URL or "
    "a .gguf file."
)
MAX_TOKENS_HELP = "End each reply after N tokens."
_SIZE = re.compile(r"(\d{1,15}(?:[.,]\d{1,2}|\.\d+)?|\.\d+) ?(?:([mgt])i?b?)?", re.IGNORECASE)
_UNITS = {"m": MIB, "g": GIB, "t": 1024 * GIB}  # Memory is sold in binary units, however spelt.
_LARGEST = 4096 * GIB


def model_names() -> list[str]:
    from localspec.models.catalog.entries import load_catalog
    from localspec.models.names import DOWNLOADED, Library

    names = list[str]()
    with suppress(LocalspecError):  # A shell is no place for the message.
        names += load_catalog().entries
        names += (it.name for it in Library().models if it.origin != DOWNLOADED and not it.entry)
    return names


def draft_names() -> list[str]:
    from localspec.drafters.request import METHODS

    return [*METHODS, *model_names()]


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help=MODEL_HELP, show_default=False, autocompletion=model_names
    ),
]
OptionalModel = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help=f"{MODEL_HELP} The default is the last one.",
        autocompletion=model_names,
    ),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="Set the system message.")]
Meter = Annotated[bool, typer.Option(help="Show the live meter.")]
Learn = Annotated[
    bool,
    typer.Option(
        help="Keep your replies, and train a head on them while idle. It needs PyTorch.",
    ),
]
Draft = Annotated[
    list[str] | None,
    typer.Option(
        "--draft",
        metavar="METHOD",
        autocompletion=draft_names,
        help="Draft with auto (the default: the best known drafter plus lookup), none, lookup, "
        "mtp, or a MODEL, which may be a head or an EAGLE checkpoint. Repeat to combine.",
    ),
]
Prompts = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        help="Read your own prompts or chats from text, CSV, JSON, a folder, or - for standard "
        "input. Repeat for several.",
    ),
]
Limit = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Take the first N prompts of each category.")
]
Column = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Take the prompts from this column or JSON key, by its name or its number.",
    ),
]
Header = Annotated[
    bool | None,
    typer.Option(
        help="Say whether a table's first row is a header, where the table does not show it.",
        show_default=False,
    ),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN",
        help="Leave out this path, or what this line of a .gitignore would. Repeat for several.",
    ),
]
Port = Annotated[
    int,
    typer.Option(
        min=0, max=65535, metavar="N", help="Listen on this port, or on a free one with 0."
    ),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Agree to any question.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show llama.cpp's log, and tracebacks.")]


def memory_size(text: str) -> int:
    if (size := _SIZE.fullmatch(text.strip())) is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 32, 32GB, 7.5 or 24576MiB.")
    total = round(float(size[1].replace(",", ".")) * _UNITS[(size[2] or "g").lower()])
    if not 0 < total <= _LARGEST:
        hint = f" For megabytes, write {size[1]}MiB." if total and not size[2] else ""
        raise typer.BadParameter(f"no machine has {size[1]} {size[2] or 'G'}B.{hint}")
    return total
