"""This machine's GPUs, whether or not ggml can use them, and its free memory."""

import functools
from collections.abc import Callable, Sequence

from localspec.plan.hardware import limits
from localspec.plan.hardware.cards import Card, find_cards
from localspec.plan.hardware.known import gpu_named
from localspec.plan.hardware.machine import METAL, Gpu, Machine, spare_mac_memory
from localspec.runtime.library import devices, kernels
from localspec.runtime.library.devices import Device


@functools.cache
def detect() -> Machine:
    """The result is that of the first call, which comes before anything is loaded."""
    return _machine(devices.gpus)


def detect_afresh() -> Machine:
    return _machine(lambda: [devices.describe(device.handle) for device in devices.gpus()])


def _machine(find_devices: Callable[[], Sequence[Device]]) -> Machine:
    cards = find_cards()  # First, because asking ggml takes memory on each card.
    usable, ram = find_devices(), limits.ram()
    gpus = tuple(_usable_gpu(device, cards, ram) for device in usable)
    idle = tuple(
        _gpu(card.name, card.backend, card.memory, ram) for card in cards if card.pays and not gpus
    )
    # macOS keeps little memory free, and makes room when asked.
    is_mac = any(gpu.unified and gpu.backend == METAL for gpu in gpus)
    free = max(gpus[0].free, spare_mac_memory(ram[0])) if is_mac else ram[1]
    threads, stock = limits.default_threads(), not kernels.in_use().are_ours
    return Machine(gpus, free, threads, detected=True, idle_gpus=idle, stock_kernels=stock)


def _usable_gpu(device: Device, cards: Sequence[Card], ram: tuple[int, int]) -> Gpu:
    total, available = ram
    if device.backend == METAL and device.name.startswith("Apple"):
        return _gpu(device.name, METAL, None, (total, device.free))
    card = next((card for card in cards if card.bus_id and card.bus_id == device.bus_id), None)
    if device.integrated or (card and card.memory is None) or not (card or device.total):
        free = min(available, device.free or available)
        return _gpu(device.name, device.backend, None, (total, free))
    memory = device.total, device.free
    # CUDA on Windows does not see what other programs hold. A slice of a card is not the card.
    if card and card.memory and (not device.total or device.total > card.memory[0] * 0.9):
        memory = card.memory
    return _gpu(device.name, device.backend, memory, ram)


def _gpu(name: str, backend: str, own: tuple[int, int] | None, shared: tuple[int, int]) -> Gpu:
    total, free = own or shared
    return gpu_named(name, backend, total, free, unified=own is None)
