"""Trying builds of llama.cpp, the best first, and installing the first that decodes on the GPU."""

import importlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from localspec.errors import InstructionsError, LocalspecError
from localspec.plan.hardware.cards import Card, find_cards
from localspec.plan.hardware.machine import CPU, CUDA, METAL, ROCM, RPC, VULKAN
from localspec.plan.hardware.probe import Runtime, probe
from localspec.reporting import Reporter
from localspec.runtime.library import windows
from localspec.runtime.library.installation import PACKAGE, is_installed
from localspec.setup.archive import cache_folder
from localspec.setup.pip import PipError, run_pip
from localspec.setup.prebuilt import (
    NEWEST_COMPILED,
    Prebuilt,
    add_libraries,
    download_wheel,
    opened,
    published_for,
    replace_cpu_library,
)
from localspec.setup.source import compile_wheel
from localspec.store.files import exclusive

_LIBRARIES = Path("llama_cpp", "lib")
_ON_EVERY_BUILD = {CPU, METAL, RPC, "BLAS"}


@dataclass(frozen=True)
class Requirements:
    backend: str | None = None
    """None takes the best that works with this machine's GPU, and the CPU if none does."""
    rpc: bool = False
    from_source: bool = False
    cmake_args: str = field(default_factory=lambda: os.environ.get("CMAKE_ARGS", "").strip())

    @property
    def may_be_prebuilt(self) -> bool:
        """No published wheel has the RPC backend."""
        return not (self.rpc or self.from_source or self.cmake_args)

    def are_met(self, runtime: Runtime, *, has_gpu: bool) -> bool:
        if self.from_source or self.cmake_args or (self.rpc and RPC not in runtime.backends):
            return False
        if not runtime.reads_images:
            return False
        if self.backend == CPU:
            return set(runtime.backends) <= _ON_EVERY_BUILD
        in_use = [backend for backend, _ in runtime.gpus]
        return self.backend in in_use if self.backend else bool(in_use) or not has_gpu


class _NoDeviceError(LocalspecError):
    """The build is sound, so another for the same backend would see nothing either."""


def set_up(wanted: Requirements, reporter: Reporter, folder: Path | None = None) -> Runtime:
    """Install into this environment, or into `folder`. An old build stays until a new one works."""
    cards = find_cards()
    with exclusive(cache_folder() / "setup.lock", reporter, work="setting up llama.cpp"):
        runtime = present(folder)
        if not (runtime and wanted.are_met(runtime, has_gpu=any(card.pays for card in cards))):
            runtime = _install_best(wanted, cards, runtime, reporter, folder)
    if not runtime.gpus and wanted.backend != CPU:
        for card in cards:
            _explain_idle(card, reporter)
    return runtime


def present(folder: Path | None = None) -> Runtime | None:
    """Return None unless the pinned version is there, and decodes."""
    with suppress(LocalspecError):
        if folder.exists() if folder else is_installed():
            return probe(folder)
    return None


def _install_best(
    wanted: Requirements,
    cards: Sequence[Card],
    old: Runtime | None,
    reporter: Reporter,
    folder: Path | None,
) -> Runtime:
    if wanted.may_be_prebuilt and (missing := windows.missing_libraries()):
        raise LocalspecError(
            f"llama.cpp needs the Visual C++ runtime, and {missing[0]} is missing.",
            "Run `winget install Microsoft.VCRedist.2015+.x64`, and then this command again.",
        )
    blind, failure = set[str](), None
    for backend, prebuilt in _candidates(wanted, cards):
        if backend in blind:
            continue
        if failure:
            reporter.notice(str(failure))
        if old and backend == CPU and wanted.are_met(old, has_gpu=False):
            return old
        try:
            with tempfile.TemporaryDirectory(dir=cache_folder()) as work:
                runtime = _install(backend, prebuilt, wanted, Path(work), reporter, folder)
            if prebuilt and backend == CUDA:
                _explain_missing_kernels(cards, reporter)
            return runtime
        except LocalspecError as error:
            kind = f"prebuilt llama.cpp ({prebuilt.name})" if prebuilt else "llama.cpp from source"
            failure = LocalspecError(f"No {kind} works here. {error.cause}", error.fix)
            if isinstance(error, _NoDeviceError):
                blind.add(backend)
    assert failure is not None
    raise failure


