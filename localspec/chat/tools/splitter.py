"""Telling a model's tool calls from its answer while both stream."""

import re
from collections.abc import Sequence

from localspec.chat.conversation import ToolCall
from localspec.chat.tools.base import Tool, ToolFormat
from localspec.engine.detokenizer import dangling_length

_MAX_FALSE_STARTS = 16  # Each may cost a pass over the rest of the reply.


class CallSplitter:
    """Text flows until a call may have begun. The rest is read when the reply has ended.

    So a call is given whole or not at all, and text that only looked like one is not lost.
    """

    def __init__(self, format_: ToolFormat, tools: Sequence[Tool]) -> None:
        self._format, self._tools = format_, {tool.name: tool for tool in tools}
        self._opener = re.compile("|".join(map(re.escape, format_.openers)))
        self._held = ""
        self._is_holding = self._has_answered = False

    def split(self, text: str) -> str:
        if self._has_answered and self._format.only_at_start:
            return text
        self._held += text
        if self._is_holding:
            return ""
        held, found = self._held, self._opener.search(self._held)
        end = found.start() if found else len(held) - dangling_length(held, self._format.openers)
        answer = held[:end].rstrip()  # White space before a call belongs to it.
        if answer and self._format.only_at_start:
            answer, found = held, None
        self._held, self._is_holding = held[len(answer) :], bool(found)
        self._has_answered |= bool(answer)
        return answer

    def finish(self) -> tuple[str, list[ToolCall]]:
        text, answer, calls = self._held, "", list[ToolCall]()
        done = at = failures = 0
        while failures < _MAX_FALSE_STARTS and (found := self._opener.search(text, at)):
            before = text[done : found.start()].rstrip()
            if before and self._format.only_at_start:
                break
            try:
                more, done = self._format.read(text, found.start(), self._tools)
            except (ValueError, RecursionError):
                at, failures = found.end(), failures + 1
            else:
                answer, calls, at = answer + before, calls + more, done
        rest = text[done:]
        return answer + (rest.rstrip() if calls else rest), calls
