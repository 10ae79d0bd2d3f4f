"""Starting the server at login. Stand-ins on the path take the place of the system's programs."""

import json
import os
import plistlib
import re
import stat
import subprocess
from xml.etree import ElementTree

import pytest

from localspec.setup.login_items import LaunchdAgent, WindowsTask
from localspec.store.servers import running_servers
from testkit.clients.commands import error_of, linux_only, posix_only, run, run_json
from testkit.clients.serving import Clients, wait_until
from testkit.surroundings.other_programs import place

ODD = "my \"odd\" $HOME %h <é> & 'so' \\ on"
WORDS = ["/opt/my python/python", "--run", f"/{ODD}/autostart.json"]
pytestmark = posix_only


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Return what has been called since the last look. A call fails if FAILS is in its words."""
    log = tmp_path / "calls"
    for name in ("systemctl", "launchctl", "schtasks"):
        (program := place(tmp_path / "bin" / name)).write_text(
            f'#!/bin/sh\necho "$*" >> "{log}"\n'
            'case "$*" in *"${FAILS:-never}"*) echo "No bus." >&2; exit 1; esac'
        )
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)

    def taken():
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines

    return taken


def command_of(unit):
    """Read ExecStart as systemd.service(5) describes it."""
    line = re.search(r"^ExecStart=(.*)", unit.read_text(), re.M)[1]
    assert re.fullmatch(r'":([^"%]|%%)*"( "([^"%]|%%)*")*', line)
    words = (it.replace("%%", "%").encode() for it in re.findall(r'":?(.*?)"', line))
    return [os.fsdecode(it.decode("unicode_escape").encode("latin-1")) for it in words]


@linux_only
def test_a_unit_starts_the_server_with_the_variables_and_settings(
    calls, tmp_path, monkeypatch, tiny
):
    monkeypatch.setenv("LOCALSPEC_HOME", str(home := tmp_path / ODD))
    monkeypatch.setenv("LOCALSPEC_API_KEY", "sesame")
    monkeypatch.setenv("HF_TOKEN", "unneeded")
    (tmp_path / "own.toml").write_text(f"port = 0\nalso = {json.dumps(str(tiny))}")
    unit = tmp_path / ".config" / "systemd" / "user" / "localspec.service"
    result = run_json("autostart", "--config", "own.toml", cwd=tmp_path)
    assert result == {"enabled": True, "file": str(unit)} and "sesame" not in unit.read_text()
    assert calls()[1::2] == ["--user enable localspec.service", "--user restart localspec.service"]
    start = home / "autostart.json"
    assert stat.S_IMODE(start.stat().st_mode) == 0o600 and "unneeded" not in start.read_text()

    at_login = {name: os.environ[name] for name in {"HOME", "PYTHONPATH"} & os.environ.keys()}
    with subprocess.Popen(command_of(unit), env=at_login, cwd="/") as process:
        try:
            (server,) = wait_until(running_servers)
            assert (server.pid, server.key) == (process.pid, "sesame")
            assert [it.id for it in Clients(server.url, "sesame").openai.models.list()] == ["tiny"]
            (tmp_path / "own.toml").write_text(f"port = {server.port}")
            assert "already runs" in run("autostart", "--config", tmp_path / "own.toml").stderr
            assert not any("restart" in each for each in calls())
            server.stop()
        finally:
            process.kill()
    assert process.returncode == 0  # So systemd does not start it again.
    assert server.url in (home / "logs" / "serve.log").read_text()
    assert "Removed" in run("autostart", "--remove").stdout
    assert calls() == ["--user disable --now localspec.service"]
    assert not (unit.exists() or start.exists())


@linux_only
def test_nothing_is_enabled_that_could_not_start(calls, home, tmp_path, monkeypatch):
    for text, said in (("host = '0.0.0.0'", "--no-api-key"), ("model = 'smollm2-135m'", "pull")):
        place(home / "serve.toml").write_text(text)
        assert said in error_of("autostart", env=os.environ | {"HF_HOME": str(tmp_path)})
    assert not calls()
    (home / "serve.toml").unlink()
    monkeypatch.setenv("FAILS", "--user")
    assert "failed: No bus. If this system" in error_of("autostart")
    assert not [*tmp_path.rglob("*.service"), *tmp_path.rglob("autostart.json")]


def test_a_launchd_agent_holds_the_words_as_they_are(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("FAILS", "bootout")  # as when it is not loaded
    (agent := LaunchdAgent()).install(WORDS, starts_now=True)
    assert agent.file == tmp_path / "Library" / "LaunchAgents" / "localspec.plist"
    assert plistlib.loads(agent.file.read_bytes())["ProgramArguments"] == WORDS
    assert calls()[-1] == f"bootstrap gui/{os.getuid()} {agent.file}"
    assert agent.remove() and not agent.remove()
    assert calls() == [f"bootout gui/{os.getuid()}/localspec"]


def test_a_windows_task_holds_the_words_as_windows_splits_them(calls):
    words = [r"C:\R&D <1>\pythonw.exe", "--run", r"C:\Users\Zoë's home\autostart.json"]
    (task := WindowsTask()).install(words, starts_now=True)
    action = ElementTree.parse(task.file).find(".//{*}Exec")
    assert [each.text for each in action] == [f'"{words[0]}"', f'--run "{words[2]}"']
    assert [each.split()[0] for each in calls()] == ["/Create", "/End", "/Run"]
    assert task.remove() and calls()[-1].startswith("/Delete /TN localspec-")
