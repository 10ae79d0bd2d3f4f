"""A model's memory on a machine: what counts against the budget, and what lies outside it."""

import math
from dataclasses import astuple, dataclass, replace
from itertools import zip_longest
from operator import add

from localspec.config import Placement
from localspec.models.gguf.shape import Shape
from localspec.models.gguf.weights import Weights
from localspec.models.info import ModelInfo
from localspec.models.projector import ProjectorInfo
from localspec.plan.hardware.machine import METAL, RPC, Gpu, Machine
from localspec.plan.memory.buffers import BYTES_PER_VALUE, FLOAT
from localspec.reporting import MIB
from localspec.runtime.layout import Buffers, Layout, Wiring

# On each GPU: CUDA's context, kernels and pools. Metal's are smaller, and outside its buffers.
# What a worker calls free is already without its context.
_GPU_BYTES, _SMALLER_GPU_BYTES = 768 * MIB, {METAL: 256 * MIB, RPC: 256 * MIB}
# In RAM, from benchmarks/memory.py: graphs, work buffers, and the record of each cell and token.
_PROCESS_BYTES = 8 * MIB
_BYTES_PER_LAYER = 32 * 1024
_BYTES_PER_CELL = 256
_BYTES_PER_BRANCH = 48  # for each cell: a node in the sequence's ordered set
_BYTES_PER_CHOICE = 128  # for each token: its place in the pages of a head's subsets
_SCORES_HELD, _QUERIES_HELD = 2**20, 128  # kernels/attention/attention.cpp sets these limits.
_IMAGE_BYTES = 128 * MIB  # for the largest image: its pixels, its tiles as floats, and its rows
_COPIES_IN_FLIGHT = 4  # of a batch's states: llama.cpp's, ours, and the head's two inputs


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes. The first four are the target's."""

    weights: int
    kv_cache: int
    recurrent_state: int
    compute: int
    draft: int = 0
    overhead: int = 0
    projector: int = 0
    host: int = 0
    """This part of all the others lies outside the budget."""
    ram: int = 0
    """A model that is split between a GPU and the CPU needs this much of the machine's RAM."""
    by_gpu: tuple[int, ...] = ()
    """On a machine with several, each holds this much of the total."""

    @property
    def total(self) -> int:
        own = self.weights + self.kv_cache + self.recurrent_state + self.compute
        return own + self.draft + self.overhead + self.projector - self.host

    @property
    def within_budget(self) -> tuple[int, int, int, int]:
        """Return weights, caches, draft and the rest. What lies outside comes off the weights."""
        caches, rest = self.kv_cache + self.recurrent_state, self.compute + self.overhead
        return max(1, self.weights + self.projector - self.host), caches, self.draft, rest

    def with_draft(self, draft: "Footprint") -> "Footprint":
        return replace(
            self,
            draft=self.draft + draft.total + draft.host,
            host=self.host + draft.host,
            ram=self.ram + draft.ram,
        )

    def __add__(self, other: "Footprint") -> "Footprint":
        by_gpu = tuple(map(sum, zip_longest(self.by_gpu, other.by_gpu, fillvalue=0)))
        return replace(Footprint(*map(add, astuple(self)[:-1], astuple(other))), by_gpu=by_gpu)

    def in_ram(self) -> "Footprint":
        """Move a model that runs on the CPU outside the budget of the GPUs beside it."""
        return replace(self, host=self.host + self.total, ram=self.total)

    def with_backend(self, machine: Machine) -> "Footprint":
        on_gpus = sum(map(backend_bytes, machine.gpus))
        outside = _PROCESS_BYTES if machine.gpus and not machine.unified else 0
        return replace(
            self, overhead=self.overhead + on_gpus + _PROCESS_BYTES, host=self.host + outside
        )

    @property
    def on_last_gpu(self) -> int:
        """A machine's unified memory is its last GPU's, since workers come first."""
        return self.by_gpu[-1] if self.by_gpu else self.total

    def ram_needed(self, machine: Machine) -> int:
        return self.ram + (self.on_last_gpu if self.ram and machine.unified else 0)

    def excess(self, machine: Machine) -> int:
        """Return what the fullest device lacks. This is negative if each has room."""
        if not self.by_gpu:
            return self.total - machine.budget
        return max(size - gpu.free for size, gpu in zip(self.by_gpu, machine.gpus, strict=True))

    def fits(self, machine: Machine) -> bool:
        has_ram = machine.ram is None or self.ram_needed(machine) <= machine.ram
        return has_ram and self.excess(machine) <= 0


