"""`localspec doctor`."""

from rich.console import Console
from rich.table import Column, Table

from localspec.plan.checkup import Checkup
from localspec.reporting import format_memory
from localspec.runtime.kernels import STOCK
from localspec.ui.terminal import plain, print_command


def show_checkup(console: Console, checkup: Checkup) -> None:
    machine = checkup.machine
    kernels = "stock" if checkup.kernels == STOCK else f"localspec's, for {checkup.kernels}"
    rows = [
        ("localspec", f"{checkup.version}, on llama-cpp-python {checkup.llama_cpp_python}"),
        ("System", checkup.system),
        ("Backend", f"{checkup.backend} (built with: {', '.join(checkup.built_backends)})"),
        ("CPU kernels", f"{kernels}. {checkup.kernels_reason}"),
    ]
    for gpu in (*machine.gpus, *machine.idle_gpus):
        memory = f"{format_memory(gpu.free)} free of {format_memory(gpu.total)}"
        notes = ", unified" * gpu.unified + ", not in use" * (gpu in machine.idle_gpus)
        rows.append(("GPU", f"{gpu.name}: {memory}{notes}"))
    rows += [
        ("Threads", str(checkup.threads)),
        ("RAM", f"{format_memory(machine.ram or 0)} available"),
        ("For models", format_memory(machine.budget)),
        ("Home", checkup.home),
    ]
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, value in rows:
        table.add_row(label, plain(value))
    console.print(table)
    console.line()
    for advice in checkup.problems:
        console.print(plain(advice.problem, "yellow"))
        if advice.command:
            print_command(console, advice.command)
    if not checkup.problems:
        console.print("No problems found.")
