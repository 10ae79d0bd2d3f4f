"""The state of this installation, for `localspec doctor`."""

import platform
from dataclasses import dataclass

from localspec import __version__
from localspec.errors import LocalspecError
from localspec.models.catalog import load_catalog
from localspec.plan.hardware.build_advice import Advice, advise
from localspec.plan.hardware.detect import detect
from localspec.plan.hardware.machine import Machine
from localspec.runtime import devices, native
from localspec.store.home import home


@dataclass(frozen=True)
class Checkup:
    version: str
    llama_cpp_python: str
    system: str
    backend: str
    """The one that models run on."""
    built_backends: tuple[str, ...]
    threads: int
    home: str
    machine: Machine
    problems: tuple[Advice, ...]


def check_up() -> Checkup:
    machine = detect()
    problems = [advice] if (advice := advise(machine)) else []
    try:
        load_catalog()
    except LocalspecError as error:
        problems.append(Advice(str(error)))
    return Checkup(
        version=__version__,
        llama_cpp_python=native.VERSION,
        system=f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        backend=machine.gpus[0].backend if machine.gpus else "CPU",
        built_backends=devices.backends(),
        threads=machine.threads,
        home=str(home()),
        machine=machine,
        problems=tuple(problems),
    )
