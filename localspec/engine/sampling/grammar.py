"""Holding a reply to a grammar, with llguidance.

To a grammar, a control token is its spelling. Only the tokens that end a reply are special.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from localspec.engine.decoder import Logits, shared_prefix
from localspec.errors import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from localspec.runtime.vocabulary import Vocabulary

_FIX = "Simplify the schema, or leave it out."


class Constraint:
    """This holds one reply to a grammar. Each method is about what follows `tokens + draft`.

    The matcher has read `_path`, whose first `_settled` tokens are the reply's for good.
    """

    def __init__(self, matcher: "LLMatcher", ends: Sequence[int], prompt_length: int) -> None:
        self._matcher, self._ends, self._start = matcher, ends, prompt_length
        self._path: list[int] = []
        self._settled = 0

    def mask(self, logits: Logits, tokens: Sequence[int], draft: Sequence[int]) -> None:
        """Mask the logits in place. A grammar that has failed allows only the end."""
        if self._go_to(tokens, draft) or self._matcher.is_error():
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
            np.putmask(logits, allowed == 0, -np.inf)
            if logits.max() == -np.inf:  # A bias forbids all that the grammar allows.
                np.putmask(logits, allowed != 0, 0)

    def forced(self, tokens: Sequence[int], draft: Sequence[int]) -> list[int]:
        return self._matcher.compute_ff_tokens() if self._go_to(tokens, draft) else []

    def admitted(self, tokens: Sequence[int], draft: Sequence[int], more: list[int]) -> int:
        return self._matcher.validate_tokens(more) if more and self._go_to(tokens, draft) else 0

    def check(self) -> None:
        if self._matcher.is_error():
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


class Grammar:
    def __init__(self, matcher: "LLMatcher", ends: Sequence[int]) -> None:
        self._matcher, self._ends = matcher, ends

    def begin(self, prompt_length: int) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._ends, prompt_length)


class Grammars:
    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary

    def compile(self, lark: str) -> Grammar:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        if matcher.is_error():
            raise GrammarError(f"The schema cannot be enforced: {_why(matcher)}.", _FIX)
        return Grammar(matcher, self._vocabulary.end_tokens)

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


def _why(matcher: "LLMatcher") -> str:
    return matcher.get_error().strip().partition("\n")[0].rstrip(".")
