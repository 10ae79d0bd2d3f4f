"""Known replies replayed through lookup, with no model."""

from localspec.engine.request import Request
from localspec.engine.spec_decode.asks import answer_alone
from localspec.engine.spec_decode.builder import DraftBuilder
from localspec.engine.spec_decode.draft import Draft
from localspec.engine.spec_decode.drafter_state import DrafterStats
from localspec.engine.spec_decode.model_free import ModelFreeDrafter
from localspec.engine.spec_decode.objective import DraftObjective
from localspec.engine.spec_decode.policy import StepBudget
from localspec.engine.spec_decode.rollback import VerifyCost
from localspec.runtime.layout import MAX_BRANCHES
from testkit.scripted import GREEDY, Letters


def replay(drafter, prompt, reply, most_tokens=7, *, branches=MAX_BRANCHES, salt=""):
    """Return the steps that the reply takes, if each has a full batch and nothing is learned."""
    request, rows = Request(sampling=GREEDY, cache_salt=salt), 1 + most_tokens
    model_free, stats = ModelFreeDrafter(drafter), {drafter.name: DrafterStats()}
    model_free.start(prompt, request.sampler(Letters(), len(prompt)), request)
    budget = StepBudget(rows, rows, branches, rows, 0)
    objective = DraftObjective(VerifyCost({1: 1.0, rows: 1.0}, {}), 1.0, budget)
    tokens, end, steps = [*prompt, reply[0]], len(prompt) + len(reply), 1
    while len(tokens) < end:
        answer_alone((builder := DraftBuilder(tokens, objective, model_free, (), stats)).build())
        draft, row = Draft.of(builder.ranked(), rows), 0
        while row is not None and len(tokens) < end:
            tokens.append(reply[len(tokens) - len(prompt)])
            row = draft.after(row, tokens[-1])
        steps += 1
    return steps
