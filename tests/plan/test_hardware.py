"""Detection, on values that NVML, CUDA and Metal have reported on real machines."""

import ctypes
import os
import platform
import struct

import psutil
import pynvml
import pytest

from localspec.errors import LocalspecError
from localspec.plan.hardware import cards as system
from localspec.plan.hardware import detect, idle, limits
from localspec.plan.hardware.choose import describe, with_bandwidth
from localspec.plan.hardware.known import find_device, known_devices
from localspec.reporting import GIB, MIB, Reporter
from localspec.runtime.library import devices, windows
from localspec.runtime.library.devices import Device
from testkit.clients.commands import linux_only
from testkit.plans import machine
from testkit.surroundings.nvml import Card, build_nvml, bus_id


@pytest.fixture
def detected(tmp_path, monkeypatch):
    def detect_with(*usable, cards=(), ram=(64 * GIB, 50 * GIB)):
        if cards and os.name == "nt":
            pytest.skip("the stand-in for NVML is a POSIX library")
        if cards:
            monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(build_nvml(tmp_path, *cards)))
            monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr(devices, "gpus", lambda: usable)
        monkeypatch.setattr(system, "linux_cards", list)
        monkeypatch.setattr(limits, "ram", lambda: ram)
        return detect.detect.__wrapped__()

    return detect_with


def cuda(name, total_mib, free_mib, index=0, integrated=False):
    return Device("CUDA", name, integrated, total_mib * MIB, free_mib * MIB, bus_id(index))


@pytest.mark.parametrize(
    ("card", "gbps"),
    [
        (Card("NVIDIA GeForce RTX 4090", 24564, 24090), (1008, 1008)),
        (Card("NVIDIA GeForce RTX 5090", 32607, 32119), (1792, 1792)),  # used: 1 MiB
        (Card("NVIDIA GeForce RTX 5090", 32607, 30850), (1792, 1792)),  # Windows, with a display
        (Card("NVIDIA GeForce RTX 4060 Laptop GPU", 8188, 7411), (256, 256)),
        (Card("NVIDIA RTX 2000 Ada Generation Laptop GPU", 8188, 7411), (384, 384)),  # typical
    ],
)
def test_the_budget_is_what_nvml_calls_free(detected, card, gbps):
    found = detected(cuda(card.name, card.total_mib - 480, card.total_mib - 900), cards=[card])
    assert (found.budget, found.ram, found.unified) == (card.free_mib * MIB, 50 * GIB, False)
    assert found.gpus[0].bandwidth == gbps


