"""Drafts that are right or wrong on demand, for real models."""

import random

from localspec.engine.drafters.base import Guess
from localspec.engine.request import Sampling
from localspec.engine.sampler import Sampler
from tests.support.generated import VOCABULARY
from tests.support.scripted import Outcome

SAMPLING = Sampling(temperature=1.0, seed=1)  # Greedy text from random weights soon repeats.


def text_of(length, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def other_than(token):
    return 3 + (token - 2) % (VOCABULARY - 3)


def drafter_of(pair):
    return pair.engine.scheduler._models[0]


def reply(pair, prompt, tokens):
    return Outcome(pair.engine, prompt, SAMPLING, max_tokens=tokens)


def assert_plain(pair, prompt, tokens):
    """Each token is what one-token steps from an empty cache give there."""
    context, sampler, text = pair.slots[0], Sampler(SAMPLING), [*prompt, *tokens]
    context.rewind(0)
    for position, token in enumerate(text[:-1], 1):
        logits = context.decode([token], 1)[0]
        if position >= len(prompt):
            expected = sampler.sample(logits, text[:position])
            assert text[position] == expected, f"token {position - len(prompt)} of the reply"


class Wrapper:
    def __init__(self, drafter):
        self.inner = drafter

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Spoiling(Wrapper):
    """Makes a share of a drafter's guesses wrong."""

    def __init__(self, drafter, share):
        super().__init__(drafter)
        self.share, self.random = share, random.Random(0)

    def propose(self, tokens, draft, limit):
        guesses = self.inner.propose(tokens, draft, limit)
        if guesses and self.random.random() < self.share:
            return [guesses[0]._replace(token=other_than(guesses[0].token))]
        return guesses


class Watching(Wrapper):
    """Keeps a head's logits. In turn, 0 to 3 of a step's guesses are replaced by the truth."""

    def __init__(self, drafter):
        super().__init__(drafter)
        self.truth, self.seen, self.steps = [], [], 0

    def start(self, tokens, sampler):
        self.sampler = sampler
        self.inner.start(tokens, self)

    def guess(self, logits, tokens, draft, rivals):
        self.seen.append((list(tokens), list(draft), logits.copy()))
        return self.sampler.guess(logits, tokens, draft, rivals)

    def propose(self, tokens, draft, limit):
        self.steps += not draft
        guesses, position = self.inner.propose(tokens, draft, limit), len(tokens) + len(draft)
        if len(draft) < self.steps % 4 and position < len(self.truth):
            return [Guess(self.truth[position], self.name, 1.0)]
        return guesses
