"""What the target is to write for the next round, and when that round is due.

One user's replies are too few to train on, and further replies to the same prompts say little that
is new. So the target also invents prompts of that kind, by finishing the user's own in its way.
Rounds begin short, so that a first gain comes early, and then grow.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from random import Random

from localspec.runtime.layout import rounded_cells
from localspec.store.learned import KeptReply, LearningProgress
from localspec.train.data.features import Features, Sample
from localspec.train.data.split import MOST_INVENTED_TOKENS, MOST_REPLIES, TeacherJob, TokenCase

JUDGED_REPLIES = 48
_OPENING_TOKENS, _PROMPT_TOKENS, _PASSAGE_TOKENS = 128, 640, 384
_SHORTEST_FURTHER_REPLY, _REPLIES_A_PROMPT = 128, 32
_HEADER_TOKENS, _LONGEST_ENDING = 6, 16  # of a template, before and after the user's words
_HELD_OUT_ONE_IN, FEWEST_HELD_OUT, _FEWEST_PROMPTS = 10, 3, 12
_FEWEST_NEW_TOKENS, MOST_NEW_TOKENS, _GROWTH = 12_000, 100_000, 0.4
_MOST_STALLS, _FEWEST_NEW_REPLIES = 2, 10


def shortened(prompt: Sequence[int]) -> list[int]:
    """An agent's prompt would take minutes to read again. Its two ends say most about a reply."""
    tail = max(_OPENING_TOKENS, len(prompt) - _PROMPT_TOKENS + _OPENING_TOKENS)
    return [*prompt[:_OPENING_TOKENS], *prompt[tail:]]


def is_held_out(prompt: list[int], earlier: Sequence[KeptReply]) -> bool:
    """All replies to one prompt go the same way. The first to be held out come early."""
    same = (reply.held_out for reply in earlier if reply.prompt == prompt)
    held_out = sum(reply.held_out for reply in earlier)
    return next(same, _HELD_OUT_ONE_IN * (held_out - 1) < len(earlier))


def replies_lacking(replies: Sequence[KeptReply]) -> bool:
    """Say whether there are too few different prompts to train on and to judge by."""
    prompts = {tuple(reply.prompt): reply for reply in replies[-10 * JUDGED_REPLIES :]}
    held_out = sum(reply.held_out for reply in prompts.values())
    return len(prompts) < _FEWEST_PROMPTS or not FEWEST_HELD_OUT <= held_out < len(prompts)


def has_news(replies: Sequence[KeptReply], progress: LearningProgress, rivals: str) -> bool:
    """Once rounds have stopped helping, only new replies are worth another."""
    new = sum(reply.time > progress.newest for reply in replies)
    is_unjudged = rivals not in progress.verdicts
    return is_unjudged or progress.stalls < _MOST_STALLS or new >= _FEWEST_NEW_REPLIES


class Dataset:
    def __init__(self, replies: Sequence[KeptReply], most_rows: int, rivals: str) -> None:
        """Of the `most_rows` that the disk may hold, the latest replies get up to half."""
        self._training, self._held_out = dict[int, TokenCase](), dict[int, TokenCase]()
        self.speedups: dict[int, float] = {}
        """The `rivals` drafted these held-out sources, at so many times the plain speed."""
        self.salts: dict[int, str] = {}  # by source
        rows, longest = 0, 0
        for reply in reversed(replies):
            part = self._held_out if reply.held_out else self._training
            for case in _passages(reply):
                if part is self._training or len(part) < JUDGED_REPLIES:
                    part[source := _number([*case.prompt, *case.reply])] = case
                    self.salts.setdefault(source, reply.salt)
                    if reply.held_out and rivals in reply.speedups:
                        self.speedups.setdefault(source, reply.speedups[rivals])
                    rows += len(case.prompt) + len(case.reply)
                    longest = max(longest, len(case.prompt) + case.room)
            if rows > most_rows / 2:
                break
        self.most_rows, self.sources = most_rows, {*self._training, *self._held_out}
        self.context = rounded_cells(longest + MOST_INVENTED_TOKENS + 1)
        """Each slot of the teacher needs so many cells."""

    def is_full(self, features: Features) -> bool:
        return features.size // features.row_type.itemsize + self.context > self.most_rows

    def jobs(
        self, samples: Sequence[Sample], ends_turn: Callable[[int], bool]
    ) -> Iterator[TeacherJob]:
        """The user's own replies come first, and then the prompts that have the fewest."""
        done = {sample.job for sample in samples}
        rounds = [(self._held_out, 0), *((self._training, n) for n in range(_REPLIES_A_PROMPT))]
        for part, repeat in rounds:
            for source, case in part.items():
                if (number := source * MOST_REPLIES + repeat) not in done:
                    asked = _varied(case, ends_turn, Random(number)) if repeat else case
                    yield TeacherJob(number, asked, part is self._held_out, False)


def old_and_new(
    samples: Sequence[Sample], progress: LearningProgress
) -> tuple[list[Sample], list[Sample]]:
    """Return the samples to train on: those that a round has had, and the others."""
    old, new = samples[: progress.samples], samples[progress.samples :]
    return [it for it in old if not it.held_out], [it for it in new if not it.held_out]


def share_written(samples: Sequence[Sample], progress: LearningProgress) -> float:
    """Return how much of the next round's new text there is."""
    old, new = (sum(it.scored for it in part) for part in old_and_new(samples, progress))
    return new / min(max(_GROWTH * old, _FEWEST_NEW_TOKENS), MOST_NEW_TOKENS)


def _passages(kept: KeptReply) -> Iterator[TokenCase]:
    """A long reply is cut up, and each part has all that came before it as its prompt."""
    for start in range(0, len(kept.reply), _PASSAGE_TOKENS):
        prompt = shortened(kept.prompt + kept.reply[:start])
        reply = kept.reply[start : start + _PASSAGE_TOKENS]
        room = min(max(len(reply) * 3 // 2, _SHORTEST_FURTHER_REPLY), _PASSAGE_TOKENS)
        yield TokenCase(prompt, reply, room)


def _varied(case: TokenCase, ends_turn: Callable[[int], bool], random: Random) -> TokenCase:
    """Break the prompt off within its last turn, mostly early. Without turns it stays whole."""
    prompt = case.prompt
    ends = [place for place, token in enumerate(prompt) if ends_turn(token)]
    before, end = [0, 0, *ends][-2:]
    start = max(before + _HEADER_TOKENS, end - MOST_INVENTED_TOKENS // 2)
    if start >= end or len(prompt) - end > _LONGEST_ENDING:
        return case._replace(reply=())
    cut = int(random.triangular(start, end, start))
    return TokenCase(prompt[:cut], (), case.room, prompt[end:])


def _number(tokens: Sequence[int]) -> int:
    return int.from_bytes(sha256(array("I", tokens)).digest()[:6])
