"""The cost-aware scheduler: each step, the draft with the best expected tokens per second."""

from collections.abc import Mapping, Sequence

from localspec.engine.acceptance import Outlook
from localspec.engine.costs import StepCosts
from localspec.engine.drafters.base import Branch, CostlyDrafter, Draft, Drafter, Guess
from localspec.engine.gate import Gate, TrackRecord
from localspec.engine.payoff import Payoff, Prospect
from localspec.engine.rollback import RollbackCosts
from localspec.engine.sampler import Sampler
from localspec.engine.scheduler import Room, Timing

_EXPECTED_REPLY = 256  # tokens
_RATE_MEMORY = 0.95  # kept a step
_STARTING_STEPS = 4.0  # the rate of a new reply starts as that of so many plain steps
# A reply that has fallen behind plain decoding takes only bets with a margin.
_MARGIN_A_LOST_STEP, _WIDEST_MARGIN = 0.3, 0.5
_LOSS_TOLERATED, _FORGIVEN_A_STEP = 1.0, 0.01  # in plain steps
_PLAIN_OVERHEAD = 1.05  # A step of one row that took longer than this paid for a guess.
# Steps between plain ones, which keep the cost that everything is compared with true.
_PLAIN_EVERY, _PLAIN_EVERY_WHEN_UNSURE = 96, 4

_Node = tuple[float, Guess | Branch]
"""A token that could be sent, with the probability that the reply gains it."""


