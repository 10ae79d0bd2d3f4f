"""Running the checks in a child process, so that a crash fails only one of them."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from localspec.errors import explained
from localspec.reporting import Reporter
from localspec.runtime.dry_run import deadline
from localspec.runtime.library.aborts import why_it_ended
from localspec.selftest.checks import CheckError, checks_here
from localspec.store.privacy import without_private_detail

_SECONDS = 600  # for one check, during which a driver may compile its kernels


class CheckResult(msgspec.Struct):
    name: str
    passed: bool
    detail: str


def run_checks(reporter: Reporter) -> list[CheckResult]:
    """Nothing is stored, and no result names a folder or a user."""
    names, results = list(checks_here()), list[CheckResult]()
    with (
        tempfile.TemporaryDirectory(prefix="localspec-", ignore_cleanup_errors=True) as folder,
        reporter.task("Trying generated models") as advance,
    ):
        while len(results) < len(names):
            for result in _from_a_child(names[len(results) :], Path(folder)):
                result.detail = without_private_detail(result.detail)
                results.append(result)
                advance(len(results) / len(names))
    return results


def _from_a_child(names: Sequence[str], folder: Path) -> Iterator[CheckResult]:
    own = {"LOCALSPEC_HOME": str(folder / "home"), "GGML_NO_BACKTRACE": "1"}
    command, left = [sys.executable, "-P", "-m", __name__, str(folder), *names], list(names)
    with (
        (folder / "log").open("w+", errors="replace") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | own,
        ) as child,
    ):
        try:
            for line in child.stdout or ():
                if line.startswith(b'{"name":'):  # A backend may print too.
                    del left[0]
                    yield msgspec.json.decode(line, type=CheckResult)
        except BaseException:
            child.kill()
            raise
        if left:
            status = child.wait()
            log.seek(0)
            reason = why_it_ended(status, log.read().strip().rpartition("\n")[2])
            yield CheckResult(left[0], False, f"llama.cpp crashed: {reason}.")


def _run_here(name: str, folder: Path) -> CheckResult:
    try:
        with deadline(_SECONDS, "it hangs"):
            return CheckResult(name, True, checks_here()[name](Path(tempfile.mkdtemp(dir=folder))))
    except CheckError as error:
        return CheckResult(name, False, f"{str(error)[0].upper()}{str(error)[1:].rstrip('.')}.")
    except Exception as error:
        return CheckResult(name, False, explained(error).cause)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        result = msgspec.json.encode(_run_here(each, Path(sys.argv[1])))
        os.write(sys.stdout.fileno(), b"\n" + result + b"\n")
