"""The benchmark matrix: models, weight types, caches, depths and temperatures, against any peer.

    python matrix.py requests MODEL... --peer PATH --workload chat deep agents
    python matrix.py steps MODEL... --depth 128 6272 --kv-type f16 q8_0
    python matrix.py steps --every-type
    python matrix.py short MODEL...

A peer is the path of llama-server or of ik_llama.cpp's. Without one, llama-server is built.
"""

import argparse
from pathlib import Path

import llama_server
import short_replies
import step_costs
import versus_peers

from localspec.runtime.library import devices, native
from testkit.models.weight_types import WEIGHT_TYPES

BY_MODEL = {"requests": versus_peers, "short": short_replies}


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, several = parser.add_argument, {"nargs": "+"}
    add("part", choices=[*BY_MODEL, "steps"])
    add("models", nargs="*", help="for steps, also a weight type, or CATALOG-NAME@TYPE")
    add("--kv-type", **several, default=["f16"])
    add("--peer", type=Path, action="append", help="a server's program")
    add(
        "--tuned",
        type=Path,
        default=llama_server.FOLDER / "tuned.json",
        help="keeps the peers' best settings",
    )
    add("--workload", **several, choices=["chat", "deep", "agents"], default=["chat"])
    add("--temperature", **several, type=float, default=[0.0, 0.8])
    add("--questions", type=Path, help="Spec-Bench's, as JSON Lines; else the eight prompts")
    add("--sample", type=int, default=2, help="questions of each subtask")
    add("--plain", action="store_true", help="race our own plain decoding too")
    add("--every-type", action="store_true", help="a generated model for each weight type")
    add("--depth", **several, type=int, default=[step_costs.BATCH], help="multiples of 128")
    add("--rows", **several, type=int, default=[1, 2, 4, 8, 16])
    add("--rounds", type=int, default=9)
    add("--lanes", **several, choices=step_costs.LANES, default=["stock", "ours"])
    return parser.parse_args()


def main():
    options = parse()
    native.start()
    print(devices.cpu().name)
    if options.part == "steps":
        types = WEIGHT_TYPES if options.every_type else ()
        step_costs.compare([*options.models, *types], options)
        return
    if options.part != "short":
        options.peer = options.peer or [llama_server.build()]
    for model in options.models:
        BY_MODEL[options.part].compare(model, options)


if __name__ == "__main__":
    main()