class AdaptiveScheduler:
    def __init__(
        self,
        costs: StepCosts,
        lookup: Drafter | None,
        models: Sequence[CostlyDrafter],
        records: Mapping[str, TrackRecord],
    ) -> None:
        """`records` has one for each drafter's name, and is kept up to date."""
        self.costs = costs
        self._rollback = RollbackCosts(costs)
        self._lookup = lookup
        self._records = records
        self._gates = [Gate(model, records[model.name]) for model in models]
        self._since_plain = 0
        self._prompt_length = 0
        # Recent totals, with time counted in plain steps so that the machine's pace drops out.
        self._tokens = self._plain_steps = _STARTING_STEPS
        self._behind = 0.0
        """By how many plain steps this reply trails plain decoding."""
        self._guesses: list[tuple[int, Guess]] = []
        """Every guess of this step, sent or not, with its position in the draft."""
        self._draft: list[Guess] = []

    def start(self, tokens: Sequence[int], sampler: Sampler) -> None:
        self._prompt_length, self._behind = len(tokens), 0.0
        self._tokens = self._plain_steps = _STARTING_STEPS
        self._since_plain = max(self._since_plain, _PLAIN_EVERY_WHEN_UNSURE)
        for record in self._records.values():
            record.acceptance.forget_recent()
        if self._lookup:
            self._lookup.start(tokens, sampler)
        for gate in self._gates:
            gate.drafter.start(tokens, sampler)
            gate.awake = gate.probing = False

    def wake(self, tokens: Sequence[int], room: Room) -> Sequence[CostlyDrafter]:
        if not self._gates:
            return ()
        written = len(tokens) - self._prompt_length
        # A reply that has run long is expected to run as long again.
        horizon = min(room.tokens, max(_EXPECTED_REPLY - written, written))
        payoff = self._payoff(tokens, room._replace(owed=0), speedup=1)
        plain = self.costs.seconds(1, len(tokens))
        paused = [gate for gate in self._gates if not gate.awake]
        for gate in self._gates:
            gate.review(tokens, payoff, plain, horizon)
        return [gate.drafter for gate in paused if gate.awake or gate.probing]

    def draft(self, tokens: Sequence[int], room: Room) -> Draft:
        self._guesses, self._draft = [], []
        known = self.costs.knows_plain_cost(len(tokens))
        if self._since_plain >= (_PLAIN_EVERY if known else _PLAIN_EVERY_WHEN_UNSURE):
            return Draft()
        payoff = self._payoff(tokens, room, speedup=self._tokens / self._plain_steps)
        prospect = payoff.plain
        while more := self._next_guesses(tokens, payoff, prospect):
            for guess in more:
                rivals = self._rival_probabilities(guess)
                prospect = payoff.extended(prospect, [self._probability(guess)], rivals)
            self._draft += more
        return self._fill(prospect.best_rows, room.branches)

    def observe(self, produced: Sequence[int], timing: Timing) -> None:
        self.costs.observe(timing.rows, timing.depth, timing.target_seconds)
        self._rollback.observe(timing.checkpoint_seconds)
        self._since_plain = 0 if timing.rows == 1 else self._since_plain + 1
        plain_steps = timing.step_seconds / self.costs.seconds(1, timing.depth)
        self._tokens = _RATE_MEMORY * self._tokens + len(produced)
        self._plain_steps = _RATE_MEMORY * self._plain_steps + plain_steps
        # A plain step is level by definition, whatever the machine's pace did.
        drafted = timing.rows > 1 or timing.step_seconds > _PLAIN_OVERHEAD * timing.target_seconds
        self._behind += plain_steps - len(produced) if drafted else -_FORGIVEN_A_STEP
        # A guess need not be sent to be judged, as long as all before it came true.
        for position, guess in self._guesses:
            if position < len(produced):
                record = self._records[guess.drafter]
                record.acceptance.record(guess, guess.token == produced[position])
                record.rivals.record(guess, produced[position])
        for gate in self._gates:
            gate.passed(len(produced), timing.step_seconds)

    def _next_guesses(
        self, tokens: Sequence[int], payoff: Payoff, prospect: Prospect
    ) -> list[Guess]:
        """Choose between lookup's guesses, a model's, and ending the draft here."""
        position, limit = prospect.length, payoff.max_guesses - prospect.length
        if limit == 0:
            return []
        draft = [guess.token for guess in self._draft]
        copied = self._lookup.propose(tokens, draft, limit) if self._lookup else []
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
            guesses = copied[: max(take, spare, 0)]
            self._guesses += enumerate(guesses or copied[:1], position)
            return guesses
        guesses = chosen.drafter.propose(tokens, draft, limit)
        if guesses and copied and guesses[0].token == copied[0].token:
            guesses[0] = guesses[0]._replace(seconded=True)
        self._guesses += [*enumerate(copied[:1], position), *enumerate(guesses, position)]
        return guesses

    def _fill(self, rows: int, max_branches: int) -> Draft:
        """Give the rows to the likeliest tokens. None is likelier than those that it follows."""
        survival, chain, leaves = 1.0, list[_Node](), list[_Node]()
        for position, guess in enumerate(self._draft):
            odds = self._rival_probabilities(guess)
            for (token, _), probability in zip(guess.rivals, odds, strict=True):
                leaves.append((survival * probability, Branch(position, token, guess.drafter)))
            survival *= self._probability(guess)
            chain.append((survival, guess))
        nodes = _likeliest(chain + _likeliest(leaves, max_branches), rows - 1)
        guesses = [node for _, node in nodes if isinstance(node, Guess)]
        branches = [node for _, node in nodes if isinstance(node, Branch)]
        return Draft(guesses, rows - 1 - len(nodes), branches)

    def _rival_probabilities(self, guess: Guess) -> list[float]:
        return self._records[guess.drafter].rivals.probabilities(guess)

    def _probability(self, guess: Guess) -> float:
        return self._records[guess.drafter].acceptance.probability(guess)

    def _payoff(self, tokens: Sequence[int], room: Room, *, speedup: float) -> Payoff:
        prices, plain = self._rollback.prices(len(tokens), room), self.costs.seconds(1, len(tokens))
        loss = max(0.0, self._behind - _LOSS_TOLERATED)
        least = 1 + min(_WIDEST_MARGIN, _MARGIN_A_LOST_STEP * loss)
        return Payoff(prices, max(speedup, least) / plain, room)


def _likeliest(nodes: list[_Node], count: int) -> list[_Node]:
    return sorted(nodes, key=lambda node: -node[0])[:count]


def _beside_lookup(outlook: Outlook, lookup_odds: float) -> Outlook:
    """Where lookup is probably right the text is predictable, so a model does better as well."""
    if lookup_odds < 0.5:
        return outlook
    return [(share, 1 - (1 - odds) * (1 - lookup_odds)) for share, odds in outlook]