def test_several_cards_are_told_apart_by_their_bus(detected):
    name = "GeForce GTX 1080 Ti"
    cards = [Card(name, 11178, 10403), Card(name, 11176, 3551)]
    both = detected(cuda(name, 11176, 3400, 1), cuda(name, 11178, 10250, 0), cards=cards)
    assert [gpu.free // MIB for gpu in both.gpus] == [3551, 10403]
    assert detected(cuda(name, 11176, 3400, 1), cards=cards).budget == 3551 * MIB


@pytest.mark.parametrize(
    "card",
    [
        Card("NVIDIA GB10", None, None),
        Card("NVIDIA Thor", None, None, ats=True),
        Card("Orin (nvgpu)", None, None),
        Card("NVIDIA N1X", 8128, 8000, ats=True),
    ],
)
@pytest.mark.parametrize("integrated", [True, False])
def test_a_unified_device_gets_the_free_ram(detected, card, integrated):
    device = cuda(card.name, 124609, 117596, integrated=integrated)
    found = detected(device, cards=[card], ram=(124609 * MIB, 110 * GIB))
    assert (found.unified, found.is_mac, found.budget) == (True, False, 110 * GIB)


def test_without_nvml_ggmls_figures_stand(detected):
    found = detected(Device("Vulkan", "AMD Radeon RX 7900 XTX (RADV NAVI31)", False, 24 * GIB, GIB))
    assert (found.budget, found.gpus[0].bandwidth) == (GIB, (960, 960))


# (RAM in GiB, Metal's working set in bytes, whether it was logged before macOS 26)
WORKING_SETS = [
    *[(ram, mb * 1e6, True) for ram, mb in [(8, 5726.63), (16, 11453.25), (48, 38654.71)]],
    *[(ram, mb * 1e6, True) for ram, mb in [(64, 51539.61), (192, 154618.82)]],
    *[(32, 21845.34 * MIB, True), (96, 73728 * MIB, True), (32, 25559 * MIB, False)],
    *[(ram, mb * 1e6, False) for ram, mb in [(16, 12713.12), (24, 19069.67), (48, 40200.9)]],
    *[(ram, mb * 1e6, False) for ram, mb in [(64, 55662.79), (128, 115448.73)]],
]


@pytest.mark.parametrize(("ram", "limit", "older"), WORKING_SETS)
def test_a_macs_budget_is_its_working_set(detected, ram, limit, older):
    metal = Device("Metal", "Apple M3 Max", False, round(limit), round(limit))
    found = detected(metal, ram=(ram * GIB, GIB))
    assert (found.is_mac, found.budget) == (True, round(limit))
    assert found.gpus[0].bandwidth == (300, 400)
    described = machine(unified=ram).budget
    assert described == pytest.approx(limit, rel=1e-5) if older else described < limit


def test_a_limit_that_was_raised_counts(detected):
    found = detected(
        Device("Metal", "Apple M4", False, 14000 * MIB, 14000 * MIB), ram=(16 * GIB, 0)
    )
    assert (found.budget, found.with_highest_wired_limit()) == (14000 * MIB, None)


def test_an_idle_gpu_leaves_the_cpu_and_a_command(detected, monkeypatch):
    found = detected(cards=[Card("NVIDIA GeForce RTX 4090", 24564, 24090)])
    assert (found.gpus, found.budget) == ((), 50 * GIB)
    assert idle.advise(found).command == "localspec setup"

    monkeypatch.setattr(devices, "backends", lambda: ("CUDA", "CPU"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    advice = idle.advise(found)
    assert ("CUDA_VISIBLE_DEVICES" in advice.problem, advice.command) == (True, None)


def test_a_mac_without_metal_has_an_idle_gpu(detected, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert [gpu.backend for gpu in detected().idle_gpus] == ["Metal"]


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@linux_only
def test_linux_lists_each_vendors_cards_and_tells_those_that_are_built_in(tmp_path):
    listed = [
        ("0000:c4:00.0", {"vendor": "0x1002", "mem_info_vram_total": 512 * MIB}, False),
        ("0000:03:00.0", {"vendor": "0x1002", "mem_info_vram_total": 20 * GIB}, True),
        ("0000:c5:00.0", {"vendor": "0x1002", "device": "0x1586"}, True),
        ("0000:00:02.0", {"vendor": "0x8086"}, False),
        ("0000:04:00.0", {"vendor": "0x8086"}, True),
        ("0000:01:00.0", {"vendor": "0x10de"}, True),
        ("0000:05:00.0", {"vendor": "0x1a03"}, None),  # a server's console
    ]
    for index, (bus, files, _) in enumerate(listed):
        (tmp_path / f"card{index}").mkdir()
        (tmp_path / f"card{index}/device").symlink_to(write_files(tmp_path / bus, files))
    found = system.linux_cards(tmp_path)
    assert [card.pays for card in found] == [pays for *_, pays in listed[:-1]]
    assert (found[1].memory, found[2].memory) == ((20 * GIB, 20 * GIB), None)


def test_windows_does_so_from_its_registry(monkeypatch):
    listed = [
        ("AMD Radeon RX 9070", r"PCI\VEN_1002&DEV_7550&REV_C3", 16 * GIB),
        ("Intel(R) Arc(TM) B580 Graphics", r"PCI\VEN_8086&DEV_E20B", None),
        ("Intel(R) UHD Graphics 770", r"pci\ven_8086&dev_4680", None),
        ("Microsoft Remote Display Adapter", "RdpIdd_IndirectDisplay", None),
    ]
    keys = ("DriverDesc", "MatchingDeviceId", "HardwareInformation.qwMemorySize")
    adapters = [dict(zip(keys, values, strict=True)) for values in listed]
    monkeypatch.setattr(system, "_display_adapters", lambda: adapters)
    assert [card.pays for card in system.windows_cards()] == [True, True, False]


CONTROL_GROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": 600 * MIB,
        "sys/fs/cgroup/memory.current": 500 * MIB,
        "sys/fs/cgroup/memory.stat": f"anon 1\nactive_file {100 * MIB}\ninactive_file {200 * MIB}",
        "sys/fs/cgroup/cpu.max": "150000 100000",
    },
    "version 2, limited above": {
        "proc/self/cgroup": "0::/pod/job",
        "sys/fs/cgroup/pod/job/memory.max": "max",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": 600 * MIB,
        "sys/fs/cgroup/pod/memory.current": 200 * MIB,
        "sys/fs/cgroup/pod/memory.stat": "anon 1",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000",
    },
    "version 1": {
        "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 600 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 300 * MIB,
        "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {100 * MIB}",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    },
}


@pytest.fixture
def eight_cores(tmp_path, monkeypatch):
    """The system's files are read under `tmp_path`."""
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)), raising=False)


@pytest.mark.parametrize("kind", CONTROL_GROUPS)
def test_a_containers_limits_count(tmp_path, eight_cores, kind):
    write_files(tmp_path, CONTROL_GROUPS[kind])
    assert (limits.ram(), limits.default_threads()) == ((600 * MIB, 400 * MIB), 1)


