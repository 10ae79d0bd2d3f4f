"""llama.cpp's quantizer, in a child process because the call itself cannot be interrupted."""

import ctypes
import logging
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.reporting import Advance

# The types that need no importance matrix, with an upper bound on their bits a weight.
QUANT_BITS = {
    "Q2_K": 6, "Q3_K_S": 6, "Q3_K_M": 6, "Q3_K_L": 6, "IQ4_NL": 6, "IQ4_XS": 6, "Q4_0": 6,
    "Q4_1": 7, "Q4_K_S": 7, "Q4_K_M": 7, "Q5_0": 7, "Q5_1": 7, "Q5_K_S": 7, "Q5_K_M": 7,
    "Q6_K": 9, "Q8_0": 9, "F16": 16, "BF16": 16, "F32": 32,
}  # fmt: skip

_WORKING_BYTES = 128 * 2**20
_TENSOR_COUNTER = re.compile(r"\[\s*(\d+)/\s*(\d+)\]")


def quantize(source: Path, destination: Path, quant: str, advance: Advance) -> None:
    # -P keeps the working directory off the child's import path.
    command = [sys.executable, "-P", "-m", __name__, str(source), str(destination), quant]
    last_line = "no reason given"
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as child:
        assert child.stderr is not None
        try:
            for line in child.stderr:
                last_line = line.strip() or last_line
                if counter := _TENSOR_COUNTER.match(line):
                    advance(int(counter[1]) / int(counter[2]))
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise LocalspecError(
            f"Quantizing to {quant} failed: {last_line}.",
            "Check free memory and disk space, and run the command again.",
        )


def _quantize_here(source: str, destination: str, quant: str) -> int:
    import llama_cpp

    from localspec.runtime.library import native

    logging.basicConfig(level=logging.DEBUG, format="%(message)s")
    native.start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(
        llama_cpp, "LLAMA_FTYPE_ALL_F32" if quant == "F32" else f"LLAMA_FTYPE_MOSTLY_{quant}"
    )
    params.max_buf_size = _WORKING_BYTES
    status: int = llama_cpp.llama_model_quantize(
        os.fsencode(source), os.fsencode(destination), ctypes.pointer(params)
    )
    return status


def _exit_with_parent() -> None:
    """A killed parent holds no lock, so we would be writing into the files of the next run."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(_quantize_here(*sys.argv[1:]))