def backend_bytes(gpu: Gpu) -> int:
    return _SMALLER_GPU_BYTES.get(gpu.backend, _GPU_BYTES)


def is_mapped(layers: int, placement: Placement, machine: Machine) -> bool:
    """The CPU's weights are packed as they are read, and a map would hold them twice.

    Beside a worker, Metal would wire the part of the map that has gone there.
    """
    return bool(machine.gpus) and placement.is_whole(layers) and not machine.has_workers


def first_gpu_layer(layers: int, placement: Placement) -> int:
    return max(0, layers + 1 - placement.gpu_layers) if placement.gpu_layers > 0 else 0


def counting_head_layers(model: ModelInfo, placement: Placement) -> Placement:
    """llama.cpp counts the layers of an MTP head with the model's, and a plan does not."""
    extra = model.gguf.header.number("nextn_predict_layers") if model.gguf else 0
    split = list(placement.split)
    if holders := placement.holders:
        split[holders[-1]] += extra
    gpu_layers = placement.gpu_layers + (extra if placement.gpu_layers > 0 else 0)
    return replace(placement, gpu_layers=gpu_layers, split=tuple(split))


def weights_on_cpu(weights: Weights, placement: Placement) -> list[int]:
    first = first_gpu_layer(len(weights.layers), placement)
    return [
        size if layer < first else experts if layer < placement.cpu_experts else 0
        for layer, (size, experts) in enumerate(zip(weights.layers, weights.experts, strict=True))
    ]


def place(
    shape: Shape,
    weights: Weights,
    layout: Layout,
    buffers: Buffers,
    placement: Placement,
    machine: Machine,
) -> Footprint:
    logits = layout.outputs * shape.vocabulary * FLOAT
    if layout.has_samplers(on_gpu=bool(machine.gpus)):
        logits *= 4  # It has room for three more kinds.
    beside = buffers.host_compute + logits
    per_cell = _BYTES_PER_CELL + _BYTES_PER_BRANCH * layout.branches
    bookkeeping = weights.tokenizer + _BYTES_PER_LAYER * shape.layers + per_cell * layout.cells
    bookkeeping += _BYTES_PER_CHOICE * shape.vocabulary if layout.subset else 0
    whole = Footprint(
        weights=weights.total,
        kv_cache=buffers.kv_cache,
        recurrent_state=buffers.recurrent_state,
        compute=buffers.compute * max(1, len(machine.gpus)) + beside + subset_bytes(layout),
        overhead=bookkeeping + weights.uncertainty,
        host=weights.unused,
    )
    if not machine.gpus:
        # A machine that was only described may turn out to run the stock kernels.
        copy = weights.repacked_copy if machine.stock_kernels or not machine.detected else 0
        return replace(whole, overhead=whole.overhead + copy + _work_buffer(shape, layout))

    whole = replace(whole, compute=whole.compute + placement.expert_cache * MIB)
    loads = gpu_loads(shape, weights, buffers, placement)
    on_cpu = sum(weights.layers) + buffers.kv_cache + buffers.recurrent_state - sum(loads[:-1])
    mapped = is_mapped(shape.layers, placement, machine)
    if machine.unified:
        # Metal works on the mapped file itself, so tied embeddings need no second copy.
        copy = 0 if mapped and machine.is_mac else weights.tied
        return replace(whole, overhead=whole.overhead + copy, host=whole.host + on_cpu, ram=on_cpu)
    outside, work = on_cpu + weights.inputs + beside + bookkeeping, _work_buffer(shape, layout)
    return replace(
        whole,
        host=whole.host + outside,
        ram=0 if mapped else outside + weights.tied + work + _PROCESS_BYTES,
    )


