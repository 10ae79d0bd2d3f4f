"""Arguments and flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, get_args, get_type_hints

import typer

from localspec.config import LoadConfig
from localspec.engine.sampling.params import Sampling
from localspec.errors import LocalspecError
from localspec.pipeline.efforts import ReasoningLevel
from localspec.reporting import GIB, MIB
from localspec.runtime.layout import MAX_DRAFT_TOKENS

_Command = Callable[..., None]
_NEVER_PLANNED = ("parallel", "fit")  # Any other setting is None until the user gives it.
MODEL_HELP = (
    "Give a name from `localspec list` (NAME[:QUANT]), owner/repo[:QUANT], a huggingface.co URL or "
    "a .gguf file."
)
MAX_TOKENS_HELP = "End each reply after N tokens."
_SIZE = re.compile(r"(\d{1,15}(?:[.,]\d{1,2}|\.\d+)?|\.\d+) ?(?:([mgt])i?b?)?", re.IGNORECASE)
_UNITS = {"m": MIB, "g": GIB, "t": 1024 * GIB}  # Memory is sold in binary units, however spelt.
_LARGEST = 4096 * GIB


def model_names(incomplete: str) -> list[str]:
    from localspec.models.catalog.entries import load_catalog
    from localspec.models.names import DOWNLOADED, Library

    names = list[str]()
    with suppress(LocalspecError):  # A shell is no place for the message.
        names += load_catalog().entries
        names += (it.name for it in Library().models if it.origin != DOWNLOADED and not it.entry)
    return _starting(names, incomplete)


def draft_names(incomplete: str) -> list[str]:
    from localspec.drafters.request import METHODS

    return [*_starting(list(METHODS), incomplete), *model_names(incomplete)]


def _starting(names: list[str], incomplete: str) -> list[str]:
    return [name for name in names if name.startswith(incomplete)]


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
Temperature = Annotated[
    float | None, typer.Option(min=0, metavar="X", help="Sample at this temperature. 0 is greedy.")
]
TopK = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="Keep the N likeliest tokens. 0 is off.")
]
TopP = Annotated[
    float | None,
    typer.Option(min=0, max=1, metavar="X", help="Keep tokens up to this total probability."),
]
MinP = Annotated[
    float | None,
    typer.Option(min=0, max=1, metavar="X", help="Drop tokens under X times the likeliest."),
]
MaxTokens = Annotated[int | None, typer.Option(min=1, metavar="N", help=MAX_TOKENS_HELP)]
Meter = Annotated[bool, typer.Option(help="Show the live meter.")]
ChatTemplate = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Use this Jinja template in place of the model's."),
]
Reasoning = Annotated[
    ReasoningLevel | None,
    typer.Option(case_sensitive=False, help="Set reasoning, if the template has a switch for it."),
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
DraftTokens = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=MAX_DRAFT_TOKENS,
        metavar="N",
        help="Fix the draft length at N. By default it is chosen at each step.",
    ),
]
LookupCorpus = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH", help="Let lookup draft from this folder or file. Repeat for several."
    ),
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
Recalibrate = Annotated[
    bool, typer.Option("--recalibrate", help="Measure costs and acceptance afresh.")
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


def read_template(path: str | None) -> tuple[str, str] | None:
    from localspec.store.home import user_path
    from localspec.store.text import read_text

    return (read_text(file := user_path(path)), file.name) if path else None


def given_sampling(**flags: Any) -> dict[str, Any]:
    """Check them now, rather than after a model has loaded."""
    given = {name: value for name, value in flags.items() if value is not None}
    Sampling(**given)
    return given


def load_flags(*omitted: str, ctx_help: str | None = None) -> Callable[[_Command], _Command]:
    """Give a command the flags of `LoadConfig` in place of its `config` parameter."""
    hints = get_type_hints(LoadConfig, include_extras=True)
    flags = [
        flag
        for name, hint in hints.items()
        if name not in omitted and (flag := _flag(name, hint, ctx_help if name == "ctx" else None))
    ]

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def with_config(**arguments: object) -> None:
            given = {flag.name: arguments.pop(flag.name) for flag in flags}
            given |= {
                name: ",".join(it) or None for name, it in given.items() if isinstance(it, list)
            }
            command(config=LoadConfig().with_flags(**given), **arguments)

        own = list(inspect.signature(command).parameters.values())
        at = [parameter.name for parameter in own].index("config")
        own[at : at + 1] = flags
        # Typer reads these two.
        with_config.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
        with_config.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
        return with_config

    return decorate


def _flag(name: str, hint: Any, description: str | None) -> inspect.Parameter | None:
    described = [each for each in (hint, *get_args(hint)) if hasattr(each, "__metadata__")]
    if not described:
        return None
    kind, meta = get_args(described[0])
    kind = list[str] if (meta.extra or {}).get("repeats") else kind
    option = typer.Option(
        min=meta.ge,
        max=meta.le,
        metavar="N" if kind is int else "|".join(meta.examples or ()) or None,
        parser=functools.partial(_matching, meta) if meta.pattern else None,
        case_sensitive=False,
        help=description or meta.description,
    )
    default = getattr(LoadConfig, name) if name in _NEVER_PLANNED else None
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _matching(meta: Any, text: str) -> str:
    if not (tidy := "".join(text.lower().split())) or not re.match(meta.pattern, tidy):
        raise typer.BadParameter(f"{text!r} is not of the form {' or '.join(meta.examples)}.")
    return tidy
