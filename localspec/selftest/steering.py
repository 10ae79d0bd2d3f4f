"""Drafts that are right or wrong on demand, and holding a reply to plain decoding."""

import random
from collections.abc import Sequence
from typing import Any

from localspec.engine.decoder import Decoder
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.asks import Asking
from localspec.engine.spec_decode.drafter import DraftToken, NeuralDrafter
from localspec.models.generated import VOCABULARY
from localspec.models.generated.tokenizer import CONTROLS
from localspec.sampling import Sampling

SAMPLING = Sampling(temperature=1.0, seed=1)  # Greedy text from random weights soon repeats.


def text_of(length: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(len(CONTROLS), VOCABULARY), k=length)


def other_than(token: int) -> int:
    return len(CONTROLS) + (token + 1 - len(CONTROLS)) % (VOCABULARY - len(CONTROLS))


def first_departure(
    target: Decoder, prompt: Sequence[int], reply: Sequence[int], margin: float = 0.0
) -> int | None:
    """Find a token that one-token steps from an empty cache do not give, to a margin in logits."""
    sampler, text = Sampler(SAMPLING), [*prompt, *reply]
    target.rewind(0)
    for position, token in enumerate(text[:-1], 1):
        logits = target.decode([token], 1)[0].copy()
        logits[text[position]] += margin
        if position >= len(prompt) and text[position] != sampler.sample(logits, text[:position]):
            return position - len(prompt)
    return None


class Steered:
    """The drafter runs as always. In turn, the first 0 to 3 proposals of a step become the truth.

    The next is made wrong, so that every depth of rollback comes up.
    """

    def __init__(self, drafter: NeuralDrafter) -> None:
        self.inner, self.steps = drafter, 0
        self.truth: list[int] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def propose(self, tokens: Sequence[int], draft: Sequence[int]) -> Asking[DraftToken | None]:
        self.steps += not draft
        proposal = yield from self.inner.propose(tokens, draft)
        if (position := len(tokens) + len(draft)) >= len(self.truth):
            return proposal
        if len(draft) < self.steps % 4:
            return DraftToken(self.truth[position], self.name, 1.0)
        if proposal and proposal.token == self.truth[position]:
            return proposal._replace(token=other_than(proposal.token))
        return proposal
