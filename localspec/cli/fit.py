"""The `localspec fit` command."""

import re
from typing import Annotated, Literal

import typer
from typer import Option

from localspec.cli import options
from localspec.cli.options import model_names
from localspec.cli.running import command, print_json
from localspec.config import LoadConfig
from localspec.reporting import GIB, MIB

DOES_NOT_FIT = 3

_SIZE = re.compile(r"(\d{1,15}(?:[.,]\d{1,2}|\.\d+)?|\.\d+) ?(?:([mgt])i?b?)?", re.IGNORECASE)
_UNITS = {"m": MIB, "g": GIB, "t": 1024 * GIB}  # Memory is sold in binary units, however spelt.
_LARGEST = 4096 * GIB

Server = Literal["llama-server", "vllm"]


def _size(text: str) -> int:
    if (size := _SIZE.fullmatch(text.strip())) is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 32, 32GB, 7.5 or 24576MiB.")
    total = round(float(size[1].replace(",", ".")) * _UNITS[(size[2] or "g").lower()])
    if not 0 < total <= _LARGEST:
        hint = f" For megabytes, write {size[1]}MiB." if total and not size[2] else ""
        raise typer.BadParameter(f"no machine has {size[1]} {size[2] or 'G'}B.{hint}")
    return total


@options.load_flags("fit")
def fit(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help=f"{options.MODEL_HELP} Without it, the catalog is ranked.",
            autocompletion=model_names,
        ),
    ] = None,
    vram: Annotated[
        list[int] | None,
        Option(parser=_size, metavar="GB", help="Plan for a GPU of this size. Repeat for several."),
    ] = None,
    unified: Annotated[
        int | None, Option(parser=_size, metavar="GB", help="Plan for a Mac with this much RAM.")
    ] = None,
    ram: Annotated[
        int | None,
        Option(parser=_size, metavar="GB", help="Plan for this much RAM, with or without a GPU."),
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help='Plan for a GPU or chip, such as "RTX 4090".')
    ] = None,
    export: Annotated[
        Server | None, Option(case_sensitive=False, help="Print the plan as that server's command.")
    ] = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    *,
    config: LoadConfig,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Say what fits in memory and how fast it would run, before any download.

    Without --vram, --unified, --ram or --device it plans for this machine.

    \b
    Examples:
      localspec fit
      localspec fit --vram 32
      localspec fit qwen3-32b:Q4_K_M --device "M1 Max" --unified 32 --ctx 16384
      localspec fit qwen3-8b --vram 24 --parallel 4 --export llama-server
    """
    if unified and (vram or ram):
        raise typer.BadParameter("it cannot go with --vram or --ram.", param_hint="--unified")
    if model is None and {each.lower() for each in draft or ()} - {"auto", "none", "lookup"}:
        raise typer.BadParameter("a particular drafter needs a MODEL.", param_hint="--draft")
    if model is None and export:
        raise typer.BadParameter("it needs a MODEL.", param_hint="--export")
    with command(yes=yes, verbose=verbose) as reporter:
        from localspec.drafters.request import DraftRequest
        from localspec.plan.fit.comparison import compare
        from localspec.plan.fit.export import export_plan
        from localspec.plan.fit.json_record import fit_record
        from localspec.plan.fit.ranking import best_with_wired_limit, rank
        from localspec.plan.hardware.choose import describe, this_machine
        from localspec.plan.messages import shortfall
        from localspec.ui.reports.fit_comparison import show_comparison
        from localspec.ui.reports.fit_ranking import show_ranking
        from localspec.ui.terminal.console import make_report_console, printable

        request = DraftRequest.parse(draft or None, draft_tokens)
        if vram or unified or ram or device:
            machine = describe(reporter, vram=vram or (), unified=unified, ram=ram, device=device)
            machine = machine.with_config(config)
        else:
            machine = this_machine(config, reporter)
        if model is None:
            ranking = rank(request, config, machine)
            if json:
                print_json(fit_record(machine, [ranked.estimate for ranked in ranking]))
            else:
                raised = best_with_wired_limit(request, config, machine)
                show_ranking(make_report_console(), machine, ranking, raised)
            return

        estimates = compare(model, request, config, machine, reporter)
        exported = export_plan(estimates[0].plan, export) if export else None
        if json:
            print_json(
                fit_record(machine, estimates)
                | ({"export": exported._asdict()} if exported else {})
            )
        elif exported:
            print(printable(exported.command), flush=True)
            for note in [shortfall(estimates[0])] * (not estimates[0].fits) + exported.notes:
                reporter.notice(note)
        else:
            show_comparison(make_report_console(), estimates)
        if not estimates[0].fits:
            raise typer.Exit(DOES_NOT_FIT)
