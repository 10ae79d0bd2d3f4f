"""Having the system run a command at each login, as this user and without an administrator."""

import getpass
import os
import plistlib
import re
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from xml.sax.saxutils import escape

import platformdirs

from localspec.errors import LocalspecError
from localspec.reporting import shell_command
from localspec.store.files import Format, replacing
from localspec.store.home import home

START_FORMAT = Format("localspec-autostart", 1, private=True)
_NAME, _DESCRIPTION = "localspec", "localspec's server of local models"


class LoginItem(ABC):
    file: Path
    title: str
    python = sys.executable

    def install(self, words: Sequence[str], *, starts_now: bool) -> None:
        """If the system refuses a new item, no file stays behind."""
        is_new = not self.file.exists()
        with replacing(self.file) as scratch:
            scratch.write_bytes(self.definition(words))
        try:
            self._enable(starts_now)
        except LocalspecError:
            if is_new:
                with suppress(LocalspecError):
                    self.remove()
                self.file.unlink(missing_ok=True)
            raise

    def remove(self) -> bool:
        """Return whether there was one."""
        if was_there := self.file.exists():
            self._disable()
            self.file.unlink()
        return was_there

    @abstractmethod
    def definition(self, words: Sequence[str]) -> bytes: ...

    @abstractmethod
    def _enable(self, starts_now: bool) -> None: ...

    @abstractmethod
    def _disable(self) -> None: ...


class SystemdUnit(LoginItem):
    def __init__(self) -> None:
        self.file = platformdirs.user_config_path("systemd") / "user" / f"{_NAME}.service"
        self.title = f"the systemd unit {self.file}"

    def definition(self, words: Sequence[str]) -> bytes:
        """The colon keeps systemd from reading a dollar sign as a variable."""
        program, *arguments = words
        return f"""\
[Unit]
Description={_DESCRIPTION}
StartLimitIntervalSec=600
StartLimitBurst=5

[Service]
ExecStart={" ".join(map(_for_systemd, (f":{program}", *arguments)))}
Restart=on-failure
RestartSec=10

[Install]
WantedBy=default.target
""".encode()

    def _enable(self, starts_now: bool) -> None:
        _call("systemctl", "--user", "daemon-reload")
        _call("systemctl", "--user", "enable", self.file.name)
        if starts_now:
            _call("systemctl", "--user", "reset-failed", self.file.name, may_fail=True)
            _call("systemctl", "--user", "restart", self.file.name)

    def _disable(self) -> None:
        _call("systemctl", "--user", "disable", "--now", self.file.name)


class LaunchdAgent(LoginItem):
    """launchd reads the folder at each login, so the file alone enables the agent."""

    def __init__(self) -> None:
        self.file = Path.home() / "Library" / "LaunchAgents" / f"{_NAME}.plist"
        self.title, self._domain = f"the launchd agent {self.file}", f"gui/{os.getuid()}"

    def definition(self, words: Sequence[str]) -> bytes:
        return plistlib.dumps(
            {
                "Label": _NAME,
                "ProgramArguments": list(words),
                "RunAtLoad": True,
                "KeepAlive": {"SuccessfulExit": False},  # So `localspec stop` holds.
                "ThrottleInterval": 60,
                "ProcessType": "Interactive",  # Any other kind gets less of the CPU and the disk.
            }
        )

    def _enable(self, starts_now: bool) -> None:
        _call("launchctl", "enable", f"{self._domain}/{_NAME}")
        if starts_now:
            self._disable()
            _call("launchctl", "bootstrap", self._domain, str(self.file))

    def _disable(self) -> None:
        _call("launchctl", "bootout", f"{self._domain}/{_NAME}", may_fail=True)  # if not loaded


class WindowsTask(LoginItem):
    def __init__(self) -> None:
        self._name = f"{_NAME}-{getpass.getuser()}"  # All users' tasks share their names.
        self.file, self.title = home() / "autostart.xml", f"the scheduled task {self._name}"
        self.python = str(Path(sys.executable).with_name("pythonw.exe"))  # It opens no window.

    def definition(self, words: Sequence[str]) -> bytes:
        """By default a task has a low priority, and ends on a battery or after three days."""
        user = escape("\\".join(filter(None, (os.environ.get("USERDOMAIN"), getpass.getuser()))))
        return f"""\
<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <RegistrationInfo><Description>{_DESCRIPTION}</Description></RegistrationInfo>
  <Triggers><LogonTrigger><UserId>{user}</UserId></LogonTrigger></Triggers>
  <Principals>
    <Principal id="User"><UserId>{user}</UserId><LogonType>InteractiveToken</LogonType></Principal>
  </Principals>
  <Settings>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>4</Priority>
  </Settings>
  <Actions Context="User">
    <Exec>
      <Command>"{escape(words[0])}"</Command>
      <Arguments>{escape(subprocess.list2cmdline(words[1:]))}</Arguments>
    </Exec>
  </Actions>
</Task>
""".encode("utf-16")

    def _enable(self, starts_now: bool) -> None:
        _call("schtasks", "/Create", "/TN", self._name, "/XML", str(self.file), "/F")
        if starts_now:
            _call("schtasks", "/End", "/TN", self._name, may_fail=True)
            _call("schtasks", "/Run", "/TN", self._name)

    def _disable(self) -> None:
        if _call("schtasks", "/Query", "/TN", self._name, may_fail=True):
            _call("schtasks", "/End", "/TN", self._name, may_fail=True)
            _call("schtasks", "/Delete", "/TN", self._name, "/F")


def login_item() -> LoginItem:
    kinds: dict[str, Callable[[], LoginItem]] = {"darwin": LaunchdAgent, "win32": WindowsTask}
    return kinds.get(sys.platform, SystemdUnit)()


def _for_systemd(word: str) -> str:
    """All but plain ASCII is written as the bytes of its file name."""
    escaped = re.sub(rb'[^ -~]|["\\]', lambda it: b"\\x%02x" % it[0][0], os.fsencode(word))
    return f'"{escaped.decode().replace("%", "%%")}"'


def _call(*words: str, may_fail: bool = False) -> bool:
    fix = "If this system has no such service for users, run `localspec serve --detach` at login."
    try:
        result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise LocalspecError(f"There is no {words[0]} on the path.", fix) from None
    if result.returncode and not may_fail:
        said = " ".join((result.stderr or result.stdout).split()).rstrip(".")
        raise LocalspecError(f"`{shell_command(words)}` failed: {said or result.returncode}.", fix)
    return not result.returncode