def test_no_limit_leaves_the_machines_own(tmp_path, eight_cores):
    files = CONTROL_GROUPS["version 1"] | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1}
    write_files(tmp_path, files | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63})
    assert (limits.ram()[0], limits.default_threads()) == (psutil.virtual_memory().total, 8)


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("4090", "RTX 4090"),
        ("rtx4070ti super", "RTX 4070 Ti SUPER"),
        ("NVIDIA GeForce RTX 4070", "RTX 4070"),
        ("4090 mobile", "RTX 4090 Laptop"),
        ("Intel(R) Arc(TM) B580 Graphics", "Arc B580"),
        ("m1max", "Apple M1 Max"),
        ("NVIDIA GB10", "DGX Spark"),
        ("AMD Radeon 8060S Graphics", "Ryzen AI Max+ 395"),
    ],
)
def test_a_device_is_known_however_it_is_written(name, known):
    assert find_device(name).name == known


def test_no_two_devices_share_a_name():
    assert all(find_device(device.name) is device for device in known_devices())


def test_a_device_brings_its_memory_unless_that_is_given():
    assert machine(device="RTX 4090").gpus[0].total == 24 * GIB
    assert machine(device="RTX 4060 Ti").gpus[0].total == 8 * GIB
    assert machine(16, device="RTX 4060 Ti").gpus[0].total == 16 * GIB
    assert machine(device="M1 Max", unified=64).budget == 48 * GIB
    assert machine(11, device="GTX 1080 Ti").gpus[0].name == "GTX 1080 Ti"
    with pytest.raises(LocalspecError, match="nearest name is RTX 4090"):
        machine(device="RTX 4o90")
    with pytest.raises(LocalspecError, match="--unified"):
        machine(32, device="M1 Max")


@pytest.mark.parametrize(
    ("gib", "free_mib"),
    [(16, 15849), (24, 23860), (24, 23040), (32, 30991), (32, 30850), (8, 7411)],
)
def test_a_described_card_promises_no_more_than_real_ones_had(gib, free_mib):
    """Less the plan's own overhead, since most of these were read inside a CUDA context."""
    assert free_mib - 1500 < machine(gib).budget / MIB - 768 < free_mib


def test_efficiency_cores_get_no_threads(tmp_path, monkeypatch, eight_cores):
    files = {"sys/devices/cpu_core/cpus": "0-3,6\n"}
    for cpu, siblings in {0: "0-1", 1: "0-1", 2: "2-3", 3: "2-3", 6: "6"}.items():
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/core_cpus_list"] = siblings
    write_files(tmp_path, files)
    assert limits.performance_cores() == [{0, 1}, {2, 3}, {6}]
    assert limits.default_threads() == 3
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {1, 6, 7})
    assert limits.performance_cores() == [{1}, {6}]


@pytest.mark.parametrize(("classes", "cores"), [("111100", [{0, 1}, {2, 3}]), ("000000", [])])
def test_windows_records_give_the_performance_cores(classes, cores):
    records = b"".join(
        struct.pack("<3IH5B13x", 32, 0, 256 + cpu, 0, cpu, core, 0, 0, int(kind))
        for cpu, (core, kind) in enumerate(zip((0, 0, 2, 2, 4, 5), classes, strict=True))
    )
    assert windows.performance_cores(records) == cores


def cards_of(*names, vram=()):
    found = describe(Reporter(), devices=names, vram=[size * GIB for size in vram])
    return [(gpu.name, gpu.total // GIB) for gpu in found.gpus]


def test_every_device_that_is_named_counts():
    two = [("RTX 3090", 24)] * 2
    assert cards_of("RTX 3090", "RTX 3090") == cards_of("2x RTX 3090") == cards_of("2×3090") == two
    assert cards_of("RTX 3090", vram=[24, 24]) == cards_of("2x 3090", vram=[24]) == two
    assert cards_of("4090", "3060", vram=[24, 12]) == [("RTX 4090", 24), ("RTX 3060", 12)]
    for names, vram in ((["3x 3090"], [24, 24]), (["2x M1 Max"], []), (["0x 3090"], [])):
        with pytest.raises(LocalspecError):
            cards_of(*names, vram=vram)


def test_an_unnamed_card_gets_one_typical_bandwidth_unless_it_is_given():
    (gpu,) = machine(16).gpus
    assert gpu.is_assumed and 288 < gpu.bandwidth[0] == gpu.bandwidth[1] < 960
    given = with_bandwidth(machine(16, 8), [900, 300]).gpus
    assert [(gpu.bandwidth[0], gpu.is_assumed) for gpu in given] == [(900, False), (300, False)]
    assert with_bandwidth(machine(ram=64), [200]).ram_gbps == 200
