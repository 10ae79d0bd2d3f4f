"""The cost-aware scheduler: each step, the draft with the best expected tokens per second."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul

from localspec.engine.acceptance import Outlook
from localspec.engine.costs import StepCosts
from localspec.engine.drafters.base import Branch, CostlyDrafter, Draft, Drafter, Guess, Node
from localspec.engine.drafters.free import GRAMMAR, FreeDrafter
from localspec.engine.gate import Gate, TrackRecord
from localspec.engine.pace import Pace
from localspec.engine.payoff import Payoff, Prospect
from localspec.engine.rollback import Prices, RollbackCosts
from localspec.engine.sampler import Sampler
from localspec.engine.scheduler import Room, Timing

_EXPECTED_REPLY = 256  # tokens
_WORTH_BIDDING = 0.2  # A free guess this likely is offered to a crowd, which may have a cheap row.


class AdaptiveScheduler:
    is_adaptive = True

    def __init__(
        self,
        costs: StepCosts,
        lookup: Drafter | None,
        models: Sequence[CostlyDrafter],
        records: Mapping[str, TrackRecord],
    ) -> None:
        """`records` has one for each drafter's name, and is kept up to date."""
        self.costs = costs
        self._pace, self._rollback = Pace(costs), RollbackCosts(costs)
        self._free = FreeDrafter(lookup)
        self._records = {GRAMMAR: TrackRecord(), **records}
        self._gates = [Gate(model, records[model.name]) for model in models]
        self._prompt_length = 0
        self._guesses: list[tuple[int, Guess]] = []
        """Every guess of this step, sent or not, with its position in the draft."""
        self._draft: list[Guess] = []
        self.quoted_seconds = 0.0
        """This is what the drafters said that this step's guesses would cost."""

    def start(self, tokens: Sequence[int], sampler: Sampler, prediction: Sequence[int]) -> None:
        self._prompt_length = len(tokens)
        self._pace.restart()
        for record in self._records.values():
            record.acceptance.forget_recent()
        self._free.start(tokens, sampler, prediction)
        for gate in self._gates:
            gate.drafter.start(tokens, sampler)
            gate.awake = gate.probing = False

    def wake(self, tokens: Sequence[int], room: Room) -> Sequence[CostlyDrafter]:
        if not self._gates:
            return ()
        written = len(tokens) - self._prompt_length
        # A reply that has run long is expected to run as long again.
        horizon = min(room.tokens, max(_EXPECTED_REPLY - written, written))
        prices, plain, pace = self._market(tokens, room._replace(owed=0))
        payoff = Payoff(prices, pace.least_price / plain, room)
        paused = [gate for gate in self._gates if not gate.awake]
        for gate in self._gates:
            gate.review(tokens, payoff, plain, horizon)
        return [gate.drafter for gate in paused if gate.awake or gate.probing]

    def draft(self, tokens: Sequence[int], room: Room) -> Draft:
        if self._pace.is_plain_due(len(tokens)):
            self._guesses, self.quoted_seconds = [], 0.0
            return Draft()
        rows = self._gather(tokens, room).best_rows
        return Draft.of(self._nodes(room), rows)

    def bid(self, tokens: Sequence[int], room: Room) -> Sequence[Node]:
        self._gather(tokens, room)
        return self._nodes(room)

    def observe(self, produced: Sequence[int], timing: Timing) -> None:
        if timing.company == 1:
            self._pace.observe(len(produced), timing)
            self._rollback.observe(timing.checkpoint_seconds)
        # A guess need not be sent to be judged, as long as all before it came true.
        for position, guess in self._guesses:
            if position < len(produced):
                record = self._records[guess.drafter]
                record.acceptance.record(guess, guess.token == produced[position])
                record.rivals.record(guess, produced[position])
        for gate in self._gates:
            gate.passed(len(produced), timing.step_seconds / timing.company)

    def _gather(self, tokens: Sequence[int], room: Room) -> Prospect:
        """Make this step's guesses."""
        self._guesses, self._draft, self.quoted_seconds = [], [], 0.0
        prices, plain, pace = self._market(tokens, room)
        payoff = Payoff(prices, pace.price / plain, room)
        prospect = payoff.plain
        while more := self._next_guesses(tokens, payoff, prospect, bidding=bool(room.share)):
            for guess in more:
                rivals = self._rival_probabilities(guess)
                prospect = payoff.extended(prospect, [self._probability(guess)], rivals)
            self._draft += more
        return prospect

    def _next_guesses(
        self, tokens: Sequence[int], payoff: Payoff, prospect: Prospect, *, bidding: bool
    ) -> list[Guess]:
        """Choose between lookup's guesses, a model's, and ending the draft here."""
        position, limit = prospect.length, payoff.max_guesses - prospect.length
        if limit == 0:
            return []
        draft = [guess.token for guess in self._draft]
        copied = self._free.propose(tokens, draft, limit)
        odds = [self._probability(guess) for guess in copied]
        copying = payoff.extended(prospect, odds)
        best, take, chosen = copying.value, copying.best_length - position, None

        for gate in self._gates:
            if gate.probing and position == 0:
                chosen = gate
                break
            if not gate.awake:
                continue
            quote = gate.drafter.quote(len(tokens), draft)
            outlook = _beside_lookup(gate.outlook, odds[0]) if odds else gate.outlook
            if (value := payoff.of_asking(prospect, outlook, quote)) > best:
                best, chosen = value, gate
            if not copied:
                continue
            after_one_copy = payoff.extended(prospect, odds[:1])
            quote = gate.drafter.quote(len(tokens), [*draft, copied[0].token])
            if (value := payoff.of_asking(after_one_copy, gate.outlook, quote)) > best:
                best, take, chosen = value, 1, None

        if chosen is None:
            # Guesses that fill rows which would be padding cost nothing.
            spare = prospect.best_rows - 1 - position
            if bidding and not take:
                survivals = accumulate(odds, mul)
                spare = sum(prospect.survival * each >= _WORTH_BIDDING for each in survivals)
            guesses = copied[: max(take, spare, 0)]
            self._guesses += enumerate(guesses or copied[:1], position)
            return guesses
        self.quoted_seconds += chosen.drafter.quote(len(tokens), draft).first_seconds
        guesses = chosen.drafter.propose(tokens, draft, limit)
        if guesses and copied and guesses[0].token == copied[0].token:
            guesses[0] = guesses[0]._replace(seconded=True)
        self._guesses += [*enumerate(copied[:1], position), *enumerate(guesses, position)]
        return guesses

    def _nodes(self, room: Room) -> list[Node]:
        """The likeliest first. None is likelier than those that it follows."""
        survival, chain, leaves = 1.0, list[Node](), list[Node]()
        for position, guess in enumerate(self._draft):
            odds = self._rival_probabilities(guess)
            for (token, _), probability in zip(guess.rivals, odds, strict=True):
                leaves.append((survival * probability, Branch(position, token, guess.drafter)))
            survival *= self._probability(guess)
            chain.append((survival, guess))
        return _likeliest(chain + _likeliest(leaves, room.branches), room.rows - 1)

    def _rival_probabilities(self, guess: Guess) -> list[float]:
        return self._records[guess.drafter].rivals.probabilities(guess)

    def _probability(self, guess: Guess) -> float:
        return self._records[guess.drafter].acceptance.probability(guess)

    def _market(self, tokens: Sequence[int], room: Room) -> tuple[Prices, float, Pace]:
        """What batches cost this reply, what a plain step does, and what time is worth."""
        if room.share and room.share.pace:
            return Prices(room.share.seconds, {}), room.share.seconds[1], room.share.pace
        plain = self.costs.seconds(1, len(tokens))
        return self._rollback.prices(len(tokens), room), plain, self._pace


def _likeliest(nodes: list[Node], count: int) -> list[Node]:
    return sorted(nodes, key=lambda node: -node[0])[:count]


def _beside_lookup(outlook: Outlook, lookup_odds: float) -> Outlook:
    """Where lookup is probably right the text is predictable, so a model does better as well."""
    if lookup_odds < 0.5:
        return outlook
    return [(share, 1 - (1 - odds) * (1 - lookup_odds)) for share, odds in outlook]
