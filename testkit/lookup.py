"""Known replies replayed through lookup, with no model."""

from localspec.engine.spec_decode.drafter import Branch, Draft
from localspec.runtime.layout import MAX_BRANCHES


def replay(drafter, prompt, reply, most_tokens=7, *, branches=MAX_BRANCHES, salt=""):
    """Return the steps that the reply takes. The likeliest tokens and branches get the rows."""
    drafter.start(prompt, salt)
    tokens, end, steps = [*prompt, reply[0]], len(prompt) + len(reply), 1
    while len(tokens) < end:
        survival, chain, leaves = 1.0, [], []
        for position, proposal in enumerate(drafter.propose(tokens, (), most_tokens)):
            for token, confidence in proposal.alternatives:
                leaves.append((survival * confidence, Branch(position, token, drafter.name)))
            survival *= proposal.confidence
            chain.append((survival, proposal))
        candidates = chain + sorted(leaves, reverse=True)[:branches]
        candidates = sorted(candidates, key=lambda each: -each[0])[:most_tokens]
        draft, followed = Draft.of(candidates, 1 + len(candidates)), (0, "")
        while followed and len(tokens) < end:
            tokens.append(reply[len(tokens) - len(prompt)])
            followed = draft.after(followed[0], tokens[-1])
        steps += 1
    return steps