def _candidates(
    wanted: Requirements, cards: Sequence[Card]
) -> Iterator[tuple[str, Prebuilt | None]]:
    """Yield each backend with a published wheel, or with None for a build from source."""
    groups = [[wanted.backend or CPU]]  # Without a backend, the user's CMAKE_ARGS choose one.
    if not (wanted.backend or wanted.cmake_args):
        backends = {card.backend for card in cards if card.pays}
        backends |= {VULKAN} if CUDA in backends else set()
        backends |= {ROCM for card in cards if card.pays and "AMD" in card.name}
        groups.insert(0, [each for each in (METAL, CUDA, VULKAN, ROCM) if each in backends])
    for group in groups:
        for backend in group if wanted.may_be_prebuilt else ():
            yield from ((backend, each) for each in published_for(backend, cards))
        yield from ((backend, None) for backend in group)


def _install(
    backend: str,
    prebuilt: Prebuilt | None,
    wanted: Requirements,
    work: Path,
    reporter: Reporter,
    folder: Path | None,
) -> Runtime:
    if prebuilt:
        wheel = download_wheel(prebuilt, work, reporter)
    else:
        wheel = compile_wheel(backend, wanted.cmake_args, work, reporter)
    trial = work / "trial"
    with opened(wheel) as members:  # The other folders hold second copies.
        members.extractall(trial, [n for n in members.namelist() if n.startswith("llama_cpp")])
    libraries = (
        add_libraries(prebuilt, trial / _LIBRARIES, work / "cuda", reporter) if prebuilt else []
    )
    try:
        try:
            runtime = _try(trial, reporter)
        except InstructionsError:
            if not prebuilt or backend == CPU:
                raise
            reporter.notice("Its CPU library is for another processor, and so is replaced.")
            libraries += replace_cpu_library(trial, work / "cpu", reporter)
            runtime = _try(trial, reporter)
    except LocalspecError as error:
        raise LocalspecError(error.cause, "See docs/install.md for what it needs.") from None
    if backend != CPU and not runtime.gpus:
        kind = _NoDeviceError if backend in runtime.backends else LocalspecError
        raise kind(f"It sees no {backend} device.", "Install or update the GPU's driver.")
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
        shutil.move(trial, folder)
    else:
        _into_environment(wheel, trial, libraries, reporter)
    return runtime


def _try(trial: Path, reporter: Reporter) -> Runtime:
    with reporter.task("Trying it on a small model"):
        return probe(trial)


def _into_environment(
    wheel: Path, trial: Path, libraries: Sequence[Path], reporter: Reporter
) -> None:
    """The `libraries` were added to the wheel's files in `trial`, or replaced some of them."""
    try:
        run_pip(["install", "--force-reinstall", "--no-index", wheel], "Installing it", reporter)
    except PipError as error:
        fix = "Stop any running localspec, and use an environment that you may write to."
        raise LocalspecError(f"pip cannot install it: {error}.", fix) from None
    importlib.invalidate_caches()
    if libraries:
        installed = metadata.distribution(PACKAGE)
        record = next(file for file in installed.files or () if file.name == "RECORD")
        # pip removes what this lists, when it replaces the package.
        with Path(record.locate()).open("a", encoding="utf-8") as listing:
            for library in libraries:
                place = library.relative_to(trial).as_posix()
                print(f"{place},,", file=listing, flush=True)
                (destination := Path(str(installed.locate_file(place)))).parent.mkdir(exist_ok=True)
                shutil.move(library, destination)


def _explain_missing_kernels(cards: Sequence[Card], reporter: Reporter) -> None:
    for card in (card for card in cards if card.capability[0] > NEWEST_COMPILED):
        reporter.notice(
            f"This build has no compiled kernels for the {card.name}. The driver compiles them, "
            "which can hold up the first use of a model for a minute, and FP4 weights prefill more "
            "slowly. To avoid both, install the CUDA Toolkit and run:",
            command="localspec setup --from-source",
        )


def _explain_idle(card: Card, reporter: Reporter) -> None:
    if card.pays:
        cause = f"The {card.name} stays idle, and models will run on the CPU, far more slowly."
        reporter.notice(
            f"{cause} Mend what is named above, and then run:", command="localspec setup"
        )
    else:
        cause = f"The built-in {card.name} stays idle, since it is seldom faster than the CPU."
        reporter.notice(f"{cause} To try it:", command="localspec setup --backend vulkan")
