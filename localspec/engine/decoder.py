"""What the engine needs from a model. llama.cpp provides it, and so can a script."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Protocol

from localspec.runtime.batches.image_tokens import ImageChunk, is_text
from localspec.runtime.batches.part import Part as Part
from localspec.runtime.batches.prefill_time import PrefillTime
from localspec.runtime.batches.scores import Logits as Logits
from localspec.runtime.batches.scores import Scores

Clock = Callable[[], float]
Images = Mapping[int, ImageChunk]  # by their first tokens
NO_IMAGES: Images = {}

# Templates end a prompt with a few tokens, such as "<think>", that they leave out of the history.
TEMPLATE_SUFFIX_TOKENS = 8


class Decoder(Protocol):
    tokens: list[int]
    """The cache holds these, by position. Only the methods below change them."""
    index: int
    max_batch: int
    min_prefill_rows: int
    """A shorter batch would take hardly less time."""
    max_outputs: int
    max_branches: int
    vocabulary_size: int
    max_rollback_rows: int
    """A batch of up to so many rows can be cut back to any of its tokens without a checkpoint."""
    needs_checkpoints: bool
    """With recurrent state or a sliding window, `rewind` may keep less than it is asked to."""
    reproducible_length: int
    """So many of `tokens` came in batches that the clock had no say in. A rewind lowers it."""
    prefill_time: PrefillTime
    """Whoever prefills adds to it."""

    @property
    def capacity(self) -> int: ...

    def decode(
        self,
        tokens: Sequence[int],
        outputs: int,
        parents: Sequence[int] = (),
        meanwhile: Callable[[], None] | None = None,
    ) -> Logits:
        """Append `tokens`; return their last `outputs` rows, valid until the next call.

        With `parents`, the outputs form a `Tree`, and `commit` or `rewind` must come next.
        With no outputs, this need not wait for the device.
        `meanwhile` is called only if that costs no time, because a GPU is still at work.
        """

    @property
    def score(self) -> Callable[[Mapping[int, Sequence[int]]], Sequence[Scores]]:
        """This appends tokens to the slots of a draft model, and scores the token after each.

        It is equal for all slots that can share a batch. Its results are the caller's to keep.
        """

    def wait(self) -> None:
        """Return once the device has done its work, so that it can be timed."""

    def decode_image(self, chunk: ImageChunk) -> None:
        """Append its tokens. A rewind keeps all of them or none."""

    def commit(self, path: Sequence[int]) -> None:
        """Rewind to the root of the last batch's tree and these rows, which lead down from it."""

    def checkpoint_step(self) -> None:
        """Prepare for a draft. Until the next call, a rewind into it keeps all up to here."""

    def checkpoint_prompt(
        self, boundaries: Sequence[int] = (), *, and_restore: bool = False
    ) -> None:
        """Prepare in the same way for a later prompt, which may leave out all that follows.

        If an older checkpoint has to go, those that serve the first `boundaries` stay.
        Restoring moves a window's cells to where they will lie after any later rewind to here.
        """

    def rewind(self, length: int) -> None:
        """Keep at most the first `length` tokens."""


class Detokenizer(Protocol):
    def piece(self, token: int) -> bytes: ...

    def ends_reply(self, token: int) -> bool: ...

    @property
    def suppressed(self) -> Sequence[int]: ...


def shared_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def prefill_all(decoder: Decoder, tokens: Sequence[int]) -> None:
    for start in range(0, len(tokens), decoder.max_batch):
        decoder.decode(tokens[start : start + decoder.max_batch], 0)


def prefill_chunks(
    decoder: Decoder,
    tokens: Sequence[int],
    prompt_length: int,
    boundaries: Sequence[int] = (),
    images: Images = NO_IMAGES,
    *,
    marks: Sequence[int] = (),
    reproducibly: bool = False,
) -> Iterator[Sequence[int]]:
    """Yield the batches that the cache lacks, for the caller to decode. Checkpoint the prompt.

    `reproducibly` gives the prompt's end a batch of its own, which is the same if it comes again.
    Otherwise a batch also ends at each of `marks`, to which the caller may add meanwhile. Either
    way, there is a checkpoint before the batch that reads on from a mark.
    """
    stops, cached = list[int](), len(decoder.tokens)
    if (decoder.needs_checkpoints or reproducibly) and cached < prompt_length:
        last = max(cached, prompt_length - TEMPLATE_SUFFIX_TOKENS)
        early = (at - TEMPLATE_SUFFIX_TOKENS for at in boundaries if decoder.needs_checkpoints)
        stops = [*(at for at in early if cached <= at < last), last]
    while (start := len(decoder.tokens)) < len(tokens):
        ends = stops if reproducibly else [*stops, *marks]
        end = min([start + decoder.max_batch, *(at for at in ends if at > start)])
        if start in stops or any(start <= at < end for at in marks):
            and_restore = reproducibly and start in stops
            decoder.checkpoint_prompt([*marks, *boundaries], and_restore=and_restore)
        yield _text_or_image(tokens[start:end], images)


def _text_or_image(batch: Sequence[int], images: Images) -> Sequence[int]:
    """An image is a batch of its own, whatever its length."""
    if image := images.get(batch[0]):
        return image.tokens
    return list(takewhile(is_text, batch)) if images else batch
