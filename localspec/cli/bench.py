"""The `localspec bench` command."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from localspec.cli import options
from localspec.cli.running import command, print_json
from localspec.config import BASE_CTX, MAX_SLOTS, LoadConfig
from localspec.errors import LocalspecError

if TYPE_CHECKING:
    from localspec.bench.report import Report

Sweep = Literal["context", "system", "template", "temperature", "length", "quant"]

_CTX_HELP = f"Hold N tokens of context. The default is {BASE_CTX}, or what fits."


@options.load_flags("parallel", "images", "mmproj", ctx_help=_CTX_HELP)
def bench(
    model: options.OptionalModel = None,
    prompts: Annotated[
        str | None,
        Option(metavar="FILE", help="Read your own prompts from a text or JSON Lines file."),
    ] = None,
    suite: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Run quick (the default), full, speed-bench or speed-bench:throughput_1k to _32k.",
        ),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Take the first N prompts of each category.")
    ] = None,
    max_tokens: Annotated[int, Option(min=2, metavar="N", help=options.MAX_TOKENS_HELP)] = 64,
    repeat: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="Run N rounds. The default is 1 to 5, to fill two minutes."
        ),
    ] = None,
    sweep: Annotated[Sweep | None, Option(case_sensitive=False, help="Vary one condition.")] = None,
    concurrency: Annotated[
        str | None,
        Option(metavar="N,N,...", help="Answer so many prompts at once, as serve --parallel does."),
    ] = None,
    quant: Annotated[
        list[str] | None,
        Option(metavar="QUANT", help="Sweep this quant or file too. Repeat for several."),
    ] = None,
    report: Annotated[
        str | None, Option(metavar="FILE", help="Write a Markdown report; - prints it.")
    ] = None,
    temperature: options.Temperature = 0.0,
    seed: Annotated[int, Option(metavar="N", help="Seed the first round with N.")] = 0,
    system: options.System = None,
    chat_template: options.ChatTemplate = None,
    reasoning: options.Reasoning = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    recalibrate: options.Recalibrate = False,
    *,
    config: LoadConfig,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Measure whether speculation pays here, and with which drafter.

    Compares plain decoding with each drafter at hand, or with those that --draft names.
    Ctrl-C reports what has been measured.

    \b
    Examples:
      localspec bench smollm2-1.7b
      localspec bench ./target.gguf --draft ./small.gguf --prompts mine.jsonl
      localspec bench --sweep temperature --report bench.md
      localspec bench --concurrency 1,2,4,8
    """
    if prompts is not None and suite is not None:
        raise typer.BadParameter("give it or --suite, not both.", param_hint="--prompts")
    if quant and sweep not in (None, "quant"):
        raise typer.BadParameter("it belongs to --sweep quant.", param_hint="--quant")
    if json and report == "-":
        raise typer.BadParameter(
            "--json takes standard output: name a file.", param_hint="--report"
        )
    sweep = "quant" if quant else sweep
    levels = [] if concurrency is None else _levels(concurrency)
    if levels and sweep:
        raise typer.BadParameter("it cannot go with a sweep.", param_hint="--concurrency")
    with command(yes=yes, verbose=verbose) as reporter:
        from localspec.bench.benchmark import Benchmark
        from localspec.bench.report import Report
        from localspec.bench.suites import choose_workload
        from localspec.drafters.request import NONE, DraftRequest
        from localspec.engine.sampling.params import Sampling
        from localspec.plan.default_pair import choose_pair
        from localspec.store.home import user_path

        destination = None if report in (None, "-") else user_path(str(report))
        if destination:
            _check_destination(destination, prompts, chat_template, model, *(draft or ()))
        template = options.read_template(chat_template)
        sampling = Sampling(temperature=temperature or 0.0, seed=seed)
        workload = choose_workload(prompts, suite, limit, reporter, for_sweep=sweep is not None)
        if system is not None:
            cases = tuple(case.with_system(system) for case in workload.cases)
            workload = replace(workload, cases=cases)

        config = config.for_text().with_flags(parallel=max(levels, default=1))
        model, drafts = choose_pair(model, draft, draft_tokens, config, reporter)
        if not draft and NONE in drafts.methods:  # A plain last chat leaves nothing to compare.
            drafts = DraftRequest(length=draft_tokens)
        benchmark = Benchmark(
            request=drafts,
            config=config,
            workload=workload,
            sampling=sampling,
            max_tokens=max_tokens,
            repeat=repeat,
            sweep=sweep,
            quants=quant or (),
            concurrency=levels,
            template=template,
            reasoning=reasoning,
            recalibrate=recalibrate,
        )
        findings = benchmark.run(model, reporter)
        _deliver(Report(findings), destination, as_json=json, as_markdown=report == "-")
        if findings.interrupted:
            raise KeyboardInterrupt


def _levels(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not set(words) <= {str(level) for level in range(1, MAX_SLOTS + 1)}:
        message = f"give numbers from 1 to {MAX_SLOTS}, such as 1,2,4,8."
        raise typer.BadParameter(message, param_hint="--concurrency")
    return sorted(set(map(int, words)))


def _check_destination(path: Path, *inputs: str | None) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise LocalspecError(
            f"Cannot write the report to {path}.", "Name a file in a folder that you can write to."
        )
    for given in (os.path.expanduser(each) for each in inputs if each):  # noqa: PTH111
        if path.exists() and os.path.exists(given) and path.samefile(given):  # noqa: PTH110
            raise LocalspecError(f"The report would replace {path}.", "Name another file.")


def _deliver(report: "Report", path: Path | None, *, as_json: bool, as_markdown: bool) -> None:
    from localspec.bench import markdown
    from localspec.ui.reports.bench import show_report
    from localspec.ui.terminal.console import make_report_console

    try:
        if as_json:
            print_json(report.to_json())
        elif as_markdown:
            print(markdown.as_markdown(report), end="", flush=True)
        else:
            show_report(make_report_console(), report)
    finally:  # Neither a closed pipe nor a full disk may cost the other copy.
        if path:
            path.write_text(markdown.as_markdown(report), encoding="utf-8", errors="replace")
