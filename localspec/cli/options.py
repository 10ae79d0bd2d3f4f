"""Arguments and flags that several commands share."""

from enum import StrEnum
from typing import Annotated

import typer

from localspec.cli.completion import draft_names, model_names
from localspec.runtime.layout import MAX_DRAFT_TOKENS, MAX_SLOTS

MODEL_HELP = (
    "A catalog name (NAME[:QUANT]), owner/repo[:QUANT], a huggingface.co URL or a .gguf file."
)


class KvType(StrEnum):
    f16 = "f16"
    q8_0 = "q8_0"
    q4_0 = "q4_0"


class ReasoningLevel(StrEnum):
    on = "on"
    off = "off"
    low = "low"
    medium = "medium"
    high = "high"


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
System = Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")]
Temperature = Annotated[
    float, typer.Option(min=0, metavar="X", help="0 takes the likeliest token.")
]
TopK = Annotated[int, typer.Option(min=0, metavar="N", help="0 is off.")]
TopP = Annotated[float, typer.Option(min=0, max=1, metavar="X", help="1 is off.")]
MinP = Annotated[float, typer.Option(min=0, max=1, metavar="X", help="0 is off.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, metavar="N", help="Of each reply.")]
Meter = Annotated[bool, typer.Option(help="Show the live meter.")]
Parallel = Annotated[
    int,
    typer.Option(
        min=1, max=MAX_SLOTS, metavar="N", help="Replies at once, each with the whole context."
    ),
]
ChatTemplate = Annotated[
    str | None, typer.Option(metavar="FILE", help="A Jinja template in place of the model's.")
]
Reasoning = Annotated[
    ReasoningLevel | None,
    typer.Option(case_sensitive=False, help="Where the template has a switch."),
]
Fit = Annotated[bool, typer.Option(help="Check memory first, and adjust what no flag has set.")]
Draft = Annotated[
    list[str] | None,
    typer.Option(
        "--draft",
        metavar="METHOD",
        autocompletion=draft_names,
        help="auto (the default: the best known drafter plus lookup), none, lookup, mtp, or "
        "a MODEL, which may be a draft head or an EAGLE checkpoint. Repeat to combine.",
    ),
]
DraftTokens = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=MAX_DRAFT_TOKENS,
        metavar="N",
        help="Draft this many tokens a step, with the scheduler off.",
    ),
]
Recalibrate = Annotated[
    bool,
    typer.Option("--recalibrate", help="Measure costs and acceptance afresh."),
]
Context = Annotated[
    int | None,
    typer.Option(
        "--ctx",
        min=32,
        metavar="N",
        help="Tokens of context. The default is 8192, or less if the model or memory requires.",
    ),
]
Kv = Annotated[
    KvType | None,
    typer.Option(case_sensitive=False, help="The cache's number type. The default is f16."),
]
GpuLayers = Annotated[
    int | None,
    typer.Option(
        min=-1,
        max=99_999,
        metavar="N",
        help="Layers of each model to put on the GPU; -1 is all. The default is as many as fit.",
    ),
]
CpuExperts = Annotated[
    int | None,
    typer.Option(
        min=0, max=99_999, metavar="N", help="Keep the experts of the first N layers on the CPU."
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=512,
        metavar="N",
        help="The default is one for each physical core.",
    ),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Agree to any question.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show llama.cpp's log, and tracebacks.")]


def read_template(path: str | None) -> tuple[str, str] | None:
    """The (source, origin) of a --chat-template."""
    from localspec.store.home import user_path
    from localspec.store.text import read_text

    return (read_text(user_path(path)), path) if path else None
