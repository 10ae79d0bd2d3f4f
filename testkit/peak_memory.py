"""What `fit` predicts, and the growth of peak memory that a child process then measures."""

import importlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from localspec.chat.attachments import read_attachments, turn_of
from localspec.chat.session import ChatSession
from localspec.engine.request import Request
from localspec.llm.llm import LLM
from localspec.llm.options import ModelOptions
from localspec.reporting import Reporter
from localspec.sampling import Sampling
from testkit.models.vision import picture
from testkit.plans import parse_flags

DRAFT_TOKENS = 7  # A fixed length makes the draft model read the whole context too.
REPLY_TOKENS = 48
LAZY_IMPORTS = ("gguf", "localspec.plan.hardware.detect", "localspec.plan.hardware.idle")


def peak_bytes():
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, ru_maxrss starts from the parent's.
        return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def grow(target, draft, context, photo=None):
    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    before, reporter = psutil.Process().memory_info().rss, Reporter()
    flags = parse_flags(draft, "lookup", draft_tokens=DRAFT_TOKENS, ctx=context, gpu_layers=0)
    options = ModelOptions(drafts=flags[0], config=flags[1], recalibrate=True)
    with LLM.of(target, options, reporter) as llm:
        pair = llm.pair
        request = Request(sampling=Sampling(temperature=0))
        first = turn_of("Hello", read_attachments(photo, context, reporter) if photo else [])
        list(ChatSession(llm.generate, {"max_tokens": 4}, reporter).send(first))
        counting = " ".join(map(str, range(context)))
        prompt = pair.vocabulary.tokenize(counting, parse_control=False)[: context - REPLY_TOKENS]
        *_, finished = pair.engine.generate(prompt, request)
        assert len(prompt) + len(finished.tokens) == context
        return peak_bytes() - before


def predicted_and_measured(target, draft, context, with_image=False):
    """(predicted, measured), in bytes."""
    flags = ["--draft", draft, "--ctx", context, "--gpu-layers", 0, "--json"]
    fit = [sys.executable, "-m", "localspec", "fit", target, *flags]
    run = [sys.executable, "-m", __name__, target, draft, context]
    with tempfile.TemporaryDirectory() as folder:
        if with_image:
            (photo := Path(folder, "photo.jpg")).write_bytes(
                picture(size=(4000, 3000), kind="JPEG")
            )
            run.append(photo)
        plans, measured = (json.loads(subprocess.check_output(map(str, it))) for it in (fit, run))
    return plans["plans"][0]["bytes"]["total"], measured


if __name__ == "__main__":
    print(grow(*sys.argv[1:3], int(sys.argv[3]), *sys.argv[4:]))
