"""What `fit` predicts for each RPC worker, against the buffers that llama.cpp then allocates.

    python -m benchmarks.offload [--devices 2]

The workers run on loopback, and llama.cpp takes each for a GPU. That exercises placement, but not
CUDA's or Metal's own overhead, which the predictions here leave out.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import msgspec

from localspec.models.catalog.entries import load_catalog
from localspec.models.gguf.shape import Experts
from testkit.models.skeleton import architecture_of, write_skeleton
from testkit.surroundings.devices import predicted_and_allocated, worker

CASES = {
    "llama-3.2-1b": [{}, {"kv_type": "q8_0"}, {"gpu_layers": 9}],
    "gemma-3-1b": [{}, {"gpu_layers": 9}],
    "qwen3.5-0.8b": [{}, {"gpu_layers": 9}],
    "qwen3-30b-a3b": [{}, {"gpu_layers": 20}, {"cpu_experts": 20}],
}
FEW_EXPERTS = Experts(count=8, used=4, feed_forward=768)  # to load in 4 GB


def write_model(name, folder):
    entry = load_catalog().entry(name)
    shape = msgspec.structs.replace(entry.shape, experts=entry.shape.experts and FEW_EXPERTS)
    return write_skeleton(folder / f"{name}.gguf", architecture_of(entry), shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, default=1)
    count = parser.parse_args().devices
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["LOCALSPEC_HOME"] = str(folder)
        addresses = [stack.enter_context(worker()).address for _ in range(count)]
        spread = {"rpc": ",".join(addresses), "tensor_split": ",".join("1" * count)}
        for name, cases in CASES.items():
            model = write_model(name, folder)
            for flags in cases:
                predicted, allocated = predicted_and_allocated(model, "none", **spread, **flags)
                sizes = (sum(v for k, v in allocated.items() if it in k) for it in addresses)
                errors = (
                    f"{b:,.0f} MiB, {a - b:+z.0f}" for a, b in zip(predicted, sizes, strict=True)
                )
                print(f"{name} {flags}: {'; '.join(errors)}", flush=True)


if __name__ == "__main__":
    main()
