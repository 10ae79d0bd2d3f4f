"""A smaller model as a drafter."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from localspec.drafters.spec import BuiltDrafter, DraftCost, DrafterHost, DrafterSpec, RelativeTime
from localspec.drafters.translation import Spellings, TranslatingDrafter, Translation, WithoutImages
from localspec.drafters.vocabulary import MAX_DIFFERING_SHARE, Kinship, kinship
from localspec.engine.costs.cost_model import CostModel, FixedCostModel
from localspec.engine.decoder import (
    Clock,
    Decoder,
    prefill_all,
    prefill_chunks,
    shared_prefix,
)
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.asks import Ask, Asking, AskResult
from localspec.engine.spec_decode.drafter import (
    DraftToken,
    ProposeCost,
    draft_token_from,
)
from localspec.models.gguf.shape import Shape
from localspec.models.info import ModelInfo
from localspec.runtime.batches.scores import Scores
from localspec.runtime.layout import SHORT_BACKLOG

if TYPE_CHECKING:  # Planning must not load llama.cpp.
    from localspec.runtime.vocabulary import Vocabulary

_ROLLBACK_RATE = 0.1  # Only some proposals roll back, so their cost is averaged over about ten.
# On a CPU, a multiply-add in attention takes as long as so many with a 4-bit weight, for SmolLM2.
_ATTENTION_COST = 3


@dataclass(frozen=True, eq=False)
class ModelSpec(DrafterSpec):
    kind = "model"
    kinship: Kinship = "same"

    @classmethod
    def matched(cls, draft: ModelInfo, target: ModelInfo) -> Self:
        """Without both headers, only the sizes of the vocabularies can be compared."""
        if target.gguf and draft.gguf:
            return cls(draft, kinship(target.gguf, draft.gguf))
        ours, theirs = target.shape.vocabulary, draft.shape.vocabulary
        return cls(draft, "other" if abs(ours - theirs) > MAX_DIFFERING_SHARE * ours else "near")

    def cost(self, target: ModelInfo, relative_time: RelativeTime) -> DraftCost:
        return DraftCost(relative_time(self.info))

    def build(self, name: str, host: DrafterHost) -> list[BuiltDrafter]:
        context = host.open_model(self.info)
        costs = host.cost_model(self.info, context.slots[0])
        # A GPU takes full batches faster than those that were timed, which covers attention.
        if not context.model.on_gpu:
            costs.attention_share = _attention_share_on_cpu(self.info.shape)
        built = [(ModelDrafter(name, slot, costs), slot) for slot in context.slots]
        if self.kinship != "same":
            spellings = map(_spellings, (host.vocabulary, context.model.vocabulary))
            translation = Translation(*spellings, is_foreign=self.is_foreign)
        elif host.has_images:
            translation = WithoutImages()
        else:
            return [BuiltDrafter(*each) for each in built]
        return [
            BuiltDrafter(TranslatingDrafter(each, translation), slot, translation.text)
            for each, slot in built
        ]

    @property
    def is_foreign(self) -> bool:
        return self.kinship == "other"


class ModelDrafter:
    """The first `_settled` tokens of its cache are known to match the text.

    Any beyond them are earlier proposals, which are kept for as long as they are accepted.
    """

    reads_states = drafts_blocks = False

    def __init__(
        self,
        name: str,
        decoder: Decoder,
        costs: CostModel,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.name = name
        self._decoder = decoder
        self._costs = costs
        self._clock = clock
        self._settled = self._prompt_length = 0
        self._rollback_seconds = 0.0
        """Checkpoints, and the replay after them, add this much to the average proposal."""

    def start(self, tokens: Sequence[int], sampler: Sampler) -> None:
        self._sampler, self._prompt_length = sampler, len(tokens)
        self._settled = shared_prefix(self._decoder.tokens, tokens)
        if self._decoder.needs_checkpoints:  # Only this tells how long its backlog is.
            self._rewind_to_text(tokens, ())

    def rewind(self, length: int) -> None:
        self._decoder.rewind(length)

    def timings(self) -> Any:
        return self._costs.to_json()

    def with_fixed_costs(self, timings: Any) -> "ModelDrafter":
        costs = FixedCostModel.from_json(timings)
        costs.attention_share = self._costs.attention_share
        return ModelDrafter(self.name, self._decoder, costs, clock=lambda: 0.0)

    def reaches(self, length: int) -> bool:
        return length <= self._decoder.capacity

    def propose_cost(self, depth: int, draft: Sequence[int] = ()) -> ProposeCost:
        seconds = self._costs.seconds(1, depth) + self._rollback_seconds
        return ProposeCost(seconds, seconds)

    def backlog_seconds(self, tokens: Sequence[int]) -> float:
        read = self._settle(tokens)
        rows, depth = len(tokens) - read, (len(tokens) + read) // 2
        return max(0.0, self._costs.seconds(rows, depth) - self._costs.seconds(1, depth))

    def prefill(self, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        decoder = self._decoder
        if len(tokens) - self._settle(tokens) > SHORT_BACKLOG:
            self._rewind_to_text(tokens, ())
            text, read = tokens[:-1], len(decoder.tokens)
            for batch in prefill_chunks(decoder, text, self._prompt_length):
                yield len(decoder.tokens) - read, len(text) - read
                started = self._clock()
                decoder.decode(batch, 0)
                decoder.wait()
                decoder.prefill_time.add(len(batch), self._clock() - started)

    def propose(self, tokens: Sequence[int], draft: Sequence[int]) -> Asking[DraftToken | None]:
        if not self.reaches(len(tokens) + len(draft)):
            return None
        scores = yield from self.scores(tokens, draft)
        return draft_token_from(scores, self.name, self._sampler, tokens, draft)

    def scores(self, tokens: Sequence[int], draft: Sequence[int]) -> Asking[Scores]:
        decoder, began = self._decoder, self._clock()
        missing = self._rewind_to_text(tokens, draft)
        backlog, ahead = len(missing) - len(draft), max(0, len(missing) - decoder.max_batch)
        if decoder.needs_checkpoints and draft and backlog > SHORT_BACKLOG:
            ahead = max(ahead, backlog)  # so that the mark moves on
        prefill_all(decoder, missing[:ahead])
        if draft and len(decoder.tokens) <= len(tokens):
            decoder.checkpoint_step()
        answer = yield from self._decode(missing[ahead:], len(tokens))
        if decoder.needs_checkpoints and answer.is_alone and not ahead:
            extra = max(0.0, self._clock() - began - self._costs.seconds(1, len(tokens)))
            self._rollback_seconds += _ROLLBACK_RATE * (extra - self._rollback_seconds)
        scores: Scores = answer.result
        return scores

    def _decode(self, tokens: Sequence[int], depth: int) -> Asking[AskResult]:
        """Go row by row where that is quicker than changing the batch's shape and back again."""
        costs, rows = self._costs, len(tokens)
        is_steady = (
            rows * costs.seconds(1, depth) < costs.seconds(rows, depth) + 2 * costs.reshape_seconds
        )
        for batch in [[token] for token in tokens] if is_steady else [tokens]:
            started = self._clock()
            answer = yield Ask(self._decoder.score, self._decoder.index, batch)
            if answer.is_alone:
                costs.observe(len(batch), depth, self._clock() - started)
        return answer

    def _settle(self, tokens: Sequence[int]) -> int:
        """Count the cached tokens that match the text, but for its last, which needs logits."""
        cached, settled = self._decoder.tokens, min(self._settled, len(tokens) - 1)
        settled = min(settled, len(cached))
        text = tokens[settled : min(len(cached), len(tokens) - 1)]
        self._settled = settled + shared_prefix(cached[settled:], text)
        return self._settled

    def _rewind_to_text(self, tokens: Sequence[int], draft: Sequence[int]) -> Sequence[int]:
        """Drop rejected tokens from the cache, and return what it lacks, which is at least one."""
        settled = self._settle(tokens)
        wanted = [*tokens[settled:], *draft]
        kept = shared_prefix(self._decoder.tokens[settled:], wanted[:-1])
        self._decoder.rewind(settled + kept)
        if (held := len(self._decoder.tokens)) < settled + kept:  # It went back to a checkpoint.
            self._settled = min(settled, held)
            return [*tokens[held:], *draft]
        return wanted[kept:]


def _spellings(vocabulary: "Vocabulary") -> Spellings:
    pieces = [vocabulary.piece(token) for token in range(vocabulary.size)]
    return Spellings(pieces, vocabulary.bos if vocabulary.wants_bos else None)


def _attention_share_on_cpu(shape: Shape) -> float:
    """Return the work of attending to one more token, as a share of the work on the weights."""
    sizes = sum(cache.layers * sum(cache.head_sizes) for cache in shape.caches if not cache.window)
    return _ATTENTION_COST * shape.heads * sizes / (shape.billions * 1e9)
