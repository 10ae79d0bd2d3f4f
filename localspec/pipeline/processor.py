"""One stateless request: from what is asked to the engine's terms."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from localspec.engine.detokenizer import ReplyParser
from localspec.engine.loop import check_prompt
from localspec.engine.request import Request
from localspec.engine.sampling.grammar import Grammars
from localspec.errors import OptionError
from localspec.messages.conversation import Message
from localspec.pipeline.grammar import reply_grammar
from localspec.pipeline.history.tidy import is_empty, merged
from localspec.pipeline.infill import InfillParser, infill_prompt
from localspec.pipeline.length import check_size, start_of
from localspec.pipeline.output import OutputParser
from localspec.pipeline.prompt import Prompt, PromptBuilder, fits, reply_reserve
from localspec.pipeline.reasoning import with_reasoning_apart
from localspec.pipeline.request import ChatRequest
from localspec.pipeline.schemas.repeats import forbids_repeats, without_repeats
from localspec.pipeline.tools.base import ToolFormat
from localspec.pipeline.tools.hermes import Hermes
from localspec.runtime.vocabulary import Vocabulary


@dataclass(frozen=True)
class PreparedRequest:
    prompt: list[int]
    request: Request
    reuse_cache: bool = True
    is_shortened: bool = False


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
        system: str | None = None,
    ) -> None:
        """The stop strings of `defaults` are those that the chat template needs.

        Only a model that rolls back to checkpoints has use for a prompt's boundaries. The `system`
        message is for a chat that has none.
        """
        self._finds_boundaries, self._reasoning, self._system = finds_boundaries, reasoning, system
        self.prompts, self.vocabulary, self.context = prompts, vocabulary, context
        self.defaults, self._grammars = defaults, Grammars(vocabulary)
        self.native_format = prompts.arranger.native_format
        self._format: ToolFormat = self.native_format or Hermes()

    def prompt(self, chat_request: ChatRequest) -> Prompt:
        vocabulary = self.vocabulary
        if infill := chat_request.infill:
            tokenize, room = self.prompts.markers.tokenize_text, self._room(chat_request)
            tokens, is_shortened = infill_prompt(infill, vocabulary.infill, tokenize, room)
            return Prompt("", vocabulary.with_bos(tokens), is_shortened=is_shortened)
        if isinstance(chat_request.prompt, str):
            check_size([chat_request.prompt], self.context)
            tokens = vocabulary.tokenize(chat_request.prompt, parse_control=True)
            return Prompt(chat_request.prompt, vocabulary.with_bos(tokens))
        if chat_request.prompt is not None:
            return Prompt("", list(known_tokens(chat_request.prompt, vocabulary, "prompt")))
        prompt = self._chat_prompt(chat_request)
        if earlier := list(known_tokens(chat_request.earlier_tokens, vocabulary, "context")):
            own = prompt.tokens[prompt.tokens[:1] == [vocabulary.bos] and vocabulary.wants_bos :]
            earlier = earlier[max(0, len(earlier) + len(own) - self._room(chat_request)) :]
            return prompt._replace(tokens=vocabulary.with_bos(earlier + own), boundaries=())
        return prompt

    def prepare(self, chat_request: ChatRequest) -> PreparedRequest:
        prompt, defaults, vocabulary = self.prompt(chat_request), self.defaults, self.vocabulary
        check_prompt(prompt.tokens, self.context)
        bias = dict(chat_request.bias)
        known_tokens(bias, vocabulary, "logit_bias")
        if chat_request.ignore_eos:
            bias |= dict.fromkeys(vocabulary.end_tokens, -math.inf)
        grammar = reply_grammar(self._grammars, chat_request, self._format, prompt.preamble)
        if grammar and prompt.begun_answer:
            grammar = grammar.after(vocabulary.tokenize_inside(prompt.begun_answer))
        limits = (chat_request.max_tokens, defaults.max_tokens)
        prediction = start_of(chat_request.prediction, self.context)
        request = Request(
            sampling=replace(defaults.sampling, **chat_request.sampling),
            max_tokens=next((limit for limit in limits if limit is not None), None),
            stop=(*chat_request.stop, *(defaults.stop if chat_request.is_chat else ())),
            parser=self._parser(chat_request, prompt),
            logprobs=chat_request.logprobs,
            bias=bias,
            boundaries=prompt.boundaries,
            images=prompt.images,
            cache_salt=chat_request.cache_salt,
            grammar=grammar,
            prediction=vocabulary.tokenize(prediction, parse_control=False)[: self.context],
        )
        return PreparedRequest(
            prompt.tokens, request, chat_request.reuse_cache, prompt.is_shortened
        )

    def _chat_prompt(self, chat_request: ChatRequest) -> Prompt:
        _check_newest_turn(chat_request.messages, reads_images=bool(self.prompts.projector))
        messages, begun = _split_off_reply(chat_request.messages)
        if self._system and not any(message.role == "system" for message in messages):
            messages.insert(0, Message("system", self._system))
        turns = [at for at, message in enumerate(messages) if message.role == "user"] or [0]
        system = [message for message in messages[: turns[0]] if message.role == "system"]

        @cache
        def build(forgotten: int) -> Prompt:
            return self.prompts.build(
                system + messages[turns[forgotten] :] if forgotten else messages,
                chat_request.reasoning or self._reasoning,
                chat_request.variables,
                tools=chat_request.tools if chat_request.may_call else (),
                begun=begun,
                finds_boundaries=self._finds_boundaries,
                context=self.context,
            )._replace(is_shortened=bool(forgotten))

        room = self._room(chat_request)
        if not chat_request.may_forget or fits(build, 0, room):
            return build(0)
        return build(bisect_left(range(len(turns) - 1), True, key=lambda n: fits(build, n, room)))

    def _room(self, chat_request: ChatRequest) -> int:
        return self.context - reply_reserve(self.context, chat_request.max_tokens)

    def _parser(self, request: ChatRequest, prompt: Prompt) -> Callable[[], ReplyParser] | None:
        if request.infill:
            return partial(InfillParser, request.infill)
        schema = request.schema or {}
        rewrite = partial(without_repeats, schema) if forbids_repeats(schema) else None
        if not (request.is_chat or rewrite):
            return None
        return partial(
            OutputParser,
            prompt.preamble,
            self._format,
            request.callable_tools,
            most_calls=None if request.parallel_calls else 1,
            rewrite=rewrite,
        )


def known_tokens(tokens: Iterable[int], vocabulary: Vocabulary, option: str) -> Iterable[int]:
    size = vocabulary.size
    if (wrong := next((token for token in tokens if not 0 <= token < size), None)) is not None:
        cause = f"`{option}` names the token {wrong}."
        raise OptionError(option, cause, f"This model's are 0 to {size - 1:,}.")
    return tokens


def _check_newest_turn(messages: Sequence[Message], *, reads_images: bool) -> None:
    """A placeholder will do in any other turn, but here the model would answer without looking."""
    asking = (each for each in reversed(messages) if each.role in ("user", "tool") or each.calls)
    if not ((newest := next(asking, None)) and newest.role == "user"):
        return
    if newest.unread:
        cause = f"The newest message has {newest.unread}, which localspec does not read."
        raise OptionError("messages", cause, "Send text, or an image's own bytes in base64.")
    if newest.images and not reads_images:
        cause = "The newest message has an image, and this model was loaded without a projector."
        fix = "Describe it in words, or serve a model that has vision, with --images on."
        raise OptionError("messages", cause, fix)


def _split_off_reply(messages: Sequence[Message]) -> tuple[list[Message], Message | None]:
    """If the assistant has the last word, and has called nothing, that begins the reply."""
    end = len(messages)
    while end and messages[end - 1].role == "assistant":
        end -= 1
    if end == len(messages) or any(message.calls for message in messages[end:]):
        return [*map(with_reasoning_apart, messages)], None
    begun = with_reasoning_apart(merged(messages[end:])[0], may_be_open=True)
    return [*map(with_reasoning_apart, messages[:end])], None if is_empty(begun) else begun
