"""The default draft policy, which builds each draft token by token to maximise the objective."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, takewhile
from operator import itemgetter, mul
from typing import NamedTuple

from localspec.engine.costs.cost_model import CostModel, Timing
from localspec.engine.costs.speedup import SpeedupTracker
from localspec.engine.request import Request
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.acceptance import Forecast, mean_acceptance
from localspec.engine.spec_decode.drafter import (
    Branch,
    Candidate,
    Draft,
    DraftToken,
    Lookup,
    NeuralDrafter,
)
from localspec.engine.spec_decode.drafter_state import DrafterState, DrafterStats
from localspec.engine.spec_decode.loss_limit import LossLimit
from localspec.engine.spec_decode.model_free import GRAMMAR, ModelFreeDrafter
from localspec.engine.spec_decode.objective import DraftEstimate, DraftObjective
from localspec.engine.spec_decode.policy import StepBudget
from localspec.engine.spec_decode.reply_lengths import ReplyLengths
from localspec.engine.spec_decode.rollback import RollbackCosts, VerifyCost

# A shared batch may have a spare row, so it gets even the model-free tokens that are this likely.
_SPARE_ROW_PROBABILITY = 0.2


class _Drafted(NamedTuple):
    proposal: DraftToken
    probability: float
    alternatives: Sequence[float]


class AdaptivePolicy:
    is_adaptive = True

    def __init__(
        self,
        costs: CostModel,
        lookup: Lookup | None,
        models: Sequence[NeuralDrafter],
        stats: Mapping[str, DrafterStats],
    ) -> None:
        """`stats` has an entry for each drafter's name, which the policy keeps up to date."""
        self.costs = costs
        self._speedup, self._rollback = SpeedupTracker(costs), RollbackCosts(costs)
        self._model_free = ModelFreeDrafter(lookup)
        self._stats = {GRAMMAR: DrafterStats(), **stats}
        self._states = [DrafterState(model, stats[model.name]) for model in models]
        self._prompt_length = self._generated = 0
        self._lengths, self._limit = ReplyLengths(), LossLimit()
        # Every token that was proposed in this step, verified or not, is here with its position.
        self._proposals: list[tuple[int, DraftToken]] = []
        self._draft: list[_Drafted] = []
        # What steps have shown waits for `activate`.
        self._unlearned: list[Callable[[], None]] = []
        self._unused_odds: list[float] = []  # of the model-free tokens that could follow the draft
        self.propose_seconds = 0.0
        """The drafters expected this step's proposals to take so long."""

    @property
    def pauses(self) -> dict[str, str]:
        """Say for each drafter what most often kept it from drafting in this reply."""
        counts = {state.drafter.name: state.pauses for state in self._states if state.pauses}
        return self._model_free.pauses | {
            name: it.most_common(1)[0][0] for name, it in counts.items()
        }

    def start(self, tokens: Sequence[int], sampler: Sampler, request: Request, cached: int) -> None:
        self._learn()
        if self._generated:
            self._lengths.add(self._generated)
        self._prompt_length, self._generated = len(tokens), 0
        self._speedup.restart()
        for stats in self._stats.values():
            stats.acceptance.forget_recent()
        self._model_free.start(tokens, sampler, request)
        prefill = self.costs.seconds(len(tokens) - cached, (len(tokens) + cached) // 2)
        self._limit = LossLimit(prefill)
        for state in self._states:
            state.start(tokens, sampler)

    def activate(self, tokens: Sequence[int], budget: StepBudget) -> Sequence[NeuralDrafter]:
        self._learn()
        self._model_free.index(tokens)
        if not self._states:
            return ()
        self._generated = len(tokens) - self._prompt_length
        horizon = min(budget.max_new_tokens, self._lengths.remaining(self._generated))
        verify_cost, plain, speedup = self._step_costs(tokens, budget._replace(num_replay_tokens=0))
        objective = DraftObjective(verify_cost, speedup.min_rate / plain, budget)
        woken, entry = [], speedup.shapes.entry_seconds()
        for state in self._states:
            # Nothing delays the first token.
            was_active, spare = state.active, self._limit.spare_seconds if self._generated else 0.0
            state.update(tokens, objective, plain, horizon, entry, spare)
            if not was_active and (state.active or state.probing):
                woken.append(drafter := state.drafter)
                self._limit.spend(0.0 if drafter.reads_states else drafter.backlog_seconds(tokens))
        return woken

    def draft(self, tokens: Sequence[int], budget: StepBudget) -> Draft:
        if self._speedup.is_plain_due(len(tokens)):
            self._proposals, self.propose_seconds = [], 0.0
            return Draft()
        verify_cost, plain, speedup = self._step_costs(tokens, budget)
        if not speedup.shapes.are_dear(len(tokens)):
            budget = budget._replace(rows=self._affordable_rows(len(tokens), budget, verify_cost))
        rate = speedup.rate / plain
        if speedup.shapes.matter(len(tokens)):
            seconds = speedup.shapes.added_to(verify_cost.batches, rate, budget.num_replay_tokens)
            verify_cost = VerifyCost(seconds, verify_cost.rollbacks, holds_shape=True)
        estimate = self._build_draft(tokens, DraftObjective(verify_cost, rate, budget))
        ranked = self._ranked(budget)
        if verify_cost.holds_shape:
            step = len(tokens), budget.rows, ranked, self._unused_odds, estimate.survival, rate
            self._unlearned.append(partial(self._observe_rows, *step))
        return Draft.of(ranked, estimate.best_rows)

    def candidates(self, tokens: Sequence[int], budget: StepBudget) -> Sequence[Candidate]:
        """The batch scheduler prices a shared batch as a whole."""
        verify_cost, plain, speedup = self._step_costs(tokens, budget)
        objective = DraftObjective(verify_cost, speedup.rate / plain, budget)
        self._build_draft(tokens, objective, is_batched=True)
        return self._ranked(budget)

    def observe(self, produced: Sequence[int], timing: Timing) -> None:
        seconds, won = timing.step_seconds / timing.num_seqs, 0.0
        if timing.num_seqs == 1:
            rows, depth, target_seconds = timing[:3]
            plain = self.costs.plain_beside(rows, depth, target_seconds, timing.replayed)
            won = len(produced) * plain - timing.step_seconds
            self._speedup.observe(len(produced), timing)
            self._rollback.observe(timing.checkpoint_seconds)
        self._limit.earn(seconds + won, won)
        self._unlearned.append(partial(self._record, self._proposals, produced, seconds, won))

    def _learn(self) -> None:
        lessons, self._unlearned = self._unlearned, []
        for lesson in lessons:
            lesson()

    def _record(
        self,
        proposals: Sequence[tuple[int, DraftToken]],
        produced: Sequence[int],
        seconds: float,
        won: float,
    ) -> None:
        # A proposal can be scored without a row of its own, if all before it were accepted.
        for position, proposal in proposals:
            if position < len(produced):
                stats = self._stats[proposal.drafter]
                stats.acceptance.record(proposal, proposal.token == produced[position])
                stats.alternatives.record(proposal, produced[position])
        for state in self._states:
            state.observe(len(produced), seconds, won)

    def _affordable_rows(self, depth: int, budget: StepBudget, verify_cost: VerifyCost) -> int:
        """Each row is taken to need a proposal of the dearest active drafter, and to be lost."""
        batches, rollbacks, _ = verify_cost
        change = self.costs.reshape_seconds
        held = self._speedup.shapes.held_rows(budget.num_replay_tokens)
        costs = [state.drafter.propose_cost(depth) for state in self._states if state.active]

        def waste(rows: int) -> float:
            proposals = (cost.first_seconds + (rows - 2) * cost.later_seconds for cost in costs)
            verifying = batches[rows] - batches[1] + rollbacks.get(rows, 0.0)
            return verifying + max(proposals, default=0.0) + (0.0 if rows == held else change)

        sizes = (rows for rows in sorted(batches, reverse=True) if rows <= budget.rows)
        return next((rows for rows in sizes if waste(rows) <= self._limit.spare_seconds), 1)

    def _build_draft(
        self, tokens: Sequence[int], objective: DraftObjective, *, is_batched: bool = False
    ) -> DraftEstimate:
        self._proposals, self._draft, self.propose_seconds = [], [], 0.0
        estimate = objective.plain
        while more := self._propose(tokens, objective, estimate, is_batched=is_batched):
            for proposal in more:
                stats = self._stats[proposal.drafter]
                odds = stats.acceptance.probability(proposal)
                others = stats.alternatives.probabilities(proposal) if proposal.alternatives else ()
                estimate = objective.extended(estimate, [odds], others)
                self._draft.append(_Drafted(proposal, odds, others))
        return estimate

    def _observe_rows(
        self,
        depth: int,
        rows: int,
        ranked: Sequence[Candidate],
        unused_odds: Sequence[float],
        survival: float,
        rate: float,
    ) -> None:
        """Note what each row could have added, net of its proposal, in a batch of any size."""
        later = {
            state.drafter.name: state.drafter.propose_cost(depth).later_seconds
            for state in self._states
        }
        gains = [
            probability - rate * later.get(each.drafter, 0.0) * isinstance(each, DraftToken)
            for probability, each in ranked
        ]
        endings = [list(accumulate(unused_odds, mul, initial=survival))[1:]]
        for state in self._states:
            if state.active:
                odds, cost = mean_acceptance(state.forecast), rate * later[state.drafter.name]
                ending = (survival * odds**ahead - cost for ahead in range(1, rows))
                endings.append(list(takewhile(lambda gain: gain > 0, ending)))
        gains += max(endings, key=sum)
        self._speedup.shapes.observe(sorted((max(0.0, gain) for gain in gains), reverse=True))

    def _propose(
        self,
        tokens: Sequence[int],
        objective: DraftObjective,
        estimate: DraftEstimate,
        *,
        is_batched: bool,
    ) -> list[DraftToken]:
        """Extend the draft with model-free tokens or a model's, or return nothing to end it."""
        position, limit = estimate.length, objective.max_draft_length - estimate.length
        self._unused_odds = []
        if limit == 0:
            return []
        draft = [each.proposal.token for each in self._draft]
        copied = self._model_free.propose(tokens, draft, limit)
        odds = [self._probability(proposal) for proposal in copied]
        self._unused_odds = odds
        with_copied = objective.extended(estimate, odds) if odds else estimate
        best, num_copied, model = with_copied.value, with_copied.best_length - position, None

        # Each model may propose now, or after one model-free token. A probe goes before all else.
        for state in self._states:
            if state.probing and position == 0:
                model = state.drafter
                break
            if not state.active:
                continue
            cost = state.drafter.propose_cost(len(tokens), draft)
            forecast = _beside_lookup(state.forecast, odds[0]) if odds else state.forecast
            if (value := objective.of_proposing(estimate, forecast, cost)) > best:
                best, model = value, state.drafter
            if not copied:
                continue
            after_one = objective.extended(estimate, odds[:1])
            cost = state.drafter.propose_cost(len(tokens), [*draft, copied[0].token])
            if (value := objective.of_proposing(after_one, state.forecast, cost)) > best:
                best, num_copied, model = value, 1, None

        if model is None:
            spare = estimate.best_rows - 1 - position  # These rows would otherwise be padding.
            if is_batched and not num_copied:
                survivals = (estimate.survival * each for each in accumulate(odds, mul))
                spare = sum(each >= _SPARE_ROW_PROBABILITY for each in survivals)
            proposals = copied[: max(num_copied, spare, 0)]
            self._proposals += enumerate(proposals or copied[:1], position)
            return proposals
        self.propose_seconds += model.propose_cost(len(tokens), draft).first_seconds
        proposals = model.propose(tokens, draft, limit)
        if proposals and copied and proposals[0].token == copied[0].token:
            proposals[0] = proposals[0]._replace(lookup_agrees=True)
        self._proposals += [*enumerate(copied[:1], position), *enumerate(proposals, position)]
        return proposals

    def _ranked(self, budget: StepBudget) -> list[Candidate]:
        """Sort the draft and its branches by probability, which keeps each after its parent."""
        survival, chain, leaves = 1.0, list[Candidate](), list[Candidate]()
        for position, (proposal, odds, others) in enumerate(self._draft):
            for (token, _), probability in zip(proposal.alternatives, others, strict=True):
                leaves.append((survival * probability, Branch(position, token, proposal.drafter)))
            survival *= odds
            chain.append((survival, proposal))
        return _likeliest(chain + _likeliest(leaves, budget.branches), budget.rows - 1)

    def _probability(self, proposal: DraftToken) -> float:
        return self._stats[proposal.drafter].acceptance.probability(proposal)

    def _step_costs(
        self, tokens: Sequence[int], budget: StepBudget
    ) -> tuple[VerifyCost, float, SpeedupTracker]:
        """Return the time of each batch size, the time of a plain step, and the recent rate."""
        if (share := budget.share) and share.speedup:
            return VerifyCost(share.seconds, {}), share.seconds[1], share.speedup
        plain = self.costs.seconds(1, len(tokens))
        return self._rollback.verify_cost(len(tokens), budget), plain, self._speedup


def _likeliest(candidates: list[Candidate], count: int) -> list[Candidate]:
    return sorted(candidates, key=itemgetter(0), reverse=True)[:count]


def _beside_lookup(forecast: Forecast, lookup_odds: float) -> Forecast:
    """Where lookup is probably right the text is predictable, so a model does better as well."""
    if lookup_odds < 0.5:
        return forecast
    return [(share, 1 - (1 - odds) * (1 - lookup_odds)) for share, odds in forecast]
