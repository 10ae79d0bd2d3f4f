"""Real replies with a draft model's real logits, and stand-ins that replay them on any clock."""

from typing import NamedTuple

import numpy as np

from benchmarks.support.loading import open_llm
from benchmarks.support.workloads import GREEDY
from localspec.drafters.kinds.model import ModelDrafter
from localspec.engine.costs.cost_model import CostModel
from localspec.engine.decoder import prefill_all
from localspec.engine.request import Request
from localspec.engine.spec_decode.drafter import ProposeCost
from localspec.runtime.batches.prefill_time import PrefillTime
from localspec.runtime.batches.tree import Tree

KEPT_LOGITS, BLOCK_ROWS = 64, 8
_FAR_BEHIND = -100.0


class Trace(NamedTuple):
    """Tokens are numbered afresh, so that replaying needs only a small vocabulary."""

    vocabulary_size: int
    prompt: list[int]
    reply: list[int]
    ids: np.ndarray
    """[reply, KEPT_LOGITS]: the draft's likeliest tokens, given the reply up to there."""
    logits: np.ndarray


def record(pair, draft, prompts, max_tokens):
    with open_llm(draft, "none") as drafter:
        for prompt in prompts:
            request = Request(sampling=GREEDY, max_tokens=max_tokens)
            *_, finished = pair.engine.generate(prompt, request)
            reply, context, rows = list(finished.tokens), drafter.pair.engine.target, []
            context.rewind(0)
            prefill_all(context, prompt[:-1])
            text = [prompt[-1], *reply[:-1]]
            for start in range(0, len(text), context.max_outputs):
                batch = text[start : start + context.max_outputs]
                rows.append(context.decode(batch, len(batch)).copy())
            logits = np.concatenate(rows)
            ids = np.argpartition(-logits, KEPT_LOGITS)[:, :KEPT_LOGITS]
            kept = np.take_along_axis(logits, ids, 1)
            used = np.unique([*prompt, *reply, *ids.flat])
            prompt, reply, ids = (np.searchsorted(used, each) for each in (prompt, reply, ids))
            yield Trace(len(used), prompt.tolist(), reply.tolist(), ids, kept)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Recording:
    """A decoder whose logits depend on the position alone, and whose steps follow a curve.

    After a wrong proposal a real draft would be surer or less sure than it was on the true text.
    Nothing there can be accepted, so this affects only where a doomed draft ends.
    """

    capacity, max_batch, max_outputs, max_branches = 2**20, 512, 32, 0
    max_rollback_rows, needs_checkpoints, suppressed, index = max_batch, False, (), 0

    def __init__(self, seconds_by_rows, clock, vocabulary_size, reshape, *, is_draft):
        self.vocabulary_size, self.tokens, self.trace = vocabulary_size, [], None
        self._costs, self._clock = CostModel.measured(seconds_by_rows), clock
        self._is_draft, self._reshape, self._shape = is_draft, reshape, None
        self.seconds, self.prefill_time = 0.0, PrefillTime()

    def decode(self, tokens, outputs, parents=(), meanwhile=None):
        self._rows = tokens[len(tokens) - len(parents) - 1 :]
        self.tokens += tokens[: len(tokens) - len(parents)]
        if meanwhile and self._reshape:  # Only a GPU has that cost.
            meanwhile()
        shape, root = (len(tokens), outputs), len(self.tokens) - 1
        seconds = self._costs.seconds(shape[0], 0) + self._reshape * (shape != self._shape)
        self._clock.now += seconds
        self._shape, self.seconds = shape, self.seconds + seconds
        ends = range(root + 1 - outputs, root + 1)
        ends = [root + depth for depth in Tree(parents).depths] if parents else ends
        logits = np.full((len(ends), self.vocabulary_size), _FAR_BEHIND, np.float32)
        trace = self.trace
        for row, end in zip(logits, ends, strict=True):
            index = min(end + 1 - len(trace.prompt), len(trace.reply) - 1)
            if self._is_draft:
                row[trace.ids[index]] = trace.logits[index]
            else:
                row[trace.reply[index]] = 0
        return logits

    def score(self, texts):
        return [self.decode(texts[self.index], 1)[0]]

    def wait(self):
        pass

    def checkpoint_step(self):
        pass

    def commit(self, path):
        self.tokens += [self._rows[row] for row in path]

    def rewind(self, length):
        del self.tokens[length:]

    def piece(self, token):
        return b"word"

    def ends_reply(self, token):
        return False


class BlockHead(ModelDrafter):
    """One pass scores a block, whose places do not depend on each other's tokens.

    Its logits are the draft model's on the true text, so it is better at the later places than any
    real head would be.
    """

    reads_states = drafts_blocks = True
    _depth = 0

    def backlog_seconds(self, tokens):
        return 0.0

    def prefill(self, tokens):
        return iter(())

    def propose_cost(self, depth, draft=()):
        seconds = self._costs.seconds(BLOCK_ROWS, depth) * (depth != self._depth)
        return ProposeCost(seconds, 0.0, max(0, BLOCK_ROWS - 1 - len(draft)))

    def scores(self, tokens, draft):
        yield from ()
        if len(tokens) != self._depth:
            self._depth, self._decoder.tokens = len(tokens), tokens[:-1]
            self._block = self._decoder.decode(tokens[-1:] * BLOCK_ROWS, BLOCK_ROWS)
        return self._block[len(draft)]

    def propose(self, tokens, draft):
        return (yield from super().propose(tokens, draft)) if len(draft) < BLOCK_ROWS - 1 else None