def subset_bytes(layout: Layout) -> int:
    """A head's subsets have rows, ids and logits, all on the device of its output layer."""
    if not (subset := layout.subset):
        return 0
    scored = layout.batch if layout.scores_every_row else layout.outputs
    # A slot's logits are made, joined to the base's, and perhaps scaled.
    each_slot = (subset.base + subset.page) * (1 + 3 * layout.shortlists)
    values = scored * subset.base + layout.slots * each_slot
    return subset.rows(layout.slots) * subset.row_bytes + FLOAT * values


def _work_buffer(shape: Shape, layout: Layout) -> int:
    """The CPU's kernels hold a product's inputs there, or else the scores of attention."""
    width = max(shape.width, shape.feed_forward)
    if experts := shape.experts:
        width = max(width, experts.used * max(shape.width, experts.feed_forward))
    scores = min(_SCORES_HELD, layout.cells * layout.batch * shape.heads)
    return FLOAT * max(layout.batch * width, scores, layout.cells * _QUERIES_HELD)


def gpu_loads(shape: Shape, weights: Weights, buffers: Buffers, placement: Placement) -> list[int]:
    """Return the weights and the cache of each layer on a GPU, with the output as the last."""
    first = first_gpu_layer(shape.layers, placement)
    count = shape.layers - first
    # Layers with a full cache come at intervals, and the last layer is one of them.
    cached = min((cache.layers for cache in shape.caches), default=shape.layers)
    memory = buffers.kv_cache * math.ceil(cached * count / shape.layers) // cached
    memory += buffers.recurrent_state * count // shape.layers
    shares = [memory * (n + 1) // count - memory * n // count for n in range(count)]
    layers = zip(weights.layers[first:], weights_on_cpu(weights, placement)[first:], strict=True)
    loads = [size - on_cpu + share for (size, on_cpu), share in zip(layers, shares, strict=True)]
    return [*loads, weights.output]


def state_bytes(buffers: Buffers, layout: Layout) -> int:
    return buffers.recurrent_state // (layout.sequences * (1 + layout.snapshots))


def with_kept_prompt(
    footprint: Footprint, shape: Shape, layout: Layout, buffers: Buffers, machine: Machine
) -> Footprint:
    values = sum(
        cache.layers * cache.window * cache.values_per_token
        for cache in shape.caches
        if cache.window < layout.capacity
    )
    size = state_bytes(buffers, layout) + round(values * BYTES_PER_VALUE[layout.kv_type])
    return _with_ram(footprint, size * layout.slots * layout.checkpoints, machine)


def with_taps(
    footprint: Footprint, target: Shape, layout: Layout, wiring: Wiring, machine: Machine
) -> Footprint:
    """`layout` is the target's, whose graph must now keep each state that is tapped."""
    width = target.width * max(1, len(wiring.layers))
    batch, log = (FLOAT * width * n for n in (layout.batch, wiring.logged_tokens(width, layout)))
    footprint = replace(footprint, compute=footprint.compute + batch)
    return _with_ram(footprint, log * layout.slots + _COPIES_IN_FLIGHT * batch, machine)


def with_projector(
    footprint: Footprint, projector: ProjectorInfo, gpu: int | None, machine: Machine
) -> Footprint:
    """Without a `gpu` it runs on the CPU. Attention is taken to keep no scores."""
    graph = FLOAT * projector.patches * (8 * projector.width + 2 * projector.feed_forward)
    size = projector.weights + graph + _IMAGE_BYTES
    footprint = replace(footprint, projector=size)
    if machine.gpus and gpu is None:
        in_ram = footprint.ram + size
        return replace(footprint, host=footprint.host + size, ram=in_ram)
    by_gpu = (each + size if at == gpu else each for at, each in enumerate(footprint.by_gpu))
    return replace(footprint, by_gpu=tuple(by_gpu))


def _with_ram(footprint: Footprint, size: int, machine: Machine) -> Footprint:
    if not size:
        return footprint
    outside = size if machine.gpus and not machine.unified else 0
    return replace(
        footprint,
        overhead=footprint.overhead + size,
        host=footprint.host + outside,
        ram=footprint.ram + (outside if footprint.ram else 0),
    )
