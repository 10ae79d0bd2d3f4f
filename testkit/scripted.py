"""A scripted model and a scripted clock, for the loop's logic."""

import random
from itertools import count

import numpy as np

from localspec.drafters.kinds.model import ModelDrafter
from localspec.engine.costs.cost_model import CostModel
from localspec.engine.events import Step
from localspec.engine.loop import Engine, step
from localspec.engine.request import Request
from localspec.engine.spec_decode.adaptive import AdaptivePolicy
from localspec.engine.spec_decode.drafter import DraftToken
from localspec.engine.spec_decode.drafter_state import DrafterStats
from localspec.runtime.batches.prefill_time import PrefillTime
from localspec.runtime.batches.tree import Tree
from localspec.sampling import Sampling

VOCABULARY = 12
END = 0
GREEDY = Sampling(temperature=0)

# Milliseconds by rows.
STAIRCASE = {1: 38, 2: 66, 3: 87, 4: 69, 5: 106, 7: 152, 8: 132, 12: 204, 16: 205}
FLAT = {1: 100, 2: 102, 3: 104, 4: 106, 8: 115, 16: 130}
LINEAR = {rows: 40 * rows for rows in (1, 2, 3, 4, 8, 16)}
CHEAP = {1: 4, 2: 5, 4: 7, 8: 10, 32: 30}


def costs(milliseconds):
    return CostModel.measured({rows: cost / 1000 for rows, cost in milliseconds.items()})


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def random_script(seed, *, memory=None, sharpness=3.0, ends=False):
    """Logits that depend on the last `memory` tokens, or on all, so a stale cache shows."""

    def script(context):
        key = hash((seed, *context[-memory if memory else 0 :])) % 2**32
        logits = np.random.default_rng(key).normal(0, sharpness, VOCABULARY)
        logits[END] -= sharpness if ends else 1000
        return logits

    return script


def reciting(prompt, reply):
    """Says `reply` after `prompt`, and then ends."""

    def script(context):
        position = len(context) - len(prompt)
        logits = np.zeros(VOCABULARY)
        logits[reply[position] if 0 <= position < len(reply) else END] = 50
        return logits

    return script


class ScriptedModel:
    """Enforces the limits that llama.cpp does, and keeps every batch."""

    index = 0
    vocabulary_size = VOCABULARY
    max_branches = min_prefill_rows = 4
    max_rollback_rows = 32
    needs_checkpoints = False
    is_gpu = False

    def __init__(
        self, script, milliseconds=FLAT, clock=None, capacity=4096, max_batch=32, reshape=()
    ):
        self.script, self.milliseconds, self.clock = script, milliseconds, clock or Clock()
        self.capacity = capacity
        self.reshape, self.shape, self.extras = reshape, None, iter(())
        """The first batches of a new shape take so many milliseconds more."""
        self.max_batch = self.max_outputs = min(max_batch, capacity)
        self.tokens, self.batches, self.seconds = [], [], 0.0
        self.reproducible_length, self.prefill_time = 0, PrefillTime()

    def decode(self, tokens, outputs, parents=(), meanwhile=None):
        tree, stem = Tree(parents), [*self.tokens, *tokens[: len(tokens) - len(parents)]]
        assert 0 < len(tokens) <= self.max_batch and tree.branches <= self.max_branches
        assert len(self.tokens) + len(tokens) <= self.capacity
        self.texts = [stem]  # by row of the tree
        for parent, token in zip(parents, tokens[len(tokens) - len(parents) :], strict=True):
            self.texts.append([*self.texts[parent], token])
        self.tokens = list(self.texts[max(tree.trunk, default=0)])
        self.batches.append(list(tokens))
        seconds = costs(self.milliseconds).seconds(len(tokens), 0)
        if self.shape != (len(tokens), outputs):
            self.shape, self.extras = (len(tokens), outputs), iter(self.reshape)
        seconds += next(self.extras, 0) / 1000
        self.seconds += seconds
        self.clock.now += seconds
        if meanwhile and self.is_gpu:
            meanwhile()
        ends = range(len(stem) + len(parents) - outputs + 1, len(stem) + 1)
        texts = [*(stem[:end] for end in ends), *self.texts[1:]]
        return np.array([self.script(text) for text in texts], np.float32)

    def score(self, texts):
        return [self.decode(texts[self.index], 1)[0]]

    def wait(self):
        pass

    def commit(self, path):
        text = self.texts[max(path, default=0)]
        if text != self.tokens[: len(text)]:
            self.tokens = list(text)
        self.rewind(len(text))

    def checkpoint_step(self):
        pass

    def checkpoint_prompt(self, boundaries=(), *, and_restore=False):
        pass

    def rewind(self, length):
        del self.tokens[length:]
        self.reproducible_length = min(self.reproducible_length, length)


