"""Formulas for what llama.cpp allocates for a context. The tests hold them to its dry run."""

from localspec.errors import CacheTypeError
from localspec.models.gguf.shape import Cache, Shape
from localspec.reporting import MIB
from localspec.runtime.layout import Buffers, Layout, rounded_cells

LONGEST_CONTEXT = 2**20
"""No longer context is searched or dry-run: even a dry run keeps a record of every cell."""

BYTES_PER_VALUE = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
_QUANT_BLOCK = 32
FLOAT = 4
_FRAGMENTATION = 6 * MIB
_PIPELINE_COPIES = 4  # of the inputs, when several GPUs take turns


def estimate_buffers(shape: Shape, layout: Layout, *, gpus: int, streamed: int = 0) -> Buffers:
    """`streamed` is how much of a layer lives on the CPU. Long batches copy it to the GPU."""
    state = shape.recurrent
    copies = layout.sequences * (1 + layout.snapshots)
    inputs = _inputs(shape, layout)
    in_flight = inputs * (_PIPELINE_COPIES if gpus > 1 and not streamed else 1)
    return Buffers(
        kv_cache=sum(_cache_bytes(cache, layout) for cache in shape.caches),
        recurrent_state=state.layers * state.state_values * FLOAT * copies if state else 0,
        compute=in_flight + _widest_stage(shape, layout, gpus, streamed) + _FRAGMENTATION,
        host_compute=in_flight if gpus else 0,
    )


def _cache_bytes(cache: Cache, layout: Layout) -> int:
    if layout.kv_type != "f16" and any(size % _QUANT_BLOCK for size in cache.head_sizes):
        raise CacheTypeError(
            f"A {layout.kv_type} cache needs a head size that the block size, {_QUANT_BLOCK}, "
            f"divides, and this model's is {cache.head_size}.",
            "Use --kv-type f16.",
        )
    cells = _cells(cache, layout) * _streams(layout)
    return round(cache.layers * cells * cache.values_per_token * BYTES_PER_VALUE[layout.kv_type])


def _streams(layout: Layout) -> int:
    return 1 if layout.shared_cache else layout.sequences


def _cells(cache: Cache, layout: Layout) -> int:
    cells = rounded_cells(rounded_cells(layout.cells) // _streams(layout))
    if not cache.window:
        return cells
    windows = cache.window * layout.sequences // _streams(layout)
    return rounded_cells(min(cells, windows + layout.batch))


def _inputs(shape: Shape, layout: Layout) -> int:
    masks = sum(_cells(cache, layout) for cache in shape.caches)
    return layout.batch * (2 * shape.width * FLOAT + masks * 2)


def _widest_stage(shape: Shape, layout: Layout, gpus: int, streamed: int) -> int:
    """The stages of a step reuse one buffer, beside a few copies of the hidden state."""
    row = layout.batch * FLOAT  # the bytes of one value for each token
    widths = [3 * shape.feed_forward]
    if experts := shape.experts:
        widths.append(experts.used * (3 * experts.feed_forward + shape.width))
    if shape.recurrent:
        widths.append(3 * shape.recurrent.channels)
    # A recurrent layer works on its state, and puts out each snapshot of it.
    # With several slots, their states are also gathered before it and scattered after it.
    copies = layout.snapshots if layout.slots == 1 else layout.slots * (layout.snapshots + 2) + 2
    states = FLOAT * shape.recurrent.state_values * copies if shape.recurrent else 0
    layer_stages = [max(widths) * row + streamed + states]
    for cache in shape.caches:
        cells, attention = _cells(cache, layout), 4 * shape.heads * cache.head_size * row
        if gpus and layout.kv_type != "f16":
            attention += round(cells * cache.values_per_token * 2)  # one layer's cache, as F16
        layer_stages.append(attention)
    per_layer_embeddings = shape.per_layer_width * shape.layers * row
    scored = layout.batch if layout.scores_every_row else layout.outputs
    logits = scored * shape.vocabulary * FLOAT
    logits *= 2 if layout.has_samplers(on_gpu=gpus > 0) else 1  # Those read a padded copy.
    widest = max(max(layer_stages) + 2 * per_layer_embeddings, logits)
    return widest + per_layer_embeddings + 3 * shape.width * row
