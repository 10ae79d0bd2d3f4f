"""Finding a template's format of tool calls, by having it write one."""

from localspec.chat.conversation import Message, ToolCall
from localspec.chat.template import ChatTemplate
from localspec.chat.tools.base import Tool, ToolFormat
from localspec.chat.tools.gemma import Gemma
from localspec.chat.tools.harmony import Harmony
from localspec.chat.tools.hermes import Hermes
from localspec.chat.tools.llama import Llama3
from localspec.chat.tools.mistral import Mistral, MistralList
from localspec.chat.tools.qwen import QwenXml
from localspec.chat.tools.splitter import CallSplitter
from localspec.chat.tools.transcript import declarations
from localspec.errors import LocalspecError

_FORMATS = (QwenXml(), Gemma(), Harmony(), Mistral(), MistralList(), Hermes())
_LLAMA_3_HEADER = "<|end_header_id|>"
_QUESTION = "Is the harbour open?"
_TOOL = Tool("ask_the_pilot", "Radios the pilot.", {"properties": {"pier": {"type": "string"}}})
_CALL = ToolCall(_TOOL.name, {"pier": "north"}, "123456789")


def native_format(template: ChatTemplate) -> ToolFormat | None:
    """Return None if the template shows no tools, or writes calls in a format with no parser."""
    messages = [
        Message("user", _QUESTION),
        Message("assistant", "", calls=(_CALL,)),
        Message("tool", "Yes.", call_id=_CALL.id),
    ]
    try:
        text = template.render(messages, variables={"tools": declarations([_TOOL])})
    except LocalspecError:
        return None
    if _TOOL.description not in text:
        return None
    reply = text.rpartition(_QUESTION)[2]
    trials = [(format_, reply) for format_ in _FORMATS]
    for format_, written in [*trials, (Llama3(), reply.partition(_LLAMA_3_HEADER)[2])]:
        splitter = CallSplitter(format_, [_TOOL])
        splitter.split(written)
        if [call[:2] for call in splitter.finish()[1]] == [_CALL[:2]]:
            return format_
    return None
