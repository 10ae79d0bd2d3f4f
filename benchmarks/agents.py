"""A real coding tool reads and edits a file: does it finish, and how much of each prompt is cached?

    python -m benchmarks.agents smollm3-3b claude --reasoning off
    python -m benchmarks.agents smollm3-3b codex --scripted

The tool must be on the path. It gets the settings of `localspec launch`, an empty home and no other
environment. With --scripted, the model's replies are dictated, as Hermes calls. Other flags go to
the tool.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from localspec.server.coding_tools import CODING_TOOLS, Endpoint
from testkit.clients.in_process import InProcess

NAME, BEFORE, AFTER = "settings.py", "TIMEOUT = 30\n", "TIMEOUT = 60\n"
TASK = "Read the file {path}, and then edit it so that TIMEOUT is 60."
ARGUMENTS = {
    "claude": ["--permission-mode", "acceptEdits", "--max-turns", "8", "-p"],
    "codex": ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"],
    "aider": ["--no-git", "--no-check-update", "--no-analytics", "--yes-always", NAME, "--message"],
    "opencode": ["run"],
}


def dictation(tool, path):
    patch = f"*** Begin Patch\n*** Update File: {NAME}\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
    calls = {
        "claude": [
            ("Read", {"file_path": path}),
            ("Edit", {"file_path": path, "old_string": "30", "new_string": "60"}),
        ],
        "codex": [
            ("exec_command", {"cmd": f"cat {NAME}"}),
            ("exec_command", {"cmd": f"apply_patch <<'END'\n{patch}END"}),
        ],
        "opencode": [
            ("read", {"filePath": path}),
            ("edit", {"filePath": path, "oldString": "30", "newString": "60"}),
        ],
    }

    def reply(request):
        if tool == "aider":
            return f"{NAME}\n```\n{AFTER}```\n"
        results = [each.content for each in request.messages if each.role == "tool"]
        assert not results or BEFORE.strip() in results[0], results
        if not request.tools or len(results) == len(calls[tool]):
            return "TIMEOUT is now 60."
        name, arguments = calls[tool][len(results)]
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    return reply


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("tool", choices=CODING_TOOLS)
    parser.add_argument("--scripted", action="store_true")
    parser.add_argument("--reasoning")
    parser.add_argument("--task", default=TASK)
    parser.add_argument("--ctx", type=int, default=65536)
    parser.add_argument("--minutes", type=float, default=60)
    options, extra = parser.parse_known_args()
    tool, flags = options.tool, {"ctx": options.ctx, "threads": None, "draft_tokens": None}
    with (
        InProcess(options.model, settings={"reasoning": options.reasoning}, **flags) as server,
        tempfile.TemporaryDirectory() as home,
        tempfile.TemporaryDirectory() as project,
    ):
        (path := Path(project, NAME)).write_text(BEFORE)
        server.reply = dictation(tool, str(path)) if options.scripted else None
        default = server.pool.loader.default
        endpoint = Endpoint(server.url, "none", default.name, server.pool.loader.context(default))
        arguments, environment = CODING_TOOLS[tool].configure(endpoint, Path(home))
        started, task = time.monotonic(), options.task.format(path=path)
        try:
            status = subprocess.run(
                [tool, *arguments, *extra, *ARGUMENTS[tool], task],
                env={"PATH": os.environ["PATH"], "HOME": home, "PWD": project, **environment},
                cwd=project,
                stdin=subprocess.DEVNULL,
                timeout=60 * options.minutes,
            ).returncode
        except subprocess.TimeoutExpired:
            status = "out of time"
        print(f"\nExit status: {status}, after {time.monotonic() - started:.0f} s.")
        print(f"The file was edited: {path.read_text().strip() == AFTER.strip()}")
    for request in server.seen.requests:
        figures = [each.statistics for each in request.finished]
        shares = (
            f"prompt {it.prompt_tokens:,}, {it.cached_tokens / it.prompt_tokens:.1%} cached, "
            f"reply {it.tokens}"
            for it in figures
        )
        print(request.status, request.path, request.cause, *shares)
    print(*dict.fromkeys(server.seen.notices), sep="\n")


if __name__ == "__main__":
    main()
