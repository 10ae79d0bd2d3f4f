"""What `fit` predicts for offloaded models, against the buffers that llama.cpp then allocates.

    python -m benchmarks.offload LLAMA_CPP

LLAMA_CPP is vendor/llama.cpp in llama-cpp-python's source distribution. Its RPC backend is compiled
and served on loopback, and llama.cpp takes each server for a GPU. That exercises placement, but not
CUDA's or Metal's own overhead, which the predictions here leave out. Needs Linux.
"""

import argparse
import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import llama_cpp
import msgspec

from localspec.llm.pair import Pair
from localspec.models.catalog.entries import load_catalog
from localspec.models.gguf.shape import Experts
from localspec.plan.fit.comparison import compare
from localspec.plan.hardware.detect import detect
from localspec.plan.memory.footprint import GPU_BYTES
from localspec.plan.prepare import prepare
from localspec.reporting import MIB, Reporter
from localspec.runtime import native
from testkit.plans import parse_flags
from testkit.skeleton import architecture_of, write_skeleton

CASES = {
    "llama-3.2-1b": [{}, {"kv_type": "q8_0"}, {"gpu_layers": 9}],
    "gemma-3-1b": [{}, {"gpu_layers": 9}],
    "qwen3.5-0.8b": [{}, {"gpu_layers": 9}],
    "qwen3-30b-a3b": [{}, {"gpu_layers": 20}, {"cpu_experts": 20}],
}
FEW_EXPERTS = Experts(count=8, used=4, feed_forward=768)  # to load in 4 GB
BUFFER_LINE = re.compile(r": +(RPC\S+) +\w+ buffer size = +([\d.]+) MiB")

BIND = """
import ctypes, llama_cpp
ggml, rpc = llama_cpp.llama_cpp._lib, ctypes.CDLL({library!r})
ggml.ggml_backend_dev_get.restype = rpc.ggml_backend_rpc_add_server.restype = ctypes.c_void_p
"""
SERVE = """
cpu, one = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(0))), ctypes.c_size_t(1)
rpc.ggml_backend_rpc_start_server(b"127.0.0.1:{port}", None, one, one, ctypes.byref(cpu))
"""
REGISTER = """
ggml.ggml_backend_register(ctypes.c_void_p(rpc.ggml_backend_rpc_add_server(b"127.0.0.1:{port}")))
"""


def compile_backend(source, folder):
    ggml, ours = source / "ggml", Path(llama_cpp.__file__).with_name("lib")
    files = [ggml / f"src/ggml-rpc/{name}.cpp" for name in ("ggml-rpc", "log", "transport")]
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{ggml}/include", f"-I{ggml}/src", f"-L{ours}"]
    subprocess.check_call(["c++", *flags, *files, "-lggml-base", "-o", folder / "rpc.so"])
    return str(folder / "rpc.so")


def serve(bind, stack):
    """Start a server, and give its port once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen([sys.executable, "-c", bind + SERVE.format(port=port)], **quiet)
    stack.enter_context(server)
    stack.callback(server.kill)
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return port
        time.sleep(0.1)
    sys.exit("The RPC server did not start. Is the source that of the installed version?")


def write_model(name, folder):
    entry = load_catalog().entry(name)
    shape = msgspec.structs.replace(entry.shape, experts=entry.shape.experts and FEW_EXPERTS)
    return str(write_skeleton(folder / f"{name}.gguf", architecture_of(entry), shape))


def predicted_and_allocated(model, flags):
    """In MiB on each device. The devices are equal, so the fullest one counts."""
    machine, reporter = detect(), Reporter()
    total = compare(model, *flags, machine, reporter)[0].footprint.total
    with native.captured_log() as log, Pair(prepare(model, *flags, reporter), reporter) as pair:
        pair.engine.target.decode([5, 6, 7], 1)
    allocated = Counter()
    for buffer in filter(None, map(BUFFER_LINE.search, log)):
        allocated[buffer[1]] += float(buffer[2])
    return (total / len(machine.gpus) - GPU_BYTES) / MIB, max(allocated.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, metavar="LLAMA_CPP")
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bind = BIND.format(library=compile_backend(options.source, folder))
        ports = [serve(bind, stack) for _ in range(options.devices)]
        # The dry run's process must see the devices too.
        start_up = folder / "sitecustomize.py"
        start_up.write_text(bind + "".join(REGISTER.format(port=port) for port in ports))
        os.environ.update(PYTHONPATH=str(folder), LOCALSPEC_HOME=str(folder))
        runpy.run_path(str(start_up))
        for name, cases in CASES.items():
            model = write_model(name, folder)
            for flags in cases:
                predicted, allocated = predicted_and_allocated(model, parse_flags("none", **flags))
                error = f"{predicted - allocated:+z.0f} MiB, {predicted / allocated - 1:+z.1%}"
                print(f"{name} {flags}: {allocated:,.0f} MiB allocated; {error}", flush=True)


if __name__ == "__main__":
    main()
