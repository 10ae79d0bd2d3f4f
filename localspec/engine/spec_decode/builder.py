"""Growing one step's candidates: a trunk token by token, and then the branches that are free."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter, mul

from localspec.engine.spec_decode.acceptance import Forecast
from localspec.engine.spec_decode.asks import Asking
from localspec.engine.spec_decode.draft import Candidate, CandidateTree, Path
from localspec.engine.spec_decode.drafter import DraftToken, NeuralDrafter, ProposeCost
from localspec.engine.spec_decode.drafter_state import DrafterState, DrafterStats, Proposed
from localspec.engine.spec_decode.model_free import ModelFreeDrafter
from localspec.engine.spec_decode.objective import DraftObjective

# A shared batch may have a spare row, so it gets even the model-free tokens that are this likely.
_SPARE_ROW_PROBABILITY = 0.2

_Vote = tuple[DraftToken, float]  # with the odds that it is accepted


class DraftBuilder:
    def __init__(
        self,
        tokens: Sequence[int],
        objective: DraftObjective,
        model_free: ModelFreeDrafter,
        states: Sequence[DrafterState],
        stats: Mapping[str, DrafterStats],
    ) -> None:
        self._tokens, self._objective, self._budget = tokens, objective, objective.budget
        self._model_free, self._states, self._stats = model_free, states, stats
        self.candidates, self.estimate, self._trunk = CandidateTree(), objective.plain, Path()
        self.proposed: list[Proposed] = []
        """All that was proposed is here, whether or not it is a candidate."""
        self.unused_odds: list[float] = []
        """These belong to the model-free tokens that could follow the trunk."""

    def build(self) -> Asking[CandidateTree]:
        while (yield from self._grow_trunk()):
            pass
        chosen = self.ranked()[: self.estimate.best_rows - 1] if self._budget.branches else []
        for each in chosen:
            if each.is_alternative:  # What follows it must be as likely as the row that it takes.
                yield from self._grow_branch(each, chosen[-1].probability)
        return self.candidates

    def ranked(self) -> list[Candidate]:
        return self.candidates.ranked(self._budget.rows - 1, self._budget.branches)

    def _add(self, *votes: _Vote) -> None:
        """The trunk gains the first token. The others for its place may become branches."""
        before, (proposal, odds) = self._trunk, votes[0]
        self._trunk, others = self.candidates.add(before, proposal, odds), []
        for other, chance in self._alternatives(votes) if self._budget.branches else ():
            if (*before, other.token) not in self.candidates.by_path:
                self.candidates.add(before, other, chance, is_alternative=True)
                others.append(chance)
        self.estimate = self._objective.extended(self.estimate, [odds], others)

    def _alternatives(self, votes: Sequence[_Vote]) -> Iterator[_Vote]:
        yield from votes[1:]
        for each, _ in votes:
            others = self._stats[each.drafter].alternatives.probabilities(each)
            for (token, confidence), odds in zip(each.alternatives, others, strict=True):
                yield DraftToken(token, each.drafter, confidence), odds

    def _grow_branch(self, first: Candidate, floor: float) -> Asking[None]:
        """A block head goes on from its own alternatives, and lookup from any other."""
        path, limit = first.path, self._objective.max_draft_length
        blocks = {it.drafter.name: it.drafter for it in self._states if it.drafter.drafts_blocks}
        model = blocks.get(first.proposal.drafter)
        while len(path) < limit and self.candidates.by_path[path].probability >= floor:
            if model:
                proposal = yield from self._ask(model, path)
                more = [proposal] if proposal else []
            else:
                more = self._model_free.propose(self._tokens, path, limit - len(path))
            for proposal in more:
                self.proposed.append(Proposed(path, proposal, on_branch=True))
                odds = self._stats[proposal.drafter].on_branches.probability(proposal)
                path = self.candidates.add(path, proposal, odds)
            if not (model and more):
                return

    def _grow_trunk(self) -> Asking[bool]:
        """Add model-free tokens, or ask a model for one. Return False once the trunk has ended."""
        draft, estimate = self._trunk, self.estimate
        limit, self.unused_odds = self._objective.max_draft_length - len(draft), []
        if limit == 0:
            return False
        copied = self._model_free.propose(self._tokens, draft, limit)
        odds = [self._stats[each.drafter].acceptance.probability(each) for each in copied]
        self.unused_odds = odds
        model, num_copied = self._choose(copied, odds)
        if model is None:
            spare = estimate.best_rows - 1 - len(draft)  # These rows would otherwise be padding.
            if self._budget.share and not num_copied:
                survivals = (estimate.survival * each for each in accumulate(odds, mul))
                spare = sum(each >= _SPARE_ROW_PROBABILITY for each in survivals)
            proposals = copied[: max(num_copied, spare, 0)]
            self._note(proposals or copied[:1])
            for vote in zip(proposals, odds, strict=False):
                self._add(vote)
            return bool(proposals)
        self._note(copied[:1])
        if (proposal := (yield from self._ask(model, draft))) is None:
            return False
        agrees = bool(copied) and proposal.token == copied[0].token
        self._note([proposal := proposal._replace(lookup_agrees=agrees)])
        chance = self._stats[proposal.drafter].acceptance.probability(proposal)
        votes = [(proposal, chance)]
        if copied and not agrees:  # A small head seldom learns to copy, so lookup may know better.
            votes.append(_doubted(copied[0], odds[0], chance))
        self._add(*sorted(votes, key=itemgetter(1), reverse=True))
        return True

    def _choose(
        self, copied: Sequence[DraftToken], odds: Sequence[float]
    ) -> tuple[NeuralDrafter | None, int]:
        """Return the model that proposes next, or else how many copied tokens come next."""
        objective, estimate, draft = self._objective, self.estimate, self._trunk
        with_copied = objective.extended(estimate, odds) if odds else estimate
        best, num_copied, model = with_copied.value, with_copied.best_length - len(draft), None
        # Each model may propose now, or after one model-free token. A probe goes before all else.
        for state in self._states:
            if state.probing and not draft:
                return state.drafter, 0
            if not state.active:
                continue
            cost = self._cost(state.drafter, draft)
            forecast = _beside_lookup(state.forecast, odds[0]) if odds else state.forecast
            if (value := objective.of_proposing(estimate, forecast, cost)) > best:
                best, model = value, state.drafter
            if not copied:
                continue
            after_one = objective.extended(estimate, odds[:1])
            cost = self._cost(state.drafter, (*draft, copied[0].token))
            if (value := objective.of_proposing(after_one, state.forecast, cost)) > best:
                best, num_copied, model = value, 1, None
        return model, num_copied

    def _cost(self, model: NeuralDrafter, draft: Path) -> ProposeCost:
        return self._budget.shared(model.propose_cost(len(self._tokens), draft))

    def _ask(self, model: NeuralDrafter, draft: Path) -> Asking[DraftToken | None]:
        cost = model.propose_cost(len(self._tokens), draft)
        self.candidates.propose_seconds += cost.first_seconds
        return model.propose(self._tokens, draft)

    def _note(self, proposals: Sequence[DraftToken]) -> None:
        before = self._trunk
        for proposal in proposals:
            self.proposed.append(Proposed(before, proposal))
            before += (proposal.token,)


def _doubted(copy: DraftToken, odds: float, against: float) -> _Vote:
    """Lookup's tokens count only if a model's other token, whose odds are `against`, is wrong."""
    others = [(other, (1 - against) * each) for other, each in copy.alternatives]
    return copy._replace(alternatives=others), (1 - against) * odds


def _beside_lookup(forecast: Forecast, lookup_odds: float) -> Forecast:
    """Where lookup is probably right the text is predictable, so a model does better as well."""
    if lookup_odds < 0.5:
        return forecast
    return [(share, 1 - (1 - odds) * (1 - lookup_odds)) for share, odds in forecast]
