"""Machines and setups for the planner."""

from localspec.plan.candidate import find_candidate
from localspec.plan.hardware.described import describe
from localspec.plan.hardware.machine import Machine
from localspec.plan.settings import Wish
from localspec.plan.setup import preview_setup
from localspec.reporting import GIB, Reporter


def machine(*vram, unified=None, ram=None, device=None):
    """Sizes in GiB."""
    vram = [round(size * GIB) for size in vram]
    unified, ram = (size and round(size * GIB) for size in (unified, ram))
    return describe(Reporter(), vram=vram, unified=unified, ram=ram, device=device)


def cpu_with(free_bytes):
    return Machine((), free_bytes, threads=2, detected=True)


def setup_for(model, *drafts, **wish):
    wish = Wish(tuple(map(str, drafts or ["auto"])), **wish)
    return preview_setup(find_candidate(str(model), Reporter()), wish, Reporter())
