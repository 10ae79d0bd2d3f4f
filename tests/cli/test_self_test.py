"""`localspec doctor --self-test`, on a sound llama.cpp and on one with faults put in."""

import getpass
import json

from localspec.selftest.checks import CHECKS
from testkit.clients.commands import linux_only, run

# One check meets a cache that keeps a rejected token, one a crash, and one a missing file.
FAULTS = """
import llama_cpp, pathlib, signal
from localspec.runtime.context import Slot
from localspec.selftest import checks

def with_fault(check, name, fault):
    def faulty(folder):
        sound = getattr(Slot, name)
        setattr(Slot, name, lambda *arguments: fault(sound, *arguments))
        try:
            return check(folder)
        finally:
            setattr(Slot, name, sound)
    return faulty

def keep_another(decode, slot, tokens, *rest):
    return decode(slot, [tokens[0] ^ 1, *tokens[1:]] if len(tokens) == 4 else tokens, *rest)

own = checks.CHECKS
checks.CHECKS = {
    "Wrong": with_fault(own["Draft model"], "decode", keep_another),
    "Crash": with_fault(own["MTP"], "rewind", lambda *_: signal.raise_signal(signal.SIGILL)),
    "Path": lambda folder: (pathlib.Path.home() / "private" / "missing").read_text(),
    "Lookup": own["Lookup"],
}
"""


def test_every_check_passes_and_nothing_is_stored_or_named(home, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as for a pipe on Windows
    result = run("doctor", "--self-test")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count(" ok ") == len(CHECKS) and "No problems found." in result.stdout
    assert "near-ties" not in result.stdout and "MiB allocated" in result.stdout
    assert "Home" not in result.stdout and not home.exists()


@linux_only
def test_each_fault_fails_its_own_check_alone(sitecustomize):
    sitecustomize.write_text(FAULTS)
    result = run("doctor", "--self-test", "--json")
    checks = {each["name"]: each for each in json.loads(result.stdout)["checks"]}
    assert [each["passed"] for each in checks.values()] == [False, False, False, True]
    assert "instructions that this processor lacks" in checks["Crash"]["detail"]
    assert result.returncode == 1 and "missing" in checks["Path"]["detail"]
    assert not any(word in result.stdout for word in ("private", getpass.getuser(), "/tmp"))
