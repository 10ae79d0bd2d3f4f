"""Bringing any history to a form that one template shows in full."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial

from localspec.engine.events import Piece
from localspec.errors import LocalspecError
from localspec.messages.conversation import Message
from localspec.pipeline.history import requirements
from localspec.pipeline.history.requirements import (
    EXCHANGE,
    PROBE_TOOL,
    QUESTION,
    Repair,
    Requirement,
)
from localspec.pipeline.history.tidy import tidied
from localspec.pipeline.history.tool_use import Declaration, declaration, for_format, spelled_out
from localspec.pipeline.output import OutputParser, whole_calls
from localspec.pipeline.reasoning import Preamble
from localspec.pipeline.template import ChatTemplate
from localspec.pipeline.tools.base import ToolFormat
from localspec.pipeline.tools.gemma import Gemma
from localspec.pipeline.tools.harmony import Harmony
from localspec.pipeline.tools.hermes import Hermes
from localspec.pipeline.tools.llama import Llama3
from localspec.pipeline.tools.mistral import Mistral, MistralList
from localspec.pipeline.tools.qwen import QwenXml

_FORMATS = (Hermes(), QwenXml(), Gemma(), Harmony(), Mistral(), MistralList(), Llama3())
_LLAMA_3_HEADER = "<|end_header_id|>"


class HistoryAdapter:
    """What a template can do is found out once, by having it write short histories."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def adapted(
        self, messages: Sequence[Message], tools: Sequence[Declaration]
    ) -> tuple[Sequence[Message], Sequence[Declaration]]:
        """Return the messages and the tools to give to the template."""
        messages = tidied(messages)
        if not (tools or any(message.calls for message in messages)):
            return _repaired(messages, self._chat_repairs), ()
        if self.native_format is None:
            listed, described = (tools, ()) if self._asks_for_hermes else ((), tools)
            return _repaired(spelled_out(messages, described), self._chat_repairs), listed
        return _repaired(messages, self._call_repairs), tools

    @cached_property
    def native_format(self) -> ToolFormat | None:
        """A template has none if it shows no tools, or writes calls that no parser reads."""
        text = self._try_out([QUESTION, *EXCHANGE], [declaration(PROBE_TOOL)])
        if PROBE_TOOL.description not in text or EXCHANGE[1].content not in text:
            return None
        reply = text.rpartition(QUESTION.content)[2]
        return next((format_ for format_ in _FORMATS if _reads(format_, reply)), None)

    def can_show(self, tool: Declaration) -> bool:
        return bool(self._try_out([QUESTION], [tool]))

    @cached_property
    def _asks_for_hermes(self) -> bool:
        """SmolLM3's template writes no calls, but offers tools in the words of its training."""
        text = self._try_out([QUESTION], [declaration(PROBE_TOOL)])
        return all(each in text for each in (PROBE_TOOL.description, "<tool_call>", '"arguments"'))

    @cached_property
    def _chat_repairs(self) -> list[Repair]:
        return self._repairs([], requirements.OF_ANY_CHAT, [])

    @cached_property
    def _call_repairs(self) -> list[Repair]:
        assert self.native_format is not None
        first: list[Repair] = [partial(for_format, format_=self.native_format)]
        tools, announced = [declaration(PROBE_TOOL)], [QUESTION, *requirements.ANNOUNCED]
        if self.native_format.calls_stand_alone and not self._shows(announced, first, tools):
            # The template shows no reasoning to put the text in.
            first.insert(0, requirements.text_in_result)
        return self._repairs(first, (*requirements.OF_ANY_CHAT, *requirements.OF_CALLS), tools)

    def _repairs(
        self, repairs: list[Repair], to_meet: Sequence[Requirement], tools: Sequence[Declaration]
    ) -> list[Repair]:
        for probes, options in to_meet:
            for tried in (repairs, *([*repairs, option] for option in options)):
                if all(self._shows(probe, tried, tools) for probe in probes):
                    repairs = tried
                    break
        return repairs

    def _shows(
        self, probe: Sequence[Message], repairs: Sequence[Repair], tools: Sequence[Declaration]
    ) -> bool:
        text = self._try_out(_repaired(probe, repairs), tools)
        if not text or (tools and PROBE_TOOL.description not in text):
            return False
        return all(each.content.strip() in text for each in probe)

    def _try_out(self, messages: Sequence[Message], tools: Sequence[Declaration]) -> str:
        with suppress(LocalspecError):
            return self._template.render(messages, variables={"tools": tools} if tools else {})
        return ""


def _repaired(messages: Sequence[Message], repairs: Sequence[Repair]) -> Sequence[Message]:
    for repair in repairs:
        messages = repair(messages)
    return messages


def _reads(format_: ToolFormat, reply: str) -> bool:
    """Say whether a format finds the probe's call in the text that follows the question."""
    marker = _LLAMA_3_HEADER if format_.only_at_start else format_.trigger
    _, found, rest = reply.partition(marker)
    parser = OutputParser(Preamble(), format_, [PROBE_TOOL])
    pieces = parser.read(Piece(rest if format_.only_at_start else found + rest)) + parser.finish()
    (call,) = EXCHANGE[0].calls
    return whole_calls(pieces) == [(call.name, json.dumps(call.arguments))]
