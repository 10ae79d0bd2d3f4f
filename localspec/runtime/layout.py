"""The settings that decide how much memory llama.cpp takes, shared by loading and planning."""

import math
from dataclasses import dataclass, replace
from typing import Self

EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch|)exps"

# A batch cannot be interrupted, and a CPU gains nothing from a longer one.
_CPU_BATCH, _GPU_BATCH = 128, 512
_SCHEDULED_ROWS = 32  # the most that the scheduler verifies in a step
_HEAD_BATCH = 64  # for a head that computes logits for every row
_LOG_BYTES = 128 * 2**20  # of the target's hidden states, for each head, over all slots
FINAL_STATE = -1  # in place of a layer: the state that llama.cpp calls nextn
MAX_BRANCHES = 4  # second choices in one batch, each of which needs a sequence of its own
MAX_SLOTS = 32
MAX_DRAFT_TOKENS = 127  # with the target's own token, one CPU batch
_ROWS_A_SLOT = 8  # when all of them take a step together
CELL_STEP = 256


def outputs_for(draft_tokens: int | None) -> int:
    return max(_SCHEDULED_ROWS, (draft_tokens or 0) + 1)


def rounded_cells(cells: int) -> int:
    return math.ceil(cells / CELL_STEP) * CELL_STEP


@dataclass(frozen=True)
class Placement:
    """Where a model's weights go when there is a GPU."""

    gpu_layers: int = -1
    """Counted back from the output, which is one of them. Negative for all."""
    cpu_experts: int = 0
    """So many of the first layers keep their experts on the CPU."""

    @property
    def for_draft(self) -> "Placement":
        return Placement(self.gpu_layers)

    def is_whole(self, layers: int) -> bool:
        """Whether a model of so many layers is all on the GPU."""
        return not self.cpu_experts and not 0 <= self.gpu_layers <= layers


@dataclass(frozen=True)
class Layout:
    """Of a context."""

    capacity: int
    """Tokens in each slot."""
    kv_type: str
    batch: int
    outputs: int
    """Rows of logits that one batch may ask for."""
    sequences: int = 1
    shared_cache: bool = False
    """Whether the sequences share all cells, rather than each having its part."""
    snapshots: int = 0
    """Copies of each recurrent state, kept to roll back a rejected draft."""
    slots: int = 1
    """Texts that it holds at once. Each has a sequence, and so has each of its branches."""

    @property
    def cells(self) -> int:
        return self.capacity if self.slots == 1 else self.slots * rounded_cells(self.capacity)

    @property
    def branches(self) -> int:
        """Of each slot."""
        return self.sequences // self.slots - 1

    @classmethod
    def choose(
        cls,
        capacity: int,
        kv_type: str,
        outputs: int,
        *,
        on_gpu: bool,
        branching: bool = False,
        snapshots: int = 0,
        slots: int = 1,
        together: bool = False,
    ) -> Self:
        """Slots that take their steps `together` share their cells, so that one pass serves all."""
        batch = _GPU_BATCH if on_gpu else _CPU_BATCH
        batch = batch if slots > 1 else min(capacity, batch)
        # llama.cpp aborts if a batch is too short for the sequences or the snapshots.
        branching = branching and batch >= slots * (1 + MAX_BRANCHES)
        snapshots = max(0, min(snapshots, batch - 2))
        outputs = min(max(outputs, slots * (_ROWS_A_SLOT if together else 1)), batch)
        sequences = slots * (1 + MAX_BRANCHES * branching)
        shared = branching or (together and slots > 1)
        return cls(capacity, kv_type, batch, outputs, sequences, shared, snapshots, slots)


@dataclass(frozen=True)
class Wiring:
    """How a draft head is joined to its target."""

    layers: tuple[int, ...] = ()
    """Those whose inputs it reads. MTP has none, and reads the final state."""
    shares_cache: bool = False
    """It attends to the target's keys and values, so it needs only the newest state."""
    causal: bool = True
    states_for_all_rows: bool = True
    """Whether its graph gives its own state for each row of a batch, or only for each output."""

    @property
    def is_mtp(self) -> bool:
        return not self.layers

    def layout(self, target: Layout) -> Layout:
        """Of the head's context."""
        is_long = self.is_mtp and not self.shares_cache
        batch = target.batch if is_long else min(target.batch, _HEAD_BATCH)
        slots, shared = target.slots, self.shares_cache and target.slots > 1
        outputs = slots if self.is_mtp else batch  # llama.cpp wants one for each sequence.
        return replace(
            target, batch=batch, outputs=outputs, sequences=slots, shared_cache=shared, snapshots=0
        )

    def logged_tokens(self, width: int, target: Layout) -> int:
        """How far behind the target the head may fall, reading `width` values a token."""
        most = 0 if self.shares_cache else _LOG_BYTES // (4 * width * target.slots)
        return min(target.capacity, max(most, 2 * target.batch))


@dataclass(frozen=True)
class Buffers:
    """The bytes that a context allocates."""

    kv_cache: int
    recurrent_state: int
    compute: int
    """On each device that holds layers."""
    host_compute: int = 0
    """Beside a GPU: the batch's inputs, on their way there."""
