"""Whole requests against any peer, and the costs of steps against ggml's own kernels.

    python -m benchmarks.matrix requests MODEL... --peer PATH --workload chat deep agents
    python -m benchmarks.matrix steps MODEL... --depth 128 6272 --kv-type f16 q8_0
    python -m benchmarks.matrix steps --every-type

A peer is the path of llama-server or of ik_llama.cpp's. Without one, llama-server is built.
"""

import argparse

from benchmarks.matrix import step_costs, versus_peers
from localspec.runtime.library import devices, native


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parts = parser.add_subparsers(required=True)
    for name, module in {"requests": versus_peers, "steps": step_costs}.items():
        part = parts.add_parser(name)
        part.add_argument("--kv-type", nargs="+", default=["f16"])
        part.set_defaults(compare=module.compare)
        module.add_arguments(part)
    options = parser.parse_args()
    native.start()
    print(devices.cpu().name)
    options.compare(options)


if __name__ == "__main__":
    main()
