"""Machines and plans for the planner."""

from localspec.config import LoadConfig
from localspec.drafters.request import DraftRequest
from localspec.drafters.resolve import DraftAccess, resolve_drafters
from localspec.models.info import find_model_info
from localspec.plan.hardware.choose import describe
from localspec.plan.hardware.machine import Machine
from localspec.plan.load_plan import LoadPlan
from localspec.reporting import GIB, Reporter


def machine(*vram, unified=None, ram=None, device=None):
    """Sizes in GiB."""
    vram = [round(size * GIB) for size in vram]
    unified, ram = (size and round(size * GIB) for size in (unified, ram))
    devices = [device] if device else []
    return describe(Reporter(), vram=vram, unified=unified, ram=ram, devices=devices)


def cpu_with(free_bytes):
    return Machine((), free_bytes, threads=2, detected=True)


def parse_flags(*drafts, draft_tokens=None, **flags):
    """Return the request and the load settings that these --draft values and flags stand for."""
    request = DraftRequest.parse(list(map(str, drafts)) or None, draft_tokens)
    return request, LoadConfig().with_flags(**flags)


def plan_for(on, model, *drafts, **flags):
    request, config = parse_flags(*drafts, **flags)
    target = find_model_info(str(model), Reporter())
    drafters = resolve_drafters(target, request, DraftAccess.HEADERS, Reporter())
    return LoadPlan.of(target, drafters, config, on)
