"""The `localspec batch` command."""

import time
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from localspec.cli import options
from localspec.cli.model_flags import ModelFlags, model_flags
from localspec.cli.reply_format import ReplyFormat, SchemaFile, read_schema
from localspec.cli.running import command, print_result
from localspec.config import MAX_SLOTS
from localspec.errors import LocalspecError
from localspec.reporting import Reporter, counted
from localspec.runtime.interrupts import deferred_interrupt
from localspec.store.home import shown, user_path

if TYPE_CHECKING:
    from localspec.batch.run import BatchRun

_CTX_HELP = "Hold N tokens of context. The default is what the longest prompt needs, or what fits."
_FLAGS_OF_LIMITS = {"max_tokens": "--max-tokens", "context": "--ctx"}


@model_flags("images", "mmproj", ctx_help=_CTX_HELP)
def batch(
    model: options.Model,
    prompts: options.Prompts,
    out: Annotated[
        str,
        Option(metavar="FILE", help="Write the answers to this .jsonl file, or go on in it."),
    ],
    column: options.Column = None,
    header: options.Header = None,
    exclude: options.Exclude = None,
    limit: options.Limit = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Say what would be answered, and load nothing.")
    ] = False,
    system: options.System = None,
    schema: SchemaFile = None,
    reply_format: ReplyFormat = None,
    max_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help=f"{options.MAX_TOKENS_HELP} The default is 4096."),
    ] = None,
    parallel: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_SLOTS,
            metavar="N",
            help="Answer N at once. The default is what fits, up to 8 on a GPU and 4 on a CPU.",
        ),
    ] = None,
    *,
    flags: ModelFlags,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Answer a file of prompts, several at a time.

    The answers are JSON Lines, in order. If a run stops for any reason, the same command goes on.

    \b
    Examples:
      localspec batch smollm2-1.7b --prompts questions.txt --out answers.jsonl
      localspec batch qwen3:8b --prompts mail.csv --column Body --schema tag.json --out tags.jsonl
    """
    with command(yes=yes, verbose=verbose, needs_runtime=not dry_run) as reporter:
        from localspec.batch.answer_file import check_output
        from localspec.bench.workload import choose_workload
        from localspec.prompts.reader import Inputs

        inputs = Inputs(prompts or (), column or (), exclude or (), header)
        check_output(destination := user_path(out), inputs.paths)
        held_to = read_schema(schema, reply_format)
        workload = choose_workload(inputs, None, limit, reporter, for_sweep=False)
        workload = workload.with_system(system)
        unread = Counter(name for case in workload.cases for name in case.provenance.unread)
        for name, count in unread.items():
            reporter.notice(f"Going on without the `{name}` of {counted(count, 'prompt')}.")
        if dry_run:
            print_result(workload.to_json(), "\n".join(workload.lines()), as_json=json)
            return
        if workload.inventory:
            reporter.notice("\n".join(workload.inventory.lines()))

        from localspec.batch.run import open_batch

        # Without the flag, `parallel` is left to the planner.
        config = flags.config.with_flags(parallel=parallel)
        settings = {**flags.settings, "max_tokens": max_tokens}
        model, chosen = replace(flags, config=config, settings=settings).read(model, reporter)
        with open_batch(model, chosen, workload.cases, held_to, destination, reporter) as run:
            seconds = _answer(run, reporter) if run.asked else 0.0
        _report(run, seconds, reporter, as_json=json)


def _answer(run: "BatchRun", reporter: Reporter) -> float:
    """Return the seconds that it took."""
    started, total = time.monotonic(), len(run.answers.questions)
    with reporter.task("Answering") as advance, deferred_interrupt() as interrupted:
        for _ in run.steps():
            rate = run.tokens / max(time.monotonic() - started, 1e-3)
            reporter.detail(f"{total - run.asked + run.done:,} of {total:,}, {rate:.1f} tokens/s")
            advance(run.done / run.asked)
            if interrupted.is_set():
                break
    if run.done < run.asked:
        left = counted(run.asked - run.done, "answer")
        reporter.notice(f"Stopped with {left} to go. The same command goes on from here.")
        raise KeyboardInterrupt
    return time.monotonic() - started


def _report(run: "BatchRun", seconds: float, reporter: Reporter, *, as_json: bool) -> None:
    rows, out = list(run.answers.rows.values()), shown(run.answers.path)
    failed = [run.answers.rows[question.key] for question in run.answers.unanswered]
    cut_off = Counter(row.get("limit") for row in rows)
    for limit, flag in _FLAGS_OF_LIMITS.items():
        if cut_off[limit]:
            reporter.notice(f"{flag} cut off {counted(cut_off[limit], 'reply', 'replies')}.")
    record = {
        "out": str(run.answers.path),
        "answers": len(rows) - len(failed),
        "failed": len(failed),
        "cut_off": sum(cut_off[limit] for limit in _FLAGS_OF_LIMITS),
        "asked": run.asked,
        "slots": run.llm and run.llm.load.slots,
        "tokens": run.tokens,
        "seconds": seconds,
    }
    text = f"{out} has {counted(len(rows) - len(failed), 'answer')}."
    if run.tokens:
        text += f" This run wrote {counted(run.tokens, 'token')} in {seconds:,.1f} s."
    print_result(record, text, as_json=as_json)
    if failed:
        raise LocalspecError(
            f"{len(failed):,} of {len(rows):,} rows have an `error` and no answer. The first is "
            f"for {failed[0]['source']}: {failed[0]['error']}",
            "The next run asks only for those.",
        )
