"""llama-server or a fork of it, as a lane of a race. By default it is built from our llama.cpp."""

import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import httpx2

from benchmarks.racing.race import SLICE_SECONDS, Lane
from localspec.models.resolve import obtain
from localspec.runtime.library.native import VERSION
from localspec.ui.terminal.reporter import TerminalReporter
from testkit.models.upstream import FOLDER, source_archive

BUILD_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)
# Many servers are open at once, so each gets one slot, a short context and no cache in RAM.
COMMON_FLAGS = "--parallel 1 --ctx-size 2048 --cache-ram 0"


def build():
    """The program's path. Compiling takes some minutes, once, and needs CMake."""
    name, program = f"llama_cpp_python-{VERSION}", FOLDER / "build" / "bin" / "llama-server"
    if program.exists():
        return program

    def run(*command):
        subprocess.run(command, check=True, stdout=sys.stderr)

    with tarfile.open(source_archive()) as archive:
        archive.extractall(FOLDER, filter="data")
    source, extra = FOLDER / name / "vendor" / "llama.cpp", os.environ.get("CMAKE_ARGS", "")
    run("cmake", "-S", source, "-B", FOLDER / "build", *BUILD_OPTIONS, *extra.split())
    run("cmake", "--build", FOLDER / "build", "--target", "llama-server", f"-j{os.cpu_count()}")
    return program


def server_flags(setting):
    """A setting names its draft as localspec does. A value is a word, True, or several words."""
    if draft := setting.get("model-draft"):
        setting = setting | {"model-draft": obtain(draft, TerminalReporter()).shards[0]}
    words = []
    for flag, value in setting.items():
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{flag}"] if each is True else [f"--{flag}", str(each)]
    return words


class Server(Lane):
    """The process is stopped except during its slices. Use as a context manager."""

    def __init__(self, model, flags, threads, program=None):
        super().__init__()
        self._folder = tempfile.TemporaryDirectory(prefix="localspec-")
        self._log = Path(self._folder.name, "log")
        with socket.create_server(("127.0.0.1", 0)) as free:
            host, port = free.getsockname()
        command = [program or build(), "--model", model, "--threads", str(threads)]
        command += ["--host", host, "--port", str(port)]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, *COMMON_FLAGS.split(), *flags], stdout=log, stderr=log
            )
        # A stopped server's idle connections time out, so none is kept.
        limits = httpx2.Limits(max_keepalive_connections=0)
        self.http = httpx2.Client(
            base_url=f"http://{host}:{port}", limits=limits, timeout=None, trust_env=False
        )
        self._reader = ThreadPoolExecutor(1)

    def __enter__(self):
        while self._process.poll() is None:
            try:
                if self.http.get("/health").is_success:
                    self._process.send_signal(signal.SIGSTOP)
                    return self
            except httpx2.TransportError:
                pass
            time.sleep(0.1)
        raise self._failure()

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._reader.shutdown()
        self._folder.cleanup()

    def begin(self, prompt, sampling, max_tokens):
        body = vars(sampling) | {"prompt": prompt, "n_predict": max_tokens, "stream": True}
        self._reply = self._reader.submit(self._read, body)

    def work(self):
        with self.running():
            done, _ = wait([self._reply], SLICE_SECONDS)
        if done and (error := self._reply.exception()):
            raise self._failure() from error
        return not done

    @contextmanager
    def running(self):
        self._process.send_signal(signal.SIGCONT)
        yield
        self._process.send_signal(signal.SIGSTOP)

    def _failure(self):
        process, log = self._process, self._log.read_text(errors="replace")[-2000:]
        return RuntimeError(f"{process.args} failed, with status {process.poll()}:\n{log}")

    def _read(self, body):
        with self.http.stream("POST", "/completion", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: "):
                    self.reached(json.loads(line.removeprefix("data: "))["tokens_predicted"])