class RecurrentModel(ScriptedModel):
    """Cuts back once, within a batch of `max_rollback_rows`. Otherwise it needs a checkpoint."""

    max_branches, needs_checkpoints = 0, True

    def __init__(self, *arguments, max_rollback_rows=1, copy_milliseconds=0, **options):
        super().__init__(*arguments, **options)
        self.max_rollback_rows, self.copy_seconds = max_rollback_rows, copy_milliseconds / 1000
        self.checkpoints, self.spare = {}, 0

    def decode(self, tokens, outputs, parents=(), meanwhile=None):
        self.spare = len(tokens) - 1 if len(tokens) <= self.max_rollback_rows else 0
        return super().decode(tokens, outputs, parents, meanwhile)

    def checkpoint_step(self, kind="mark"):
        if self.checkpoints.get(kind) != len(self.tokens):
            self.checkpoints[kind] = len(self.tokens)
            self.clock.now += self.copy_seconds

    def checkpoint_prompt(self, boundaries=(), *, and_restore=False):
        self.checkpoint_step("keep")

    def rewind(self, length):
        if length >= len(self.tokens):
            return
        self.checkpoints = {kind: at for kind, at in self.checkpoints.items() if at <= length}
        if len(self.tokens) - length > self.spare:
            length = max(self.checkpoints.values(), default=0)
            self.clock.now += self.copy_seconds
        self.spare = 0
        super().rewind(length)


class Letters:
    """Token n is the nth letter, unless `pieces` says otherwise."""

    suppressed = ()

    def __init__(self, pieces=()):
        self.pieces = dict(pieces)

    def piece(self, token):
        return self.pieces.get(token, bytes([96 + token]))

    def ends_reply(self, token):
        return token == END


class ErraticDrafter:
    """Any tokens, in any number, with any confidence."""

    name = "erratic"

    def __init__(self, seed):
        self.random = random.Random(seed)

    def start(self, tokens, salt):
        pass

    def index(self, tokens):
        pass

    def propose(self, tokens, draft, limit):
        return [
            DraftToken(self.random.randrange(VOCABULARY), self.name, self.random.random())
            for _ in range(self.random.randint(0, limit))
        ]


def model_drafter(model, name="draft"):
    return ModelDrafter(name, model, costs(model.milliseconds), clock=model.clock)


def adaptive(target, lookup=None, models=(), believed=None):
    records = {drafter.name: DrafterStats() for drafter in (lookup, *models) if drafter}
    return AdaptivePolicy(costs(believed or target.milliseconds), lookup, models, records)


def make_engine(target, policy, pieces=()):
    return Engine(target, Letters(pieces), policy, target.clock)


def together(scheduler, arrivals):
    """Return the Reply to each (first step, engine, prompt, request)."""
    waiting, seqs, events = sorted(arrivals, key=lambda each: each[0]), {}, {}
    for number in count():
        while waiting and waiting[0][0] <= number:
            _, engine, prompt, request = waiting.pop(0)
            seqs[engine] = engine.begin(prompt, request)
        if not (active := [seq for seq in seqs.values() if not seq.is_over]) and not waiting:
            break
        for seq, event in step(active, scheduler).items() if active else ():
            events.setdefault(seq, []).append(event)
    ordered = [seqs[engine] for _, engine, _, _ in arrivals]
    return [Reply([*events[seq], seq.finish()]) for seq in ordered]


class Reply:
    def __init__(self, events):
        *events, self.finished = events
        self.steps = [event for event in events if isinstance(event, Step)]
        self.pieces = [piece for event in (*self.steps, self.finished) for piece in event.pieces]
        self.text = "".join(piece.text for piece in self.pieces)
        self.tokens = list(self.finished.tokens)
        self.statistics = self.finished.statistics


class Outcome(Reply):
    def __init__(self, engine, prompt, sampling=GREEDY, **limits):
        super().__init__(engine.generate(prompt, Request(sampling=sampling, **limits)))
