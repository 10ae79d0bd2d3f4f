"""`localspec setup`, with real pip and real builds, against an index on loopback."""

import json
import os
import platform
import re
import subprocess
import sysconfig
import venv
import zipfile
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import pytest

from localspec.errors import LocalspecError
from localspec.plan.hardware.cards import Card
from localspec.plan.hardware.probe import Runtime
from localspec.reporting import Reporter
from localspec.runtime.library import windows
from localspec.setup import installer, source
from localspec.setup.installer import Requirements, set_up
from localspec.setup.prebuilt import download_wheel, published_for
from testkit.clients.commands import linux_only
from testkit.models import upstream
from testkit.pairs import Notices
from testkit.surroundings import nvml
from testkit.surroundings.wheel_index import wheel_index, write_wheel

ROOT = Path(__file__).parents[1]
pytestmark = linux_only
BROKEN = {"llama_cpp/lib/libllama.so": b"no library"}


@dataclass
class Index:
    folder: Path
    asked: list

    def add(self, name, changes=()):
        return write_wheel(self.folder / name / "llama-cpp-python", changes)

    @property
    def visited(self):
        return list(dict.fromkeys(path.split("/")[1] for path in self.asked))


@pytest.fixture
def index(tmp_path, monkeypatch):
    """There is no compiler on the path, and nothing in the cache."""
    (tmp_path / "index").mkdir()
    with wheel_index(tmp_path / "index") as (url, asked):
        variables = {"LOCALSPEC_WHEEL_INDEX": url, "XDG_CACHE_HOME": tmp_path / "cache"}
        for name, value in (variables | {"PATH": tmp_path, "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        for name in ("CXX", "CMAKE_ARGS", "PYTHONPATH", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        yield Index(tmp_path / "index", asked)


@pytest.fixture
def bare(tmp_path):
    """Run Python in an environment that has all of our packages but llama-cpp-python."""
    folder, links = tmp_path / "env", tmp_path / "links"
    venv.create(folder, symlinks=True)
    links.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("llama_cpp"):
            (links / package.name).symlink_to(package)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (own / "borrowed.pth").write_text(f"{ROOT}\n{links}")

    def run(*arguments):
        command = [folder / "bin/python", *map(str, arguments)]
        return subprocess.run(command, input="", capture_output=True, text=True, timeout=300)

    run.packages = own
    return run


@pytest.fixture
def with_nvidia(tmp_path, monkeypatch):
    """This must come before `index`, which takes the compiler away."""
    nvml.build_nvml(tmp_path, nvml.Card("NVIDIA GeForce RTX 4090", 24564, 24090))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


@pytest.fixture
def cuda_packages(tmp_path, monkeypatch):
    """These have the names and the layout of NVIDIA's."""
    (folder := tmp_path / "nvidia").mkdir()
    for name, libraries in {
        "nvidia_cuda_runtime-13.0.1": ["libcudart.so.13", "libcudart_static.a"],
        "nvidia_cublas-13.1.1": ["libcublas.so.13", "libcublasLt.so.13", "libnvblas.so.13"],
    }.items():
        with zipfile.ZipFile(folder / f"{name}-py3-none-any.whl", "w") as wheel:
            fields = "Metadata-Version: 2.1\nName: {}\nVersion: {}\n".format(*name.split("-"))
            wheel.writestr(f"{name}.dist-info/METADATA", fields)
            wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            for library in libraries:
                wheel.writestr(f"nvidia/cu13/lib/{library}", library)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))


def test_the_first_chat_installs_a_prebuilt_runtime_and_keeps_its_output_clean(index, bare, tiny):
    index.add("cpu")
    assert bare("-m", "localspec", "fit", tiny, "--vram", 8).returncode == 0 and not index.asked
    result = bare("-m", "localspec", "chat", tiny, "-p", "Hi", "--max-tokens", 3, "--json")
    assert len(json.loads(result.stdout)["tokens"]) == 3, result.stderr
    assert "Downloading llama.cpp for CPU" in result.stderr and "source" not in result.stderr
    index.asked.clear()
    again = json.loads(bare("-m", "localspec", "setup", "--json").stdout)
    assert "CPU" in again["built_backends"] and not index.asked


def test_the_python_api_installs_it_too(index, bare, tiny):
    index.add("cpu")
    script = (
        "import sys, localspec.api as api; print(*api.load(sys.argv[1]).stream('', max_tokens=3))"
    )
    result = bare("-c", script, tiny)
    assert result.returncode == 0 and result.stdout.strip(), result.stderr


