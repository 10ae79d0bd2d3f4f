"""RPC workers on loopback, and what llama.cpp allocates on each device."""

import os
import re
import secrets
import subprocess
from contextlib import contextmanager

from localspec.plan.prepare import prepare
from localspec.reporting import Reporter
from localspec.runtime.library.rpc_link import KEY_VARIABLE
from localspec.selftest import memory
from testkit.clients.commands import PROGRAM
from testkit.plans import parse_flags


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
    plan = prepare(str(model), *parse_flags(*drafts, **flags), Reporter())
    return memory.predicted_and_allocated(plan)


def layer_devices(log):
    """Name the device of each layer in llama.cpp's log, with each model's output last."""
    return re.findall(r"load_tensors: layer +\d+ assigned to device (\w+)", "\n".join(log))
