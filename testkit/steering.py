"""Drafts that are right or wrong on demand, for real models."""

import random
from types import SimpleNamespace

from localspec.engine.sampling.params import Sampling
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.drafter import DraftToken
from localspec.models.generated.targets import VOCABULARY
from localspec.runtime.scores import whole_row
from testkit.scripted import Outcome

SAMPLING = Sampling(temperature=1.0, seed=1)  # Greedy text from random weights soon repeats.


def text_of(length, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def other_than(token):
    return 3 + (token - 2) % (VOCABULARY - 3)


def drafter_of(pair):
    return pair.engine.policy._models[0]


def reply(pair, prompt, tokens):
    return Outcome(pair.engine, prompt, SAMPLING, max_tokens=tokens)


def assert_plain(pair, prompt, tokens, margin=0):
    """Each token is what one-token steps from an empty cache give, to a `margin` in logits."""
    context, sampler, text = pair.slots[0], Sampler(SAMPLING), [*prompt, *tokens]
    context.rewind(0)
    for position, token in enumerate(text[:-1], 1):
        logits = context.decode([token], 1)[0].copy()
        logits[text[position]] += margin
        if position >= len(prompt):
            expected = sampler.sample(logits, text[:position])
            assert text[position] == expected, f"token {position - len(prompt)} of the reply"


class Wrapper:
    def __init__(self, drafter):
        self.inner = drafter

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Spoiling(Wrapper):
    """Makes a share of a drafter's proposals wrong."""

    def __init__(self, drafter, share):
        super().__init__(drafter)
        self.share, self.random = share, random.Random(0)

    def propose(self, tokens, draft, limit):
        proposals = self.inner.propose(tokens, draft, limit)
        if proposals and self.random.random() < self.share:
            return [proposals[0]._replace(token=other_than(proposals[0].token))]
        return proposals


class Watching(Wrapper):
    """Keeps a head's logits. In turn, 0 to 3 of a step's proposals are replaced by the truth."""

    def __init__(self, drafter):
        super().__init__(drafter)
        self.truth, self.seen, self.steps = [], [], 0

    def start(self, tokens, sampler):
        self.sampler = sampler
        self.inner.start(tokens, SimpleNamespace(propose=self._watch))

    def _watch(self, logits, tokens, draft, alternatives):
        self.seen.append((list(tokens), list(draft), whole_row(logits).copy()))
        return self.sampler.propose(logits, tokens, draft, alternatives)

    def propose(self, tokens, draft, limit):
        self.steps += not draft
        proposals, position = self.inner.propose(tokens, draft, limit), len(tokens) + len(draft)
        if len(draft) < self.steps % 4 and position < len(self.truth):
            return [DraftToken(self.truth[position], self.name, 1.0)]
        return proposals
