"""The end of `localspec train`."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from localspec.plan.drafting import LOOKUP
from localspec.reporting import format_size, shell_command
from localspec.train.outcome import Outcome
from localspec.ui.terminal import plain, print_command


def show_outcome(console: Console, outcome: Outcome) -> None:
    summary = (
        f"{outcome.head}: an {outcome.kind} head of {format_size(outcome.bytes)}, after "
        f"{outcome.epochs:.1f} passes over {outcome.tokens:,} tokens "
        f"of {outcome.replies:,} replies."
    )
    console.print(plain(summary), soft_wrap=True)

    depths = [f"Guess {depth}" for depth in range(1, len(outcome.acceptance_by_depth) + 1)]
    guesses = _table(f"Right, in {outcome.held_out_replies} held-out replies", *depths)
    guesses.add_row("the head", *(f"{rate:.0%}" for rate in outcome.acceptance_by_depth))
    guesses.add_row("a bigram table", f"{outcome.bigram_acceptance:.0%}")
    guesses.add_row(LOOKUP, f"{outcome.lookup_acceptance:.0%}")
    console.print("", guesses)

    if outcome.results:
        count = outcome.results[0].prompts
        heading = f"On {count} held-out prompt{'s' * (count != 1)}"
        speeds = _table(heading, "Tokens/s", "Speed-up", "Accepted", "Tokens a step")
        for result in outcome.results:
            rate, speedup, accepted = (
                result.tokens_per_second,
                result.speedup,
                result.acceptance_rate,
            )
            speeds.add_row(
                plain(result.method),
                f"{rate:.1f}" if rate else "",
                f"{speedup:.2f}×" if speedup else "",
                "" if accepted is None else f"{accepted:.0%}",
                f"{result.tokens_per_step:.2f}",
            )
        console.print("", speeds)
    console.line()
    console.print(plain(outcome.verdict, "bold"), soft_wrap=not console.is_terminal)
    flags = [] if outcome.leads else ["--draft", outcome.head, "--draft", LOOKUP]
    print_command(console, shell_command(["localspec", "chat", outcome.target, *flags]))


def _table(first: str, *others: str) -> Table:
    columns = (Column(heading, justify="right") for heading in others)
    return Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, show_edge=False)
