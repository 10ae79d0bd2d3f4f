"""The `localspec train` command."""

import math
from typing import Annotated, Literal

import typer
from typer import Option

from localspec.cli import options
from localspec.cli.running import command, print_json
from localspec.config import LoadConfig

Eagle = Literal["3.1", "3"]
TrainOn = Literal["cuda", "mps", "cpu"]


@options.load_flags(
    "parallel",
    "rpc",
    "images",
    "mmproj",
    ctx_help="Hold N tokens of prompt and reply. The default suits the data.",
)
def train(
    model: options.Model,
    data: Annotated[
        str,
        Option(
            metavar="PATH",
            help="Learn from prompts in any of bench's formats, a saved chat, or a folder of "
            "chats, source files or text.",
        ),
    ],
    out: Annotated[str, Option(metavar="FILE", help="Write the head to FILE.")] = "head.gguf",
    minutes: Annotated[float, Option(metavar="N", help="Finish the whole run in N minutes.")] = 60,
    start: Annotated[
        str | None, Option("--from", metavar="HEAD", help="Fine-tune this EAGLE head.")
    ] = None,
    eagle: Annotated[
        Eagle | None,
        Option(help="Train this version. The default is 3.1, but llama-server loads only 3."),
    ] = None,
    width: Annotated[
        int | None,
        Option(min=32, metavar="N", help="Make the head N wide. The default suits the time."),
    ] = None,
    system: options.System = None,
    chat_template: options.ChatTemplate = None,
    reasoning: options.Reasoning = None,
    max_tokens: Annotated[int, Option(min=8, metavar="N", help=options.MAX_TOKENS_HELP)] = 256,
    disk: Annotated[float, Option(metavar="GB", help="Limit the cached features to this.")] = 20,
    keep: Annotated[
        bool, Option("--keep", help="Keep the features and the checkpoint, to train on later.")
    ] = False,
    train_on: Annotated[
        TrainOn | None,
        Option(case_sensitive=False, help="Train here. The default is the first that works."),
    ] = None,
    *,
    config: LoadConfig,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Train a draft head for this very model file, on your own prompts.

    The model answers the prompts, an EAGLE 3.1 head learns from its hidden states, and the
    result is measured and registered. Ctrl-C exports the best head so far, and the same command
    resumes. It needs the extra localspec[train].

    \b
    Examples:
      localspec train smollm2-360m:F16 --data prompts.jsonl --out head.gguf --minutes 60
      localspec train ./model.gguf --data ./src --out code.gguf --eagle 3
      localspec train ./model.gguf --data prompts.txt --from owner/eagle3-head
    """
    for flag, amount in (("--minutes", minutes), ("--disk", disk)):
        if not 0 < amount < math.inf:
            raise typer.BadParameter("give a number above 0.", param_hint=flag)
    if start and (eagle or width):
        raise typer.BadParameter("that head keeps its version and its width.", param_hint="--from")
    if width and width % 32:
        raise typer.BadParameter("give a multiple of 32.", param_hint="--width")
    with command(yes=yes, verbose=verbose) as reporter:
        from localspec.store.home import user_path
        from localspec.train.config import TrainConfig
        from localspec.train.run import run_training
        from localspec.ui.reports.train import show_result
        from localspec.ui.terminal.console import make_report_console

        training = TrainConfig(
            data=user_path(data),
            out=user_path(out),
            minutes=minutes,
            load=config.for_text(),
            start=start,
            with_norms=eagle != "3",
            width=width,
            system=system,
            template=options.read_template(chat_template),
            reasoning=reasoning,
            max_tokens=max_tokens,
            disk=disk * 1e9,
            keep=keep,
            train_on=train_on,
        )
        result = run_training(model, training, reporter)
        if json:
            print_json(result.to_json())
        else:
            show_result(make_report_console(), result)
        if result.interrupted:
            raise KeyboardInterrupt
