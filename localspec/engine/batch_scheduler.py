"""The scheduler that divides the rows of one batch among several sequences.

Each sequence drafts as if the others were to send as many rows as it does, and their drafters run
in shared batches. The rows then go to the likeliest tokens of all. The objective in
spec_decode/objective.py, summed over the sequences and with the cost of the whole batch, decides
how many rows there are.
"""

from collections import abc
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate

from localspec.engine.costs.cost_model import CostModel, Timing
from localspec.engine.costs.speedup import SpeedupTracker
from localspec.engine.decoder import Clock, Decoder, Logits
from localspec.engine.sequence import Sequence
from localspec.engine.spec_decode.asks import SharedDrafting
from localspec.engine.spec_decode.draft import Candidate, Draft
from localspec.engine.spec_decode.policy import BatchShare, DraftPolicy
from localspec.runtime.batches.part import Part

_LONGEST_LEAD = 4.0  # A server never restarts its tracker, so old gains must not hide new losses.
_MAX_SHARES = 2  # One sequence may take twice its even share of rows. More would waste proposals.
_SIZE_STEP = 8  # Beyond the profiled sizes, few are tried, so that each is soon measured.


class BatchScheduler:
    """Each number of sequences has a cost model, which counts all their first rows as one row."""

    def __init__(
        self,
        decode: Callable[[Mapping[int, Part], Callable[[], None]], abc.Sequence[Logits]],
        target: Decoder,
        policy: DraftPolicy,
    ) -> None:
        self.decode, self._target = decode, target
        self._alone, self._is_adaptive = policy.costs, policy.is_adaptive
        # llama.cpp takes recurrent states through one pass only if each gets as many rows.
        self._even_rows = target.max_rollback_rows < target.max_batch
        self._speedups: dict[int, SpeedupTracker] = {}
        self._drafting = SharedDrafting()

    def costs(self, count: int, depth: int) -> CostModel | None:
        return self._speedup(count, depth).costs if self._alone else None

    def share(self, seqs: abc.Sequence[Sequence]) -> BatchShare:
        count, depth, target = len(seqs), mean_depth(seqs), self._target
        rows = target.max_outputs // count
        if self._even_rows:
            rows = min(rows, target.max_rollback_rows, *(seq.budget().rows for seq in seqs))
        if not self._is_adaptive:
            return BatchShare(rows)
        if not self._even_rows:
            rows = min(_MAX_SHARES * rows, target.max_outputs - count + 1)
        speedup, sizes = self._speedup(count, depth), range(1, rows + 1)
        whole = speedup.costs.curve([1 + count * (size - 1) for size in sizes], depth)
        seconds = {size: whole[size - 1] / count for size in sizes}
        return BatchShare(rows, seconds, speedup, partial(self._drafting.share, count))

    def draft(self, seqs: abc.Sequence[Sequence], clock: Clock) -> list[Draft]:
        share = self.share(seqs)._replace(drafting=self._drafting.next_share)
        depth = mean_depth(seqs)
        if share.speedup and share.speedup.is_plain_due(depth):
            share = share._replace(rows=1)
        budgets = [seq.budget(share) for seq in seqs]
        askers = [
            seq.policy.candidates(seq.tokens, budget)
            for seq, budget in zip(seqs, budgets, strict=True)
        ]
        found = self._drafting.answer(askers, clock)
        most = [budget.rows - 1 for budget in budgets]
        candidates = [
            own.ranked(budget.rows - 1, budget.branches)
            for own, budget in zip(found, budgets, strict=True)
        ]
        if share.speedup:
            self._drafting.observe(sum(own.propose_seconds for own in found))
            extras = self._best_extras(candidates, most, share.speedup, depth)
        else:
            longest = max(map(len, candidates))
            extras = [longest if self._even_rows else len(own) for own in candidates]
        return [Draft.of(own, 1 + extra) for own, extra in zip(candidates, extras, strict=True)]

    def observe(self, tokens: int, timing: Timing) -> None:
        if self._alone:
            counted = timing._replace(rows=timing.counted_rows)
            self._speedup(timing.num_seqs, timing.depth).observe(tokens / timing.num_seqs, counted)

    def _best_extras(
        self,
        candidates: abc.Sequence[abc.Sequence[Candidate]],
        most: abc.Sequence[int],
        speedup: SpeedupTracker,
        depth: int,
    ) -> list[int]:
        """Return the rows that each sequence gets beyond its first."""
        # Each row that could be added has its probability, which is 0 for padding.
        rows = [
            (own[place].probability if place < len(own) else 0.0, seq_index)
            for place in range(max(most))
            for seq_index, own in enumerate(candidates)
            if place < most[seq_index]
        ]
        if not self._even_rows:
            rows.sort(key=lambda row: -row[0])
        gains = list(accumulate((probability for probability, _ in rows), initial=0.0))
        table = speedup.costs.table(depth)
        rate = speedup.rate * len(candidates) / table[1]
        if speedup.shapes.matter(depth):
            table = speedup.shapes.added_to(table, rate)
            speedup.shapes.observe([probability for probability, _ in rows])
        sizes = (size for size in table if size <= len(gains))
        best = max(sizes, key=lambda size: gains[size - 1] - rate * table[size])
        extras = [0] * len(candidates)
        for _, seq_index in rows[: best - 1]:
            extras[seq_index] += 1
        return extras

    def _speedup(self, count: int, depth: int) -> SpeedupTracker:
        if count not in self._speedups:
            assert self._alone is not None
            most = self._target.max_outputs
            if self._even_rows:
                most = min(most, count * self._target.max_rollback_rows)
                sizes = list(range(count, most + 1, count))
            else:
                known = self._alone.table(depth)
                beyond = range(max(known) + _SIZE_STEP, most + 1, _SIZE_STEP)
                sizes = [count, *(size for size in (*known, *beyond) if count < size <= most)]
            seconds = zip(sizes, self._alone.curve(sizes, depth), strict=True)
            table = {size - count + 1: each for size, each in seconds}
            costs = CostModel.assumed(table, depth, self._alone.reshape)
            self._speedups[count] = SpeedupTracker(costs, _LONGEST_LEAD)
        return self._speedups[count]


def mean_depth(seqs: abc.Sequence[Sequence]) -> int:
    return sum(len(seq.tokens) for seq in seqs) // len(seqs)