def test_a_gpu_that_no_build_sees_is_named_and_the_cpu_still_works(
    with_nvidia, cuda_packages, index, bare
):
    for name, changes in (("cu130", ()), ("vulkan", BROKEN), ("cpu", ())):
        index.add(name, changes)
    result = bare("-m", "localspec", "setup")
    assert result.returncode == 0, result.stderr
    assert index.visited == ["cu130", "cu124", "vulkan", "cpu"]
    reasons = [
        "sees no CUDA device",
        "gives no wheel",
        "does not load",
        "needs nvcc",
        "needs glslc",
    ]
    places = [result.stderr.index(it) for it in (*reasons, "RTX 4090 stays idle", "on the CPU.")]
    assert places == sorted(places)


def test_a_build_that_fails_leaves_the_one_that_works(index, bare):
    index.add("cpu")
    index.add("vulkan", BROKEN)
    assert bare("-m", "localspec", "setup").returncode == 0
    result = bare("-m", "localspec", "setup", "--backend", "vulkan")
    assert result.returncode == 1 and result.stderr.count("error: ") == 1
    assert bare("-m", "localspec", "doctor").returncode == 0

    (bare.packages / "llama_cpp/lib/libllama.so").write_bytes(b"no library")
    assert "Run `localspec setup`" in bare("-m", "localspec", "doctor").stderr
    assert bare("-m", "localspec", "setup").returncode == 0
    assert bare("-m", "localspec", "doctor").returncode == 0


def test_cudas_libraries_lie_beside_llama_cpps_and_go_with_them(
    with_nvidia, cuda_packages, index, bare
):
    """The probe is replaced here, since only a real card could pass it."""
    index.add("cu130")
    script = (
        "from localspec.setup import installer as it\n"
        "it.probe = lambda folder: it.Runtime(('CUDA',), (('CUDA', 'a card'),))\n"
        "it.set_up(it.Requirements(), it.Reporter())"
    )
    assert (result := bare("-c", script)).returncode == 0, result.stderr
    libraries = sorted(path.name for path in bare.packages.glob("llama_cpp/lib/lib[cn]*"))
    assert libraries == ["libcublas.so.13", "libcublasLt.so.13", "libcudart.so.13"]
    assert bare("-m", "pip", "uninstall", "--yes", "llama-cpp-python").returncode == 0
    assert not (bare.packages / "llama_cpp").exists()


@pytest.fixture
def foreign():
    """The CPU's library has an instruction that no processor runs, and only decoding meets it."""
    own = llama_cpp.llama_cpp._base_path
    symbols = subprocess.check_output(["nm", "-D", own / "libggml-cpu.so"], text=True)
    start = int(re.search(r"(\w+) T ggml_graph_compute\n", symbols)[1], 16)
    content = bytearray((own / "libggml-cpu.so").read_bytes())
    content[start : start + 4] = b"\x0f\x0b\0\0" if platform.machine() == "x86_64" else bytes(4)
    return {f"llama_cpp/lib/{path.name}": bytes(content) for path in own.glob("libggml-cpu*")}


def test_a_wheel_that_loads_and_cannot_decode_is_not_installed(foreign, index, bare):
    index.add("cpu", foreign)
    result = bare("-m", "localspec", "setup")
    assert result.returncode == 1 and "does not decode: it needs instructions" in result.stderr
    assert not (bare.packages / "llama_cpp").exists()


def test_an_rtx_50_gets_a_cpu_library_that_runs_and_hears_of_its_kernels(
    foreign, cuda_packages, index, bare
):
    """The real probe's answer gets a card added, since only a real one would be listed."""
    index.add("cu130", foreign)
    index.add("cpu")
    script = (
        "from localspec.setup import installer as it\n"
        "from localspec.ui.terminal.reporter import TerminalReporter\n"
        "card = it.Card('RTX 5090', 'CUDA', None, driver=13000, capability=(12, 0))\n"
        "it.find_cards, probe = lambda: [card], it.probe\n"
        "it.probe = lambda at: it.Runtime(probe(at).backends, (('CUDA', 'a card'),))\n"
        "it.set_up(it.Requirements(), TerminalReporter())"
    )
    assert (result := bare("-c", script)).returncode == 0, result.stderr
    assert index.visited == ["cu130", "cpu"] and "is for another processor" in result.stderr
    assert "no compiled kernels for the RTX 5090" in result.stderr
    assert (bare.packages / "llama_cpp/lib/libcublas.so.13").exists()
    index.asked.clear()
    assert bare("-m", "localspec", "setup").returncode == 0 and not index.asked


