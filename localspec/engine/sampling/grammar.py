"""Holding a reply to a grammar, with llguidance.

To a grammar, a control token is its spelling. Only the tokens that end a reply are special.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from localspec.engine.decoder import Logits, shared_prefix
from localspec.errors import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    from localspec.runtime.vocabulary import Vocabulary

_FIX = "Simplify the schema, or leave it out."
# llguidance's own limits suit a shared server, and end a reply at about 500 optional properties.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 50_000,
    "step_max_items": 5_000_000,
    "step_lexer_fuel": 5_000_000,
    "initial_lexer_fuel": 20_000_000,
}
_KEPT_GRAMMARS = 4  # An agent offers the same tools with each request.


class Constraint:
    """This holds one reply to a grammar. Each method is about what follows `tokens + draft`.

    The matcher has read `_path`, whose first `_settled` tokens are the reply's for good.
    """

    def __init__(self, grammar: "Grammar", prompt_length: int) -> None:
        self._matcher, self._ends = grammar.matcher.deep_copy(), grammar.ends
        self._start, self.is_lenient = prompt_length, grammar.is_lenient
        self._path: list[int] = []
        self._settled = 0

    def mask(self, logits: Logits, tokens: Sequence[int], draft: Sequence[int]) -> None:
        """Mask the logits in place. A grammar that has failed allows only the end."""
        if self._go_to(tokens, draft) or self._matcher.is_error():
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
            np.putmask(logits, allowed == 0, -np.inf)
            if logits.max() == -np.inf:  # A bias forbids all that the grammar allows.
                np.putmask(logits, allowed != 0, 0)

    def allows(self, tokens: Sequence[int], draft: Sequence[int], token: int) -> bool:
        """This is far quicker than a mask. A grammar that has failed allows everything."""
        if not self._go_to(tokens, draft):
            return True
        matcher = self._matcher
        fits = matcher.is_accepting() if token in self._ends else matcher.validate_tokens([token])
        return bool(fits) or matcher.is_error()

    def forced(self, tokens: Sequence[int], draft: Sequence[int]) -> list[int]:
        return self._matcher.compute_ff_tokens() if self._go_to(tokens, draft) else []

    def admitted(self, tokens: Sequence[int], draft: Sequence[int], more: list[int]) -> int:
        return self._matcher.validate_tokens(more) if more and self._go_to(tokens, draft) else 0

    def check(self) -> None:
        if self._matcher.is_error() and not self.is_lenient:
            raise GrammarError(f"The schema failed during the reply: {_why(self._matcher)}.", _FIX)

    def _go_to(self, tokens: Sequence[int], draft: Sequence[int]) -> bool:
        """Return False if the draft has left the grammar, or gone past its end."""
        matcher, settled = self._matcher, self._settled
        wanted = [*tokens[self._start + settled :], *draft]
        kept = shared_prefix(self._path[settled:], wanted)
        if surplus := len(self._path) - settled - kept:
            matcher.rollback(surplus)
            del self._path[settled + kept :]
        for token in wanted[kept:]:
            if token in self._ends or not matcher.try_consume_tokens([token]):
                return False
            self._path.append(token)
        self._settled = len(tokens) - self._start
        return True


class Grammar(NamedTuple):
    matcher: "LLMatcher"
    ends: Sequence[int]
    is_lenient: bool = False
    """It leaves most of a reply free, so it masks only once the sampler has picked a token that it
    forbids. Should it fail, the reply goes on without it."""

    def begin(self, prompt_length: int) -> Constraint:
        return Constraint(self, prompt_length)

    def after(self, tokens: list[int]) -> "Grammar":
        """Go on from these tokens. If the grammar cannot begin with them, it begins after them."""
        if not tokens or not set(tokens).isdisjoint(self.ends):
            return self
        matcher = self.matcher.deep_copy()
        fits = matcher.try_consume_tokens(tokens) == len(tokens)
        return self._replace(matcher=matcher) if fits else self


def objection_to(lark: str) -> str:
    """Say why a grammar does not compile, or nothing if it does."""
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_lark(lark)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_limits())
    return _first_line(messages[0]) if is_error else ""


class Grammars:
    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary
        self._compiled: dict[str, Grammar] = {}

    def compile(self, lark: str) -> Grammar:
        from llguidance import LLMatcher

        if known := self._compiled.get(lark):
            return known
        definition = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self._tokenizer, definition, log_level=0, limits=_limits())
        if matcher.is_error():
            raise GrammarError(f"The schema cannot be enforced: {_why(matcher)}.", _FIX)
        grammar = Grammar(matcher, self._vocabulary.end_tokens)
        self._compiled = dict([*self._compiled.items(), (lark, grammar)][-_KEPT_GRAMMARS:])
        return grammar

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        if not (ends := list(self._vocabulary.end_tokens)):
            raise GrammarError("This model has no token that ends a reply.", _FIX)
        return LLTokenizer(TokenizerWrapper(_Spelling(self._vocabulary)), eos_token=ends)


class _Spelling:
    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary
        self.special_token_ids = list(vocabulary.end_tokens)
        self.eos_token_id, self.bos_token_id = self.special_token_ids[0], None
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        self._bytes = {
            piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1
        }

    def __call__(self, data: bytes) -> list[int]:
        text = data.decode(errors="replace")
        # SentencePiece puts a space before a text and after a control token. A line break takes it.
        for lead, parse_control in (("", True), ("\n", True), ("\n", False), ("", False)):
            tokens = self._vocabulary.tokenize(lead + text, parse_control=parse_control)
            while lead and sum(len(self.tokens[token]) for token in tokens) > len(data):
                del tokens[0]
            is_exact = b"".join(self.tokens[token] for token in tokens) == data
            if is_exact and set(tokens).isdisjoint(self.special_token_ids):
                return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]


def _limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(**_LIMITS, verbose_errors=False)


def _why(matcher: "LLMatcher") -> str:
    return _first_line(matcher.get_error())


def _first_line(error: str) -> str:
    """Its place in the grammar would mean nothing to the schema's author."""
    line = error.strip().partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line).rstrip(".:")
