"""The report of `localspec fit --list-devices`."""

from collections.abc import Sequence

from rich.console import Console

from localspec.plan.hardware.known import KnownDevice
from localspec.ui.terminal.console import simple_table


def show_devices(console: Console, devices: Sequence[KnownDevice]) -> None:
    table = simple_table("Device", "Memory, GB", "Bandwidth, GB/s")
    for device in devices:
        sizes = ", ".join(map(str, device.gib)) + ", unified" * device.unified
        table.add_row(device.name, sizes, " or ".join(f"{gbps:.0f}" for gbps in device.gbps))
    console.print(table)
    console.print("For another, give --vram or --unified, and --bandwidth.", style="dim")
