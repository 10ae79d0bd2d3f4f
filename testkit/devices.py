"""RPC workers on loopback, and what llama.cpp allocates on each device."""

import os
import re
import secrets
import subprocess
from collections import Counter
from contextlib import contextmanager

from localspec.llm.pair import Pair
from localspec.plan.memory.footprint import backend_bytes
from localspec.plan.memory.sizer import BufferSizer
from localspec.plan.planner import Planner
from localspec.plan.prepare import prepare
from localspec.reporting import MIB, Reporter
from localspec.runtime import native
from localspec.runtime.rpc_link import KEY_VARIABLE
from testkit.commands import PROGRAM
from testkit.plans import parse_flags

_BUFFER = re.compile(r": +((?!CPU)\S+(?<!_Host)) +\w+ buffer size = +([\d.]+) MiB")


@contextmanager
def worker(*flags, shares_key=True):
    """Yield a running `localspec worker`, with its `address`."""
    command = [*PROGRAM, "worker", "--port", "0", "--threads", "1", *map(str, flags)]
    if shares_key:  # with the commands that follow, whatever their home folder
        os.environ.setdefault(KEY_VARIABLE, secrets.token_hex())
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            said = ""
            while not (flag := re.search(r"--rpc (\S+)\s", said)):
                line = process.stderr.readline()
                assert line, said
                said += line.decode()
            process.address, process.said = flag[1], said
            yield process
        finally:
            process.kill()


def predicted_and_allocated(model, *drafts, **flags):
    """Return the MiB of each device in use. The prediction is without the backend's allowance."""
    plan = prepare(str(model), *parse_flags(*drafts, **flags), Reporter())
    with BufferSizer() as sizer:
        footprint = Planner(sizer).footprint(plan)
    with native.captured_log() as log, Pair(plan, Reporter()):
        pass
    allocated = Counter()
    for buffer in filter(None, map(_BUFFER.search, log)):
        allocated[buffer[1]] += float(buffer[2])
    sizes = zip(footprint.by_gpu or [footprint.total], plan.machine.gpus, strict=True)
    return [(size - backend_bytes(gpu)) / MIB for size, gpu in sizes if size], allocated


def layer_devices(log):
    """Name the device of each layer in llama.cpp's log, with each model's output last."""
    return re.findall(r"load_tensors: layer +\d+ assigned to device (\w+)", "\n".join(log))
