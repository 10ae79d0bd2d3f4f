"""The report of `localspec doctor`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.table import Column, Table

from localspec.plan.diagnostics import Diagnostics
from localspec.reporting import format_memory
from localspec.runtime.library.kernels import STOCK
from localspec.ui.terminal.console import make_report_console, plain, print_command

if TYPE_CHECKING:  # It imports the whole engine.
    from localspec.selftest.runner import CheckResult


def show_diagnostics(diagnostics: Diagnostics, results: Sequence["CheckResult"]) -> None:
    console = make_report_console()
    machine = diagnostics.machine
    kernels = "stock" if diagnostics.kernels == STOCK else f"localspec's, for {diagnostics.kernels}"
    rows = [
        ("localspec", f"{diagnostics.version}, on llama-cpp-python {diagnostics.llama_cpp_python}"),
        ("System", diagnostics.system),
        ("Backend", f"{diagnostics.backend} (built with: {', '.join(diagnostics.built_backends)})"),
        ("CPU kernels", f"{kernels}. {diagnostics.kernels_reason}"),
    ]
    for index, gpu in enumerate((*machine.gpus, *machine.idle_gpus)):
        memory = f"{format_memory(gpu.free)} free of {format_memory(gpu.total)}"
        memory = memory if gpu.total else "memory unknown"
        kind = ", unified" if gpu.unified else ""
        use = ", not in use" if gpu in machine.idle_gpus else ""
        label = f"GPU {index}" if len(machine.gpus) > 1 else "GPU"
        rows.append((label, f"{gpu.name}: {memory}{kind}{use}"))
    rows += [
        ("Threads", str(diagnostics.threads)),
        ("RAM", f"{format_memory(machine.ram or 0)} available"),
        ("For models", format_memory(machine.budget)),
    ]
    rows += [("Home", diagnostics.home)] if diagnostics.home else []
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, value in rows:
        table.add_row(label, plain(value))
    console.print(table)
    console.line()
    if results:
        table = Table.grid(Column(style="bold"), Column(), Column(overflow="fold"), padding=(0, 2))
        for result in results:
            verdict = plain("ok", "green") if result.passed else plain("FAILED", "red")
            table.add_row(result.name, verdict, plain(result.detail))
        console.print(table)
        console.line()
    if failed := sum(not result.passed for result in results):
        console.print(plain(f"{failed} of {len(results)} checks failed. Please report it.", "red"))
    for advice in diagnostics.problems:
        console.print(plain(advice.problem, "yellow"))
        if advice.command:
            print_command(console, advice.command)
    if not (diagnostics.problems or failed):
        console.print("No problems found.")
