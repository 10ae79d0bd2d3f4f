"""Running localspec as a user or a script would."""

import json
import os
import re
import subprocess
import sys
import time

import pexpect
import pyte
import pytest

PROGRAM = [sys.executable, "-m", "localspec"]
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals or resource limits")
needs_sparse_files = pytest.mark.skipif(os.name == "nt", reason="Windows gets formulas for these")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loader or /proc")


def run(*arguments, stdin=b"", **options):
    command = [*PROGRAM, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, timeout=300, **options)
    outputs = result.stdout, result.stderr
    result.stdout, result.stderr = (each.decode().replace(os.linesep, "\n") for each in outputs)
    return result


def limited(kind, amount):
    """A `preexec_fn` that sets a resource limit, such as "FSIZE"."""
    import resource

    return lambda: resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (amount, amount))


def symlink(path, to):
    """False where the user may not make links, as is usual on Windows."""
    try:
        path.symlink_to(to)
    except OSError:
        assert os.name == "nt"
    return path.is_symlink()


def run_json(*arguments, **options):
    result = run(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def error_of(*arguments, **options):
    """The one message of a command that must fail."""
    result = run(*arguments, **options)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.count("error: ") == 1
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("error: ")
    return last_line


class Terminal:
    """localspec in a pseudo-terminal, seen through a terminal emulator."""

    def __init__(self, *arguments, columns=80, rows=24, **environment):
        if os.name == "nt":
            pytest.skip("needs a POSIX pseudo-terminal")
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self._stream = pyte.Stream(self.screen)
        self.raw = ""
        self.child = pexpect.spawn(
            PROGRAM[0],
            [*PROGRAM[1:], *map(str, arguments)],
            dimensions=(rows, columns),
            encoding="utf-8",
            env=os.environ | {"TERM": "xterm-256color", "PYTHONUTF8": "1"} | environment,
        )
        self.screen.write_process_input = self.child.send  # answers cursor position requests

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.close(force=True)

    @property
    def cells(self):
        """Every row, those that scrolled away included."""
        visible = [self.screen.buffer[row] for row in range(self.screen.lines)]
        columns = range(self.screen.columns)
        return [[row[column] for column in columns] for row in (*self.screen.history.top, *visible)]

    @property
    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.cells).rstrip()

    def read(self):
        """False once the program has closed the terminal."""
        try:
            data = self.child.read_nonblocking(65536, 0.05)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(data)
        return True

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.read() and time.monotonic() < deadline, self.text

    def wait_for(self, text):
        self.wait_until(lambda: text in self.text)

    def wait_for_match(self, pattern):
        self.wait_until(lambda: re.search(pattern, self.text))

    def wait_for_prompt(self):
        self.wait_until(lambda: self.text.rpartition("\n")[2] == ">")

    def type_at_prompt(self, keys):
        self.wait_for_prompt()
        self.child.send(keys)

    def enter(self, line):
        """Type a line at the prompt; return what is shown from it up to the next prompt."""
        self.wait_for_prompt()
        start = self.text.count("\n")
        self.child.send(line + "\r")
        self.wait_until(lambda: self.text.count("\n") > start)
        self.wait_for_prompt()
        return "\n".join(self.text.split("\n")[start:-1])

    def exit_status(self):
        deadline = time.monotonic() + 120
        while self.read():
            assert time.monotonic() < deadline, self.text
        return self.child.wait()


def interrupted(*arguments, once, **options):
    """Press Ctrl-C once the screen matches a pattern, and return the terminal that is left."""
    with Terminal(*arguments, **options) as terminal:
        terminal.wait_for_match(once)
        terminal.child.sendintr()
        assert terminal.exit_status() == 130
    return terminal
