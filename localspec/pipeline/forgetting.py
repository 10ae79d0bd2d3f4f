"""How many of the oldest turns to leave out of a chat that has outgrown its context.

Dropping a turn makes the model read all later ones again, so the cut has to stay where it is for
many turns. A server keeps no state, so the cut follows from the history alone: of all cuts that
keep between half and all of the room for it, the one whose number is divisible by the highest
power of two.
"""

import math
from bisect import bisect_left
from collections.abc import Callable

from localspec.errors import PromptTooLongError

_REPLY_SHARE = 0.25  # of the context


def reply_reserve(context: int, max_tokens: int | None = None) -> int:
    """Whatever shortens a prompt keeps so many tokens free for the reply."""
    return min(max_tokens or context, int(context * _REPLY_SHARE))


def turns_to_forget(tokens_without: Callable[[int], int], earlier_turns: int, room: int) -> int:
    """`tokens_without` gives the length of the prompt that lacks so many turns."""

    def length(forgotten: int) -> float:
        try:
            return tokens_without(forgotten)
        except PromptTooLongError:
            return math.inf

    def fewest(limit: float, start: int, end: int) -> int:
        return bisect_left(range(end), True, start, key=lambda count: length(count) <= limit)

    if length(0) <= room:
        return 0
    if (first := fewest(room, 0, earlier_turns)) == earlier_turns:
        return first
    # The latest turn is worth more than the slack, so it goes only if it has to.
    last = fewest((room + length(earlier_turns)) / 2, first, earlier_turns - 1)
    return max(range(first, last + 1), key=lambda count: count & -count)
