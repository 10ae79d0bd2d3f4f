"""What the engine needs from a model. llama.cpp provides it, and so can a script."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.runtime.part import Part as Part

Logits = NDArray[np.float32]
Clock = Callable[[], float]

# Templates end a prompt with a few tokens, such as "<think>", that they leave out of the history.
UNSETTLED_ENDING = 8


class Decoder(Protocol):
    tokens: list[int]
    """What the cache holds, by position. Only the methods below change it."""
    index: int
    """Among the slots of its context."""
    max_batch: int
    max_outputs: int
    max_branches: int
    vocabulary_size: int
    free_rows: int
    """A batch of up to so many can be cut back to any of its tokens, without a `mark`."""
    forgets: bool
    """Whether `rewind` may keep less than it is asked to, as recurrent state and windows do."""
    reproducible_length: int
    """So many of `tokens` were read through `reproducible_batches`. A rewind lowers it."""

    @property
    def capacity(self) -> int: ...

    def decode(
        self, tokens: Sequence[int], outputs: int, branches: Sequence[tuple[int, int]] = ()
    ) -> Logits:
        """Append `tokens`; return their last `outputs` rows, valid until the next call.

        A branch is a (position, token) that stands in place of one of `tokens` but the first.
        Each adds a row at the end.
        """

    def take_branch(self, index: int) -> None:
        """Make the text end with that branch of the last batch."""

    def mark(self) -> None:
        """Guesses follow. Until the next mark, a rewind into them keeps all up to here."""

    def keep(self, *, and_restore: bool = False) -> None:
        """The same, but for a whole reply, which the next prompt may leave out.

        Restoring moves a window's cells to where they will lie after any later rewind to here.
        """

    def rewind(self, length: int) -> None:
        """Keep at most the first `length` tokens."""


class Detokenizer(Protocol):
    def piece(self, token: int) -> bytes: ...

    def ends_reply(self, token: int) -> bool: ...

    @property
    def suppressed(self) -> Sequence[int]: ...


def shared_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def feed(decoder: Decoder, tokens: Sequence[int]) -> Iterator[int]:
    """Decode without outputs. Yield the number done before each batch, so a caller can stop."""
    for start in range(0, len(tokens), decoder.max_batch):
        yield start
        decoder.decode(tokens[start : start + decoder.max_batch], 0)


def unread_batches(
    decoder: Decoder, tokens: Sequence[int], prompt_length: int
) -> Iterator[Sequence[int]]:
    """What the cache lacks of `tokens`, for the caller to decode. Keeps the prompt on the way."""
    landmark = -1
    if decoder.forgets and len(decoder.tokens) < prompt_length:
        landmark = max(len(decoder.tokens), prompt_length - UNSETTLED_ENDING)
    while (start := len(decoder.tokens)) < len(tokens):
        if start == landmark:
            decoder.keep()
        end = start + decoder.max_batch
        yield tokens[start : min(end, landmark) if start < landmark else end]


def rewind_reproducibly(decoder: Decoder, prompt: Sequence[int]) -> None:
    """Keep only whole batches that `reproducible_batches` would have given for this prompt too."""
    # A head's last row for a batch takes the token after that batch, so that must be shared too.
    usable = min(shared_prefix(decoder.tokens, prompt) - 1, len(prompt) - UNSETTLED_ENDING)
    decoder.rewind(_whole_batches(decoder, min(usable, decoder.reproducible_length)))
    if len(decoder.tokens) % decoder.max_batch:  # It went back to another request's checkpoint.
        decoder.rewind(0)


def reproducible_batches(decoder: Decoder, prompt: Sequence[int]) -> Iterator[Sequence[int]]:
    """This is `unread_batches` with every batch starting at a multiple of the batch size."""
    landmark = _whole_batches(decoder, len(prompt) - UNSETTLED_ENDING)
    while (start := len(decoder.tokens)) < len(prompt):
        if start == landmark:
            decoder.keep(and_restore=True)
        yield prompt[start : start + decoder.max_batch]


def _whole_batches(decoder: Decoder, length: int) -> int:
    return max(0, length - length % decoder.max_batch)
