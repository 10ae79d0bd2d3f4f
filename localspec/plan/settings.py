"""How to load a model: what the user asked for, with the gaps filled."""

from dataclasses import dataclass

from localspec.models.local import LocalModel
from localspec.plan.hardware import default_threads
from localspec.reporting import Reporter
from localspec.runtime.layout import Placement

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class Settings:
    context: int
    kv_type: str
    placement: Placement
    threads: int


def plan_settings(
    target: LocalModel,
    reporter: Reporter,
    *,
    context: int | None = None,
    kv_type: str = "f16",
    gpu_layers: int | None = None,
    threads: int | None = None,
) -> Settings:
    if context is not None and context > target.shape.context:
        reporter.notice(
            f"{target.name} was trained for {target.shape.context:,} tokens, so that is the "
            f"context, not {context:,}."
        )
    return Settings(
        context=min(context or DEFAULT_CONTEXT, target.shape.context),
        kv_type=kv_type,
        placement=Placement(-1 if gpu_layers is None else gpu_layers),
        threads=threads or default_threads(),
    )