def test_a_damaged_wheel_gives_way_to_the_next(index, tmp_path, monkeypatch):
    wheel = index.add("vulkan")
    content = bytearray(wheel.read_bytes())
    content[len(content) // 2] ^= 1
    wheel.write_bytes(content)
    index.add("cpu")
    monkeypatch.setattr(installer, "find_cards", lambda: [Card("Intel GPU", "Vulkan", (0, 0))])
    set_up(Requirements(), notices := Notices(), tmp_path / "runtime")
    assert index.visited == ["vulkan", "cpu"] and "whl is damaged: Bad CRC" in notices.text


def test_an_old_glibc_is_named_and_not_the_network(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.34"))
    with pytest.raises(LocalspecError, match=r"glibc 2\.35, and this system has 2\.34"):
        download_wheel(published_for("CUDA", [])[0], tmp_path, Reporter())


def test_without_the_visual_cpp_runtime_nothing_is_downloaded(index, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "missing_libraries", lambda: ["vcomp140.dll"])
    with pytest.raises(LocalspecError, match=r"vcomp140\.dll is missing.*winget install"):
        set_up(Requirements(), Reporter(), tmp_path / "runtime")
    assert not index.asked


def test_the_variable_of_a_toolkit_that_is_gone_is_forgotten(tmp_path, monkeypatch):
    for folder in ("cuda/bin", "cuda/lib", "hip/bin"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "cuda"))
    monkeypatch.setenv("HIP_PATH", str(tmp_path / "hip"))
    windows.forget_missing_toolkits()
    assert ("CUDA_PATH" in os.environ, "HIP_PATH" in os.environ) == (True, False)


@pytest.mark.parametrize(
    ("driver", "capability", "names"),
    [
        (13020, (12, 0), ["cu130", "cu124"]),
        (13000, (6, 1), ["cu124"]),
        (12020, (8, 6), ["cu124"]),
        (11040, (8, 6), []),
        (12080, (5, 2), []),
    ],
)
def test_a_cuda_wheel_suits_the_driver_and_the_oldest_card(driver, capability, names):
    cards = [Card("", "CUDA", None, driver=driver, capability=it) for it in (capability, (8, 9))]
    assert [each.name for each in published_for("CUDA", cards)] == names


@pytest.mark.parametrize(
    ("card", "visited", "said"),
    [
        (Card("AMD GPU", "Vulkan", (0, 0)), ["vulkan", "rocm72", "cpu"], "AMD GPU stays idle"),
        (Card("Intel GPU", "Vulkan", (0, 0), pays=False), ["cpu"], "--backend vulkan"),
    ],
)
def test_amd_and_intel_never_end_on_the_cpu_in_silence(
    index, tmp_path, monkeypatch, card, visited, said
):
    index.add("cpu")
    monkeypatch.setattr(installer, "find_cards", lambda: [card])
    runtime = set_up(Requirements(), notices := Notices(), tmp_path / "runtime")
    assert (runtime.gpus, index.visited) == ((), visited) and said in notices.text


def test_with_no_wheel_and_no_compiler_the_error_says_what_to_install(index, tmp_path):
    with pytest.raises(LocalspecError, match=r"no C\+\+ compiler.*build-essential"):
        set_up(Requirements(), notices := Notices(), tmp_path / "runtime")
    assert "gives no wheel" in notices.text


@pytest.mark.parametrize(
    ("wanted", "is_met"),
    [
        ({}, True),
        ({"backend": "Vulkan"}, False),
        ({"rpc": True}, False),
        ({"cmake_args": "-DX=1"}, False),
    ],
)
def test_a_users_own_gpu_build_stays_unless_another_is_asked_for(wanted, is_met):
    runtime = Runtime(("ROCm", "CPU"), (("ROCm", "Radeon"),))
    assert Requirements(**{"cmake_args": ""} | wanted).are_met(runtime, has_gpu=True) == is_met


def test_the_source_is_unpacked_without_the_paths_that_windows_refuses(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_LLAMA_SOURCE", str(upstream.source_archive()))
    folder = source.unpack_source(tmp_path, Reporter())
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    # That leaves 150 of Windows' 260 characters for the folder.
    assert "vendor/llama.cpp/src/llama.cpp" in names and max(map(len, names)) <= 110
