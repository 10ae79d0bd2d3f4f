"""What `fit` predicts, against the growth of peak resident memory with a full context.

    python benchmarks/memory.py smollm2-1.7b smollm2-135m --ctx 512 2048 8192

Each context runs in a process of its own, on the CPU. Growth counts from after the imports.
"""

import argparse
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import psutil

from localspec.chat.session import ChatSession
from localspec.engine.pair import Pair
from localspec.engine.request import Request, Sampling
from localspec.plan.launch import prepare
from localspec.plan.settings import Wish
from localspec.reporting import MIB, Reporter

DRAFT_TOKENS = 7  # A fixed length makes the draft model read the whole context too.
REPLY_TOKENS = 48
LAZY_IMPORTS = ("gguf", "localspec.plan.hardware.detect", "localspec.plan.hardware.build_advice")


def peak_bytes():
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, ru_maxrss starts from the parent's.
        return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def grow(target, draft, context):
    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    before, reporter = psutil.Process().memory_info().rss, Reporter()
    wish = Wish((draft, "lookup"), DRAFT_TOKENS, context, gpu_layers=0)
    with Pair(prepare(target, wish, reporter), reporter, recalibrate=True) as pair:
        request = Request(sampling=Sampling(temperature=0))
        list(ChatSession(pair, Request(max_tokens=4), reporter).send("Hello"))
        counting = " ".join(map(str, range(context)))
        prompt = pair.vocabulary.tokenize(counting, parse_control=False)[: context - REPLY_TOKENS]
        *_, finished = pair.engine.generate(prompt, request)
        assert len(prompt) + len(finished.tokens) == context
        return peak_bytes() - before


def compare(target, draft, context):
    """(predicted, measured), in bytes."""
    flags = ["--draft", draft, "--ctx", context, "--gpu-layers", 0, "--json"]
    fit = [sys.executable, "-m", "localspec", "fit", target, *flags]
    run = [sys.executable, __file__, target, draft, "--ctx", context, "--child"]
    plans, measured = (json.loads(subprocess.check_output(map(str, each))) for each in (fit, run))
    return plans["plans"][0]["bytes"]["total"], measured


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--ctx", type=int, nargs="+", default=[512, 2048, 8192])
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for context in options.ctx:
        if options.child:
            print(grow(options.target, options.draft, context))
            continue
        predicted, measured = compare(options.target, options.draft, context)
        print(
            f"| {options.target} + {options.draft} | {context:,} | {predicted / MIB:,.0f} "
            f"| {measured / MIB:,.0f} | {predicted / measured - 1:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
