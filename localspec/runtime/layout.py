"""The settings that decide how much memory llama.cpp takes, shared by loading and planning."""

import math
from dataclasses import dataclass, replace
from typing import Self

from localspec.config import LoadConfig

EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch|)exps"

# A batch cannot be interrupted, and a CPU gains nothing from a longer one.
_CPU_BATCH, _GPU_BATCH = 128, 512
_ADAPTIVE_ROWS = 32  # An adaptive policy verifies at most so many rows in a step.
# A head other than MTP needs room for the logits of every row. It gives out at most so many rows
# at once, and that is its batch where the memory is short.
HEAD_ROWS = 64
SHORT_BACKLOG = 8  # So many skipped tokens join the next proposal's batch, and need no prefill.
_LOG_BYTES = 128 * 2**20  # of the target's hidden states, for each head, over all slots
FINAL_STATE = -1  # in place of a layer: the state that llama.cpp calls nextn
SHORTLIST = 40  # tokens, as many as sampling keeps by default
MAX_BRANCHES = 4  # Each branch of a batch needs a sequence of its own.
MAX_DRAFT_TOKENS = 127  # with the target's own token, one CPU batch
_ROWS_A_SLOT = 8  # when all of them take a step together
CELL_STEP = 256
# An image whose rows attend to each other needs one batch. Gemma 3's has 256, and Gemma 4's 280.
WHOLE_IMAGE_TOKENS, _IMAGE_BATCH = 280, 288
# A head scores a base of tokens that all slots share, and a page that is the slot's own.
# Both are whole strips of a packed tensor.
SUBSET_BASE, SUBSET_PAGE = 32 * 1024, 40 * 1024
_LARGEST_SHARE = 0.6  # of the vocabulary


def outputs_for(draft_tokens: int | None) -> int:
    return max(_ADAPTIVE_ROWS, (draft_tokens or 0) + 1)


def rounded_cells(cells: int) -> int:
    return math.ceil(cells / CELL_STEP) * CELL_STEP


@dataclass(frozen=True)
class Subset:
    """A head scores `base` and `page` rows of its output layer, which has this name in a file."""

    tensor: str
    is_the_targets: bool
    vocabulary: int
    row_bytes: int
    base: int
    page: int

    @property
    def share(self) -> float:
        return (self.base + self.page) / self.vocabulary

    def rows(self, slots: int) -> int:
        return self.base + slots * self.page

    def pays(self, slots: int) -> bool:
        """It must be much cheaper than the layer for one slot, and no dearer for a batch of all."""
        return self.share <= _LARGEST_SHARE and self.rows(slots) <= self.vocabulary


@dataclass(frozen=True)
class Layout:
    """A layout holds the sizes and options with which a llama.cpp context is created."""

    capacity: int
    kv_type: str
    batch: int
    outputs: int
    sequences: int = 1
    shared_cache: bool = False
    """The sequences share all cells, rather than each having its part."""
    snapshots: int = 0
    """So many copies of each recurrent state are kept, to roll back a rejected draft."""
    slots: int = 1
    """Each slot holds `capacity` tokens, and has a sequence for itself and for each branch."""
    checkpoints: int = 1
    """Each slot keeps so many copies in RAM of a state or a window, from within its prompt."""
    pooling: int = 0
    """An embedding model makes one vector of a text in this way, by llama.cpp's numbers."""
    shortlists: int = 0
    """On a GPU, a drafter's sequence gets up to so many shortlists a batch, and no whole rows."""
    scores_every_row: bool = False
    """The context's graph computes logits for the rows that are no outputs too."""
    long_head_batches: bool = False
    """A target's heads prefill as many rows at once as the target does."""
    expert_cpu_share: float = 0.0
    subset: Subset | None = None

    def has_samplers(self, *, on_gpu: bool) -> bool:
        """Backend samplers give out the logits of such a context, with their tokens."""
        return self.shortlists > 0 and (on_gpu or self.subset is not None)

    @property
    def cells(self) -> int:
        return self.capacity if self.slots == 1 else self.slots * rounded_cells(self.capacity)

    @property
    def branches(self) -> int:
        return self.sequences // self.slots - 1

    @classmethod
    def choose(
        cls,
        config: LoadConfig,
        outputs: int,
        *,
        on_gpu: bool,
        branching: bool = False,
        together: bool = False,
        whole_images: bool = False,
    ) -> Self:
        """Slots that take their steps `together` share their cells, so that one pass serves all."""
        batch, slots = _GPU_BATCH if on_gpu else _CPU_BATCH, config.parallel
        batch = max(batch, _IMAGE_BATCH) if whole_images else batch
        batch = batch if slots > 1 else min(config.ctx, batch)
        # llama.cpp aborts if a batch is too short for the sequences or the snapshots.
        branching = branching and batch >= slots * (1 + MAX_BRANCHES)
        branching &= slots == 1 or not on_gpu  # Only a single slot can hold its graph with them.
        snapshots = max(0, min(config.snapshots or 0, batch - 2))
        outputs = min(max(outputs, slots * (_ROWS_A_SLOT if together else 1)), batch)
        sequences = slots * (1 + MAX_BRANCHES if branching else 1)
        shared = branching or (together and slots > 1)
        return cls(
            config.ctx,
            config.kv_type,
            batch,
            outputs,
            sequences,
            shared,
            snapshots,
            slots,
            config.checkpoints,
            long_head_batches=bool(config.long_head_batches),
            expert_cpu_share=config.expert_cpu_share,
        )


@dataclass(frozen=True)
class Wiring:
    layers: tuple[int, ...] = ()
    """The head reads the inputs of these layers of the target."""
    shares_cache: bool = False
    """The head attends to the target's keys and values, so it needs only the newest state."""
    causal: bool = True
    states_for_all_rows: bool = True
    """The head gives its own state for each row of a batch, and not only for each output."""
    is_nextn: bool = False
    """llama.cpp runs the head as a model's own "nextn" layers, which read the final state."""
    has_several_layers: bool = False
    """Each layer fills the same cells in turn, so another slot must not take them in between."""
    scored_rows: int = SHORT_BACKLOG + 1  # with the newest token
    """The logits of so many rows of a batch may be read."""
    subset: Subset | None = None
    """This is None if the head has a reduced vocabulary, or its graph needs the whole layer."""

    def layout(self, target: Layout) -> Layout:
        is_long = (self.is_nextn or target.long_head_batches) and not self.shares_cache
        batch = target.batch if is_long else min(target.batch, HEAD_ROWS)
        slots = target.slots
        return replace(
            target,
            batch=batch,
            # llama.cpp wants an output for each sequence.
            outputs=slots if self.is_nextn else min(batch, HEAD_ROWS),
            sequences=slots,
            shared_cache=slots > 1 and not self.has_several_layers,
            snapshots=0,
            shortlists=1 if self.is_nextn else min(batch, self.scored_rows),
            scores_every_row=not self.is_nextn,
            subset=self.subset if self.subset and self.subset.pays(slots) else None,
        )

    def logged_tokens(self, width: int, target: Layout) -> int:
        """The head may fall so many tokens behind, if it reads `width` values for each."""
        most = 0 if self.shares_cache else _LOG_BYTES // (4 * width * target.slots)
        return min(target.capacity, max(most, 2 * target.batch))


@dataclass(frozen=True)
class Buffers:
    kv_cache: int
    recurrent_state: int
    compute: int
    """Each device that holds layers takes this much."""
    host_compute: int = 0
    """Beside a GPU, this holds the batch's inputs on their way there."""
