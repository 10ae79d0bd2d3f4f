"""Spoiling and watching a real model's drafts."""

import random
from types import SimpleNamespace

from localspec.runtime.batches.scores import whole_row
from localspec.selftest.steering import SAMPLING, Steered, first_departure, other_than
from testkit.scripted import Outcome


def drafter_of(pair):
    return pair.engine.policy._models[0]


def reply(pair, prompt, tokens):
    return Outcome(pair.engine, prompt, SAMPLING, max_tokens=tokens)


def assert_plain(pair, prompt, tokens, margin=0):
    assert first_departure(pair.slots[0], prompt, tokens, margin) is None


class Spoiling(Steered):
    """Makes a share of a drafter's proposals wrong."""

    def __init__(self, drafter, share):
        super().__init__(drafter)
        self.share, self.random = share, random.Random(0)

    def propose(self, tokens, draft):
        proposal = yield from self.inner.propose(tokens, draft)
        if proposal and self.random.random() < self.share:
            return proposal._replace(token=other_than(proposal.token))
        return proposal


class Watching(Steered):
    """Keeps a head's logits."""

    def __init__(self, drafter):
        super().__init__(drafter)
        self.seen = []

    def start(self, tokens, sampler):
        self.sampler = sampler
        self.inner.start(tokens, SimpleNamespace(propose=self._watch))

    def _watch(self, logits, tokens, draft, alternatives):
        self.seen.append((list(tokens), list(draft), whole_row(logits).copy()))
        return self.sampler.propose(logits, tokens, draft, alternatives)
