"""Which prompts are held out, and in what order the target answers them all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from localspec.messages.case import Case
from localspec.train.data.sources import Source

MOST_REPLIES = 64  # to one prompt
MOST_INVENTED_TOKENS = 64  # of a user's turn
_FEWEST_HELD_OUT, _MOST_HELD_OUT, _HELD_OUT_SHARE = 4, 48, 0.1


class TokenCase(NamedTuple):
    """This prompt has been through its chat template."""

    prompt: Sequence[int]
    reply: Sequence[int]
    """The target only scores this. If it is empty, the target writes one of up to `room` tokens."""
    room: int
    ending: Sequence[int] = ()
    """With this, the prompt breaks off within the user's turn. The target writes the rest of that
    turn, these tokens close it, and the reply follows."""


class TeacherJob(NamedTuple):
    number: int
    """This tells its source and which reply to it this is. It is also the seed."""
    case: Case | TokenCase
    held_out: bool
    """If so, it is answered greedily."""
    scores_prompt: bool


def source_of(job: int) -> int:
    return job // MOST_REPLIES


def repeat_of(job: int) -> int:
    return job % MOST_REPLIES


@dataclass(frozen=True)
class Data:
    training: list[Source]
    held_out: list[Source]

    def jobs(
        self, first: Collection[int] = (), repeats: int = MOST_REPLIES
    ) -> Iterator[TeacherJob]:
        """Held-out prompts come early, so that any run has some. So do the sources `first`."""
        ordered = sorted(self.training, key=lambda source: source.id not in first)
        training = (
            TeacherJob(
                each.id * MOST_REPLIES + repeat, each.case, False, each.quotes_text and not repeat
            )
            for repeat in range(repeats)
            for each in ordered
        )
        mixed = (
            [TeacherJob(each.id * MOST_REPLIES, each.case, True, False), *islice(training, 2)]
            for each in self.held_out
        )
        return chain(chain.from_iterable(mixed), training)


def split(sources: Sequence[Source], is_held_out: Mapping[int, bool]) -> Data:
    """A source that has been answered keeps its part, since the head may have learned it."""
    wanted = min(_MOST_HELD_OUT, round(_HELD_OUT_SHARE * len(sources)))
    wanted = max(wanted, fewest := min(_FEWEST_HELD_OUT, len(sources) // 2))
    chosen = {source.id: source for source in sources if is_held_out.get(source.id)}
    unanswered = [source for source in sources if source.id not in is_held_out]
    if len(chosen) >= fewest and len(unanswered) < len(sources) / 2:
        wanted = len(chosen)  # A few new prompts are worth more as something to learn from.
    families: dict[str, list[Source]] = {}
    for source in unanswered:
        families.setdefault(source.family, []).append(source)
    for family in families.values():
        if len(family) <= min(wanted - len(chosen), max(1, wanted // 2)):
            chosen |= {source.id: source for source in family}
    for candidates, count in ((unanswered, wanted), (sources, 1)):
        others = (source for source in candidates if source.id not in chosen)
        chosen |= {source.id: source for source in islice(others, max(0, count - len(chosen)))}
    if len(chosen) == len(sources):
        chosen.popitem()
    return Data([source for source in sources if source.id not in chosen], list(chosen.values()))
