"""The `localspec train` command."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from localspec.cli import options
from localspec.cli.model_flags import ModelFlags, model_flags
from localspec.cli.running import command, print_json
from localspec.reporting import Reporter

if TYPE_CHECKING:
    from localspec.train.config import TrainConfig

Eagle = Literal["3.1", "3"]
TrainOn = Literal["cuda", "mps", "cpu"]


@model_flags(
    *("seed", "stop", "draft", "draft_tokens", "lookup_corpus", "recalibrate", "parallel"),
    *("rpc", "images", "mmproj"),
    ctx_help="Hold N tokens of prompt and reply. The default suits the data.",
)
def train(
    model: options.Model,
    data: Annotated[
        list[str],
        Option(
            metavar="PATH",
            help="Learn from prompts or chats in any of bench's formats, a folder of those, source "
            "files or text, or - for standard input. Repeat for several.",
        ),
    ],
    column: options.Column = None,
    header: options.Header = None,
    exclude: options.Exclude = None,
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
    max_tokens: Annotated[int, Option(min=8, metavar="N", help=options.MAX_TOKENS_HELP)] = 256,
    disk: Annotated[float, Option(metavar="GB", help="Limit the cached features to this.")] = 20,
    keep: Annotated[
        bool, Option("--keep", help="Keep the features and the checkpoint, to train on later.")
    ] = False,
    restart: Annotated[
        bool, Option("--restart", help="Give up the checkpoint, and keep only the replies.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Say what would be read, and the time and disk it needs.")
    ] = False,
    train_on: Annotated[
        TrainOn | None,
        Option(case_sensitive=False, help="Train here. The default is the first that works."),
    ] = None,
    *,
    flags: ModelFlags,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Train a draft head for this very model file, on your own prompts.

    The model answers the prompts, an EAGLE 3.1 head learns from its hidden states, and the
    result is measured and registered. Ctrl-C exports the best head so far, and the same command
    resumes, even if the data has changed. It needs the extra localspec[train].

    \b
    Examples:
      localspec train smollm2-360m:F16 --data prompts.jsonl --out head.gguf --minutes 60
      localspec train ./model.gguf --data ./src --out code.gguf --eagle 3
      localspec train ./model.gguf --data . --data chats.json --exclude tests --dry-run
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
        from localspec.prompts.reader import Inputs
        from localspec.store.home import user_path
        from localspec.train.config import TrainConfig
        from localspec.train.run import run_training
        from localspec.ui.reports.train import show_result
        from localspec.ui.terminal.console import make_report_console

        config, settings = replace(flags.config, use="measurement"), {"max_tokens": max_tokens}
        flags = replace(flags, config=config, settings={**flags.settings, **settings})
        training = TrainConfig(
            data=Inputs(data, column or (), exclude or (), header),
            out=user_path(out),
            minutes=minutes,
            options=flags.read(model, reporter)[1],
            start=start,
            with_norms=eagle != "3",
            width=width,
            system=system,
            disk=disk * 1e9,
            keep=keep,
            restart=restart,
            train_on=train_on,
        )
        if dry_run:
            return _show_estimate(model, training, reporter, as_json=json)
        result = run_training(model, training, reporter)
        if json:
            print_json(result.to_json())
        else:
            show_result(make_report_console(), result)
        if result.interrupted:
            raise KeyboardInterrupt
    return None


def _show_estimate(model: str, config: "TrainConfig", reporter: Reporter, *, as_json: bool) -> None:
    from localspec.train.data.corpus import read_corpus
    from localspec.train.dry_run import estimate_run
    from localspec.train.plan import check_destination
    from localspec.ui.terminal.console import make_report_console, plain

    check_destination(config.out)
    corpus, console = read_corpus(config.data, config.system, reporter), make_report_console()
    if as_json:
        reporter.notice("\n".join(corpus.inventory.lines()))
    else:
        console.print(plain("\n".join(corpus.inventory.lines(in_full=True))), soft_wrap=True)
    corpus.check_size()
    estimate = estimate_run(model, config, corpus, reporter)
    if as_json:
        print_json(estimate.to_json() | {"read": corpus.inventory.to_json()})
    else:
        console.print(plain("\n".join(estimate.lines())), soft_wrap=True)
