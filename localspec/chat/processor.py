"""One stateless request: from what is asked to the engine's terms, and its reply back again."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from localspec.chat import lark
from localspec.chat.conversation import Message, ToolCall
from localspec.chat.prompt import Prompt, PromptBuilder
from localspec.chat.reasoning import Preamble, ReasoningSplitter, preamble_of
from localspec.chat.request import ChatRequest
from localspec.chat.tools import transcript
from localspec.chat.tools.base import Tool, ToolFormat
from localspec.chat.tools.detection import native_format
from localspec.chat.tools.hermes import Hermes
from localspec.chat.tools.splitter import CallSplitter
from localspec.engine.events import Piece
from localspec.engine.loop import check_prompt
from localspec.engine.request import Request
from localspec.engine.sampling.grammar import Grammars
from localspec.errors import LocalspecError
from localspec.runtime.vocabulary import Vocabulary

_BREAKS = r"/\n{1,2}/?"
_NOT_JSON = r"/\s*[^\s{](?s:.*)/"


class OutputParser:
    """This takes reasoning and tool calls out of a reply as it streams."""

    def __init__(
        self,
        reasoning: ReasoningSplitter | None = None,
        calls: CallSplitter | None = None,
        most_calls: int | None = None,
    ) -> None:
        self._reasoning, self._calls, self._most_calls = reasoning, calls, most_calls

    def read(self, pieces: Iterable[Piece]) -> list[Piece]:
        return self._without_calls(self._reasoning.split(pieces) if self._reasoning else pieces)

    def finish(self) -> tuple[list[Piece], list[ToolCall]]:
        pieces = self._without_calls(self._reasoning.flush() if self._reasoning else ())
        rest, calls = self._calls.finish() if self._calls else ("", [])
        return [*pieces, *[Piece(rest)] * bool(rest)], calls[: self._most_calls]

    def _without_calls(self, pieces: Iterable[Piece]) -> list[Piece]:
        texts = {True: "", False: ""}  # Reasoning comes only before the answer.
        for piece in pieces:
            texts[piece.reasoning] += piece.text
        if self._calls:
            texts[False] = self._calls.split(texts[False])
        return [Piece(text, reasoning=reasoning) for reasoning, text in texts.items() if text]


@dataclass(frozen=True)
class PreparedRequest:
    prompt: list[int]
    request: Request
    parser: OutputParser
    reuse_cache: bool = True


class RequestProcessor:
    """It touches no cache, so any thread may use it."""

    def __init__(
        self,
        prompts: PromptBuilder,
        vocabulary: Vocabulary,
        context: int,
        defaults: Request,
        reasoning: str | None = None,
        *,
        finds_boundaries: bool = False,
    ) -> None:
        """The stop strings of `defaults` are those that the chat template needs.

        Only a model that rolls back to checkpoints has use for a prompt's boundaries.
        """
        self._finds_boundaries = finds_boundaries
        self._prompts, self._vocabulary, self._context = prompts, vocabulary, context
        self._defaults, self._reasoning = defaults, reasoning
        self._grammars = Grammars(vocabulary)
        self.native_format = native_format(prompts.template)
        self._format = self.native_format or Hermes()

    def prompt(self, chat_request: ChatRequest) -> Prompt:
        vocabulary = self._vocabulary
        if isinstance(chat_request.prompt, str):
            tokens = vocabulary.tokenize(chat_request.prompt, parse_control=True)
            return Prompt(chat_request.prompt, vocabulary.with_bos(tokens))
        if chat_request.prompt is not None:
            return Prompt("", list(self._known(chat_request.prompt, "prompt")))
        messages, prefill = transcript.tidied(chat_request.messages), ""
        reasoning = chat_request.reasoning or self._reasoning
        if len(messages) > 1 and messages[-1].role == "assistant" and not messages[-1].calls:
            prefill = messages.pop().content
        messages, tools = self._shown(messages, chat_request)
        variables = {**chat_request.variables, **({"tools": tools} if tools else {})}
        reasoning = "off" if prefill else reasoning
        prompt = self._prompts.build(messages, reasoning, variables, prefill)
        if not self._finds_boundaries:
            return prompt
        return prompt._replace(
            boundaries=self._prompts.boundaries(prompt, messages, reasoning, variables)
        )

    def prepare(self, chat_request: ChatRequest) -> PreparedRequest:
        prompt, defaults = self.prompt(chat_request), self._defaults
        check_prompt(prompt.tokens, self._context)
        is_chat, bias = chat_request.prompt is None, dict(chat_request.bias)
        self._known(bias, "logit_bias")
        if chat_request.ignore_eos:
            bias |= dict.fromkeys(self._vocabulary.end_tokens, -math.inf)
        preamble = preamble_of(self._prompts.template.source if is_chat else "", prompt.text)
        grammar = reply_grammar(chat_request, self._format, preamble)
        request = Request(
            sampling=replace(defaults.sampling, **chat_request.sampling),
            max_tokens=defaults.max_tokens
            if chat_request.max_tokens is None
            else chat_request.max_tokens,
            stop=(*chat_request.stop, *(defaults.stop if is_chat else ())),
            bias=bias,
            boundaries=prompt.boundaries,
            cache_salt=chat_request.cache_salt,
            grammar=self._grammars.compile(grammar) if grammar else None,
            prediction=self._vocabulary.tokenize(chat_request.prediction, parse_control=False)[
                : self._context
            ],
        )
        calls = (
            CallSplitter(self._format, chat_request.tools) if chat_request.callable_tools else None
        )
        reasoning = ReasoningSplitter(prompt.text) if is_chat else None
        parser = OutputParser(reasoning, calls, None if chat_request.parallel_calls else 1)
        return PreparedRequest(prompt.tokens, request, parser, chat_request.reuse_cache)

    def _shown(
        self, messages: Sequence[Message], chat_request: ChatRequest
    ) -> tuple[list[Message], list[object]]:
        """Return the messages and tools for the template, without tools that may not be called."""
        tools = chat_request.tools if chat_request.may_call else ()
        if self.native_format is None:
            return transcript.spelled_out(messages, tools), []
        shown = transcript.for_format(messages, self.native_format)
        return shown, [*transcript.declarations(tools)]

    def _known(self, tokens: Iterable[int], option: str) -> Iterable[int]:
        size = self._vocabulary.size
        if (wrong := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise LocalspecError(
                f"`{option}` names the token {wrong}.", f"This model's are 0 to {size - 1:,}."
            )
        return tokens


def reply_grammar(chat_request: ChatRequest, format_: ToolFormat, preamble: Preamble) -> str | None:
    """Return None if the model is free to write anything."""
    tools = chat_request.callable_tools
    answer = None if chat_request.schema is None else lark.json_rule(chat_request.schema)
    if not (answer or chat_request.must_call or any(tool.strict for tool in tools)):
        return None
    rules = _call_rules(tools, format_, chat_request.parallel_calls) if tools else {}
    if not (answer or chat_request.must_call):
        if format_.only_at_start:
            free = f"{_NOT_JSON} | {lark.literal(format_.trigger)} calls"
        else:
            free = f"{lark.ANY_TEXT} | {lark.until(format_.trigger)} calls"
        return lark.grammar(f"{_reasoning(preamble) if preamble.is_open else ''} ({free})", **rules)
    options = [f"{lark.literal(format_.lead + format_.trigger)} calls"] if tools else []
    if answer and not chat_request.must_call:
        options.append(f"{_unless_empty(preamble.before_answer)} {answer}")
    return lark.grammar(f"{_reasoning(preamble)} ({' | '.join(options)})", **rules)


def _call_rules(tools: Sequence[Tool], format_: ToolFormat, parallel: bool) -> dict[str, str]:
    bodies = {f"tool_{number}": format_.body(tool) for number, tool in enumerate(tools)}
    more = ""
    if parallel and format_.separator is not None:
        more = f" ({lark.literal(format_.separator + format_.lead + format_.trigger)} call)*"
    return {"calls": f"call{more}", "call": " | ".join(bodies), **bodies}


def _reasoning(preamble: Preamble) -> str:
    if not preamble.closer:
        return ""
    rest = f"{lark.until(preamble.closer)} {_unless_empty(preamble.after_closer) or _BREAKS}"
    return rest if preamble.is_open else f"({lark.literal(preamble.opener)} {rest})?"


def _unless_empty(text: str) -> str:
    return lark.literal(text) if text else ""
