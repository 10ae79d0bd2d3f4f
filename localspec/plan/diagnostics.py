"""The state of this installation, for `localspec doctor`."""

import platform
from dataclasses import dataclass, replace
from typing import Self

from localspec import __version__
from localspec.errors import LocalspecError
from localspec.models.catalog.entries import load_catalog
from localspec.plan.hardware.detect import detect
from localspec.plan.hardware.idle import Advice, advise
from localspec.plan.hardware.machine import CPU, Machine
from localspec.runtime.library import devices, kernels, native
from localspec.store.home import home
from localspec.store.privacy import without_private_detail


@dataclass(frozen=True)
class Diagnostics:
    version: str
    llama_cpp_python: str
    system: str
    backend: str
    built_backends: tuple[str, ...]
    kernels: str
    """This is the instruction set of the CPU's kernels, or "stock"."""
    kernels_reason: str
    threads: int
    home: str | None
    machine: Machine
    problems: tuple[Advice, ...]

    def for_posting(self) -> Self:
        problems = (replace(it, problem=without_private_detail(it.problem)) for it in self.problems)
        reason = without_private_detail(self.kernels_reason)
        return replace(self, home=None, kernels_reason=reason, problems=tuple(problems))


def diagnose() -> Diagnostics:
    machine = detect()
    problems = [advice] if (advice := advise(machine)) else []
    if (used := kernels.in_use()).fix:
        problems.append(Advice(f"The CPU runs on the slower stock kernels. {used.fix}"))
    try:
        load_catalog()
    except LocalspecError as error:
        problems.append(Advice(str(error)))
    return Diagnostics(
        version=__version__,
        llama_cpp_python=native.VERSION,
        system=f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        backend=machine.gpus[0].backend if machine.gpus else CPU,
        built_backends=devices.backends(),
        kernels=used.name,
        kernels_reason=used.reason,
        threads=machine.threads,
        home=str(home()),
        machine=machine,
        problems=tuple(problems),
    )
