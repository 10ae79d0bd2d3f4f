"""A server without a terminal: how it is started, and its log."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from localspec.config import KEY_VARIABLE
from localspec.errors import LocalspecError
from localspec.reporting import MIB, Reporter

MOST_LOG_BYTES, _TRIM_SECONDS = MIB, 1.0
# On Windows this gives it a hidden console of its own, which its children share.
NO_WINDOW: int = getattr(subprocess, "CREATE_NO_WINDOW", 0)


def own_command(*words: str, python: str = sys.executable) -> list[str]:
    return [python, "-P", "-m", "localspec", *words]  # -P keeps the folder off the path.


def log_file() -> Path:
    from localspec.store.home import home

    return home() / "logs" / "serve.log"


def open_log() -> IO[bytes]:
    from localspec.store.files import open_private, private_folder

    private_folder((path := log_file()).parent)
    _trim(path)
    return open_private(path, "a")


def start_detached(arguments: Sequence[str], key: str | None, reporter: Reporter) -> int:
    """Run `serve` again, pass on what it says until it is ready, and return a status."""
    open_log().close()  # Once the server is ready, nobody would hear that this fails.
    after = arguments.index("serve") + 1
    server = subprocess.Popen(
        own_command("serve", "--background", *arguments[after:]),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | ({KEY_VARIABLE: key} if key else {}),
        start_new_session=True,
        creationflags=NO_WINDOW,
    )
    assert server.stdout is not None and server.stderr is not None
    relay = threading.Thread(target=_relay, args=(server.stderr.fileno(),), daemon=True)
    try:
        relay.start()
        result = server.stdout.readline()
    except BaseException:  # Who interrupts the start wants no server.
        server.terminate()
        server.wait()
        raise
    relay.join(1)  # On Windows, the launcher of a virtual environment keeps the pipe open.
    if not result:
        if (status := server.wait()) not in (1, 2):  # With these it has said why.
            cause = f"The server ended with status {status} before it was ready."
            raise LocalspecError(cause, "Start it without --detach, and with --verbose.")
        return status
    print(result.decode().rstrip(), flush=True)
    reporter.notice(f"It runs until `localspec stop`. Its log is {log_file()}.")
    return 0


@contextmanager
def logging_output(first_line: str) -> Iterator[None]:
    """Send all that this process writes from now on to the log, which the block keeps short."""
    with open_log() as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
    with suppress(OSError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), first_line, flush=True)
    is_over, path = threading.Event(), log_file()

    def keep_short() -> None:
        while not is_over.wait(_TRIM_SECONDS):
            _trim(path)

    threading.Thread(target=keep_short, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _trim(path: Path) -> None:
    """A full log is copied and emptied, since several servers may have it open."""
    with suppress(OSError):
        if path.stat().st_size > MOST_LOG_BYTES:
            try:
                shutil.copy(path, path.with_suffix(".old.log"))
            finally:
                os.truncate(path, 0)


def _relay(pipe: int) -> None:
    while data := os.read(pipe, 2**16):
        with suppress(OSError):
            os.write(sys.stderr.fileno(), data)
