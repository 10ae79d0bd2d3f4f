"""The table of running servers and their loaded models."""

import math
from collections.abc import Sequence

from rich.table import Column

from localspec.reporting import counted, format_memory, gain_text
from localspec.store.servers import ModelStatus, RunningServer, ServerStatus
from localspec.ui.terminal.console import make_report_console, plain, simple_table

_FIGURES = ("Memory", "GPU", "Context", "Busy", "Tok/s", "Accepted", "Unloads")


def show_servers(servers: Sequence[tuple[RunningServer, ServerStatus]]) -> None:
    console = make_report_console()
    if not servers:
        console.print("You have no server running. `localspec serve --detach` starts one.")
    for number, (server, status) in enumerate(servers):
        state = status.activity or ("" if status.models else "no model is loaded")
        title = " · ".join(filter(None, (server.url, f"process {server.pid}", state)))
        console.print(plain(f"\n{title}" if number else title, "bold"), soft_wrap=True)
        if status.models:
            table = simple_table(
                Column("Model", overflow="fold"),
                Column("Drafter", overflow="fold"),
                *(Column(name, justify="right", no_wrap=True) for name in _FIGURES),
                padding=0,
            )
            for model in status.models:
                table.add_row(*map(plain, _cells(model)))
            console.print(table)
        for model in status.models:
            if learning := model.learning:
                figures = learning_text(learning.replies, learning.rounds, learning.gain)
                line = f"{model.name} learns: {figures} · {learning.activity}"
                console.print(plain(line), soft_wrap=True)


def learning_text(replies: int, rounds: int, gain: float | None) -> str:
    kept = f"{counted(replies, 'reply', 'replies')} kept, {counted(rounds, 'round')} of training"
    return f"{kept}, {gain_text(gain) if gain else 'no head yet'}"


def _cells(model: ModelStatus) -> tuple[str, ...]:
    memory, on_gpus = model.memory_bytes, model.gpu_bytes
    return (
        model.name,
        " + ".join(model.drafters) or "none",
        format_memory(memory) if memory else "–",
        f"{on_gpus / memory:.0%}" if memory and on_gpus else "–",
        f"{model.context:,}",
        f"{model.busy}/{model.slots}",
        f"{model.tokens_per_second:.1f}" if model.tokens_per_second else "–",
        "–" if model.acceptance is None else f"{model.acceptance:.0%}",
        _when(model.unloads_in_seconds),
    )


def _when(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    if seconds < 1:
        return "when idle"
    unit, size = ("s", 1) if seconds <= 90 else ("min", 60) if seconds <= 5400 else ("h", 3600)
    return f"in {math.ceil(seconds / size):,} {unit}"
