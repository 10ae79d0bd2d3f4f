"""Putting the subsets' rows into a head's graph, in the place of its output layer.

llama.cpp shows each new graph to its backend samplers, once for each output that a sequence may
have. Ours answers with products of the tables, and the ids of their rows. So one graph still does
the whole step, for any number of slots, and is reused as before. The whole layer stays in the
graph, and is computed only for a batch in which some slot has no subset.
"""

import ctypes
from ctypes import CFUNCTYPE, c_void_p
from dataclasses import dataclass, field
from typing import Any

import llama_cpp

from localspec.runtime.layout import Layout, Subset
from localspec.runtime.library.symbols import bound
from localspec.runtime.library.tensors import COMPUTE, GgmlTensor, TensorPointer, ggml
from localspec.runtime.subset.tables import Tables


class _SamplerData(ctypes.Structure):
    _fields_ = tuple((name, TensorPointer) for name in ("logits", "probs", "sampled", "candidates"))


_Notice = CFUNCTYPE(None, c_void_p)
_Name = CFUNCTYPE(c_void_p, c_void_p)
_Init = CFUNCTYPE(ctypes.c_bool, c_void_p, c_void_p, ctypes.c_uint32)
_Apply = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, ctypes.POINTER(_SamplerData))
_NAME = ctypes.create_string_buffer(b"subset")


class _SamplerInterface(ctypes.Structure):
    _fields_ = (
        ("name", _Name),
        ("for_the_cpu", c_void_p * 5),
        ("backend_init", _Init),
        ("backend_accept", c_void_p),
        ("backend_apply", _Apply),
        ("backend_set_input", _Notice),
        ("backend_reset", _Notice),
        ("copy_state", c_void_p),
    )


@dataclass
class _Graph:
    padded: GgmlTensor
    """The samplers of llama.cpp read this copy of the whole layer's logits."""
    nodes: list[GgmlTensor]
    """These are the whole layer's product, and what scales it."""
    states: Any = None
    base: Any = None
    slots: dict[int, tuple[int, Any, Any]] = field(default_factory=dict)
    """Each slot has the number of its first row, its logits, and their ids."""


class GraphEditor:
    """Until it has `tables`, as in a dry run, it only finds the output layer."""

    def __init__(self, subset: Subset, layout: Layout) -> None:
        self.layer: GgmlTensor | None = None
        self.tables: Tables | None = None
        self.uses_subset = [False] * layout.sequences
        """A change holds from the next graph that llama.cpp builds."""
        self.subset, self._name, self._most_rows = subset, subset.tensor.encode(), layout.shortlists
        self._graph: _Graph | None = None
        self._slots: dict[int, int] = {}  # by the address of the sampler
        self._interface = _SamplerInterface(
            name=_Name(lambda _: ctypes.addressof(_NAME)),
            backend_init=_Init(lambda *_: True),
            backend_apply=_Apply(self._apply),
            backend_set_input=_Notice(self._skip_whole_layer),
            backend_reset=_Notice(self._reset),
        )

    def sampler(self, slot: int) -> Any:
        """The chain that gets the sampler frees it. The editor must outlive both."""
        create = bound("llama_sampler_init", c_void_p, c_void_p, c_void_p)
        self._slots[address := create(ctypes.addressof(self._interface), None)] = slot
        return ctypes.cast(address, llama_cpp.llama_sampler_p_ctypes)

    def _reset(self, _sampler: int) -> None:
        self._graph = None

    def _apply(self, sampler: int, arena: int, _graph: int, pointer: Any) -> None:
        data, slot = pointer.contents, self._slots[sampler]
        whole_row = data.logits.contents
        graph = self._graph = self._graph or self._find(whole_row)
        if not (graph and self.uses_subset[slot]):
            return
        row = whole_row.view_offs // graph.padded.nb[1]
        if slot not in graph.slots:
            graph.slots[slot] = row, *self._score(graph, arena, slot, row)
        first, logits, ids = graph.slots[slot]
        # An output that the batch lacks is given as row 0, and is never computed.
        size, offset = logits.contents.ne[0], max(0, row - first) * logits.contents.nb[1]
        data.logits, data.candidates = ggml("view_1d")(arena, logits, size, offset), ids

    def _find(self, whole_row: GgmlTensor) -> _Graph | None:
        if not whole_row.view_src:  # llama.cpp first tries a sampler on a tensor of its own.
            return None
        padded = whole_row.view_src.contents
        nodes = [padded.source(0)]
        while _only_scales(nodes[0]):
            nodes.insert(0, nodes[0].source(0))
        if nodes[0].operation != "MUL_MAT" or nodes[0].source(0).name != self._name:
            return None
        self.layer = nodes[0].source(0)
        return _Graph(padded, nodes)

    def _score(self, graph: _Graph, arena: int, slot: int, first: int) -> tuple[Any, Any]:
        """A slot's rows are consecutive. The base is read once, for the rows of all slots."""
        assert self.tables is not None
        product, *scalings = graph.nodes
        rows = max(1, product.ne[1])

        def some(tensor: Any, start: int, count: int) -> Any:
            width, stride = tensor.contents.ne[0], tensor.contents.nb[1]
            return ggml("view_2d")(arena, tensor, width, count, stride, start * stride)

        def times(table: Any, start: int, count: int) -> Any:
            result = ggml("mul_mat")(arena, table, some(graph.states, start, count))
            result.contents.op_params = product.op_params  # its precision
            return result

        if not graph.base:  # With a spare row, a batch without outputs has the same nodes.
            graph.states = ggml("pad")(arena, product.src[1], 0, 1, 0, 0)
            graph.base = times(self.tables.base, 0, rows)
        count = min(self._most_rows, rows - first)
        page = times(self.tables.pages[slot], first, count)
        logits = ggml("concat")(arena, some(graph.base, first, count), page, 0)
        for node in scalings:
            copy = (scaled := ggml("dup_tensor")(arena, logits)).contents
            copy.op, copy.op_params, copy.src = node.op, node.op_params, node.src
            copy.src[0], logits = logits, scaled
        return logits, ggml("view_1d")(arena, self.tables.ids[slot], logits.contents.ne[0], 0)

    def _skip_whole_layer(self, _sampler: int) -> None:
        """The graph is about to run. Its flags now tell whether any output reads that layer."""
        graph, self._graph = self._graph, None
        if graph and not graph.padded.flags & COMPUTE:
            for node in graph.nodes:
                node.flags &= ~COMPUTE


def _only_scales(node: GgmlTensor) -> bool:
    return node.operation == "SCALE" or (node.operation == "MUL" and node.source(1).ne[0] == 1)
