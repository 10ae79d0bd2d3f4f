"""localspec fit"""

import re
from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer
from typer import Option

from localspec.cli import options
from localspec.cli.completion import model_names
from localspec.cli.running import command, print_json
from localspec.reporting import GIB, MIB

DOES_NOT_FIT = 3

_SIZE = re.compile(r"(\d{1,15}(?:[.,]\d{1,2}|\.\d+)?|\.\d+) ?(?:([mgt])i?b?)?", re.IGNORECASE)
_UNITS = {"m": MIB, "g": GIB, "t": 1024 * GIB}  # Memory is sold in binary units, however spelt.
_LARGEST = 4096 * GIB


class Server(StrEnum):
    llama_server = "llama-server"
    vllm = "vllm"


def _size(text: str) -> int:
    if (size := _SIZE.fullmatch(text.strip())) is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 32, 32GB, 7.5 or 24576MiB.")
    total = round(float(size[1].replace(",", ".")) * _UNITS[(size[2] or "g").lower()])
    if not 0 < total <= _LARGEST:
        hint = f" For megabytes, write {size[1]}MiB." if total and not size[2] else ""
        raise typer.BadParameter(f"no machine has {size[1]} {size[2] or 'G'}B.{hint}")
    return total


def fit(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help=f"{options.MODEL_HELP} Without it, ranks the catalog.",
            autocompletion=model_names,
        ),
    ] = None,
    vram: Annotated[
        list[int] | None,
        Option(parser=_size, metavar="GB", help="A GPU's memory. Repeat for several GPUs."),
    ] = None,
    unified: Annotated[
        int | None, Option(parser=_size, metavar="GB", help="A Mac's whole RAM.")
    ] = None,
    ram: Annotated[
        int | None,
        Option(parser=_size, metavar="GB", help="The RAM beside a GPU, or of a machine with none."),
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help='A GPU or chip, such as "RTX 4090" or "M1 Max".')
    ] = None,
    parallel: options.Parallel = 1,
    export: Annotated[
        Server | None,
        Option(case_sensitive=False, help="Print the plan as that server's command."),
    ] = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    ctx: options.Context = None,
    kv_type: options.Kv = None,
    gpu_layers: options.GpuLayers = None,
    cpu_experts: options.CpuExperts = None,
    threads: options.Threads = None,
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
        from localspec.plan.comparison import compare
        from localspec.plan.export import export_setup
        from localspec.plan.fit_record import fit_record
        from localspec.plan.hardware.choose import choose_machine
        from localspec.plan.planner import Planner
        from localspec.plan.ranking import best_with_wired_limit, rank
        from localspec.plan.settings import Wish
        from localspec.plan.verdicts import shortfall
        from localspec.ui.comparison_table import show_comparison
        from localspec.ui.ranking_table import show_ranking
        from localspec.ui.terminal import make_report_console, printable

        drafts = tuple(draft or Wish.drafts)
        wish = Wish(drafts, draft_tokens, ctx, kv_type, gpu_layers, cpu_experts, threads)
        wish = replace(wish, slots=parallel)
        machine = choose_machine(wish, reporter, vram or (), unified, ram, device)
        if model is None:
            planner = Planner(machine)
            ranking = rank(planner, wish)
            if json:
                print_json(fit_record(machine, [ranked.plan for ranked in ranking]))
            else:
                raised = best_with_wired_limit(planner, wish)
                show_ranking(make_report_console(), machine, ranking, raised)
            return

        plans = compare(model, wish, machine, reporter)
        exported = export_setup(plans[0].setup, export) if export else None
        if json:
            print_json(
                fit_record(machine, plans) | ({"export": exported._asdict()} if exported else {})
            )
        elif exported:
            print(printable(exported.command), flush=True)
            for note in [shortfall(plans[0], machine)] * (not plans[0].fits) + exported.notes:
                reporter.notice(note)
        else:
            show_comparison(make_report_console(), machine, plans)
        if not plans[0].fits:
            raise typer.Exit(DOES_NOT_FIT)
