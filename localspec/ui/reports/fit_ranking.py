"""The reports of `localspec fit` without a MODEL: the known devices, and the ranked catalog."""

import math
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column

from localspec.drafters.head_spec import HeadSpec
from localspec.plan.fit.ranking import READING_SPEED, Ranked, Tier, best_of_each_family
from localspec.plan.hardware.known import KnownDevice
from localspec.plan.hardware.machine import Machine
from localspec.plan.messages import describe_devices
from localspec.plan.planner import PlanEstimate
from localspec.reporting import GIB, format_memory, format_size
from localspec.ui.reports.fit_parts import legend, machine_line, memory_bar, speed_cell, speed_note
from localspec.ui.terminal.console import make_report_console, plain, print_command, simple_table

_ROWS, _ROWS_IN_RAM = 8, 3
_IN_RAM = (Tier.NEEDS_RAM, Tier.NEEDS_MUCH_RAM)
_SMALL_CACHE, _LOOKUP_ALONE = "°", "†"
_NARROWEST_BAR, _WIDEST_BAR = 8, 24
_HEADINGS = ("Model", "Quant", "Download", "GiB", "Context", "Tools", "Thinks", "Tokens/s")


def show_devices(devices: Sequence[KnownDevice]) -> None:
    console = make_report_console()
    table = simple_table("Device", "Memory, GB", "Bandwidth, GB/s")
    for device in devices:
        sizes = ", ".join(map(str, device.gib)) + (", unified" if device.unified else "")
        table.add_row(device.name, sizes, " or ".join(f"{gbps:.0f}" for gbps in device.gbps))
    console.print(table)
    console.print("For another, give --vram or --unified, and --bandwidth.", style="dim")


def show_ranking(
    machine: Machine, ranking: Sequence[Ranked], raised: PlanEstimate | None, *, every: bool
) -> None:
    console = make_report_console()
    console.print(machine_line(machine))
    if ranking:
        shown = ranking if every else _short_list(ranking)
        _show_table(console, shown, machine.budget)
        console.print(_notes(shown, len(ranking)), style="dim")
        best = ranking[0]
        title = f"{best.entry.title or best.entry.name} (licence: {best.entry.license})"
        console.print(plain(f"\nRecommended: {title}. ", "bold"), plain(_why(ranking)), sep="")
        print_command(console, best.estimate.plan.command)
    else:
        console.print("No model of the catalog fits. `localspec fit MODEL` shows what is missing.")
    if raised and raised.wired_limit_command:
        name = raised.plan.target.name
        console.print(plain(f"{name} would fit if macOS let the GPU have more, until a restart:"))
        print_command(console, raised.wired_limit_command)


def _short_list(ranking: Sequence[Ranked]) -> list[Ranked]:
    best = best_of_each_family(ranking)
    in_ram = [ranked for ranked in best if ranked.tier in _IN_RAM][:_ROWS_IN_RAM]
    others = [ranked for ranked in best if ranked.tier not in _IN_RAM]
    return sorted(others[: _ROWS - len(in_ram)] + in_ram, key=lambda ranked: ranked.tier)


def _show_table(console: Console, shown: Sequence[Ranked], budget: int) -> None:
    rows = list(map(_row, shown))
    spare = console.width - sum(max(map(len, it)) + 1 for it in zip(_HEADINGS, *rows, strict=True))
    bar = min(_WIDEST_BAR, spare - len(_HEADINGS) - 1)
    has_bar = bar >= _NARROWEST_BAR
    table = simple_table(
        *(Column(heading, overflow="fold") for heading in _HEADINGS[:2]),
        *(Column(heading, justify="right", no_wrap=True) for heading in _HEADINGS[2:]),
        *([Column("Memory", no_wrap=True)] if has_bar else []),
        padding=(0, 1, 0, 0) if spare >= len(_HEADINGS) else 0,
    )
    for ranked, row in zip(shown, rows, strict=True):
        bars = [memory_bar(ranked.estimate.footprint, budget, bar)] if has_bar else []
        table.add_row(*map(plain, row), *bars)
    console.print(table)
    if has_bar:
        console.print(legend())


def _row(ranked: Ranked) -> tuple[str, ...]:
    estimate, entry = ranked.estimate, ranked.entry
    target, footprint, tokens = estimate.plan.target, estimate.footprint, estimate.max_context
    size = f"{footprint.total / GIB:.1f}"
    if footprint.ram:
        size += f"+{math.ceil(footprint.ram / GIB)}"
    context = f"{tokens // 1024}k" if tokens >= 1024 else str(tokens or "–")
    speeds = "→".join(speed_cell(it) for it in (estimate.plain, estimate.speculative) if it)
    return (
        target.model,
        target.quant,
        format_size(estimate.plan.download_bytes),
        size,
        context + _SMALL_CACHE if _needs_small_cache(estimate) else context,
        *("yes" if can else "–" for can in (entry.tools, entry.reasoning)),
        speeds + _LOOKUP_ALONE if ranked.lacks_drafter else speeds,
    )


def _needs_small_cache(estimate: PlanEstimate) -> bool:
    return estimate.plan.config.kv_type != "f16" and "kv_type" not in estimate.plan.config.given


def _notes(shown: Sequence[Ranked], fitting: int) -> str:
    estimates = [ranked.estimate for ranked in shown]
    contexts = {estimate.plan.config.ctx for estimate in estimates}
    limit = f"up to {max(contexts):,}" if len(contexts) > 1 else f"{max(contexts):,}"
    notes = [f"GiB is for {limit} tokens; Context is the most that fit."]
    if any(estimate.footprint.ram for estimate in estimates):
        notes.append("+N is the RAM for what runs on the CPU.")
    if any(estimate.speculative for estimate in estimates):
        notes.append("→ is with drafts.")
    if any(map(_needs_small_cache, estimates)):
        notes.append(f"{_SMALL_CACHE} needs --kv-type q8_0.")
    if any(ranked.lacks_drafter for ranked in shown):
        notes.append(f"{_LOOKUP_ALONE} needs --draft lookup.")
    notes.append(speed_note(estimates))
    if fitting > len(shown):
        notes.append(f"--all shows {fitting - len(shown)} more.")
    return " ".join(notes)


def _why(ranking: Sequence[Ranked]) -> str:
    best, estimate = ranking[0], ranking[0].estimate
    config, spare = estimate.plan.config, estimate.plan.machine.budget - estimate.footprint.total
    cache = f" in a {config.kv_type} cache" if config.kv_type != "f16" else ""
    text = f"With {config.ctx:,} tokens{cache}, it leaves {format_memory(spare)} free."
    if len(estimate.plan.machine.gpus) > 1:
        text += f" {describe_devices(estimate.settled)}"
    ablest = max((it for it in ranking if it.tier <= best.tier), key=lambda it: it.capability)
    if ablest is not best and ablest.estimate.plain.range.middle < READING_SPEED:
        text += f" {ablest.entry.name} is larger or newer, but slower than you read."
    return f"{text} {_explain_drafter(best)}"


def _explain_drafter(ranked: Ranked) -> str:
    drafters = ranked.estimate.plan.drafters
    if drafters.specs and isinstance(spec := drafters.specs[0], HeadSpec):
        return f"Its {spec.title} head, a small network, drafts tokens for it."
    if drafters.specs:
        return f"{drafters.specs[0].info.model} drafts for it."
    if not drafters.lookup:
        return "Drafting is off."
    reason = "Its own drafter has no room, so it" if ranked.lacks_drafter else "It"
    return f"{reason} drafts by lookup, from text that is already in the chat."
