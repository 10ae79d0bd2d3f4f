"""The errors of the planner's formulas against published load logs and scoreboards."""

import tomllib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import msgspec

from localspec.config import Placement
from localspec.drafters.kinds.mtp import MtpSpec
from localspec.models.catalog.entries import load_catalog
from localspec.models.gguf.shape import Shape
from localspec.models.info import ModelInfo
from localspec.plan.hardware.machine import METAL, Gpu, Machine
from localspec.plan.memory.buffers import estimate_buffers
from localspec.plan.memory.footprint import place, weights_on_cpu
from localspec.plan.speed.plain import gpu_seconds, scores
from localspec.reporting import GIB, MIB
from localspec.runtime.layout import Layout

_RECORDS = tomllib.loads(Path(__file__).with_name("memory_logs.toml").read_text(encoding="utf-8"))
LOGS = _RECORDS["logs"]
SHAPES = {name: entry.shape for name, entry in load_catalog().entries.items()}
SHAPES |= msgspec.convert(_RECORDS["shapes"], dict[str, Shape])


def memory_errors(log):
    """Predicted over logged, less one, for each figure that the log has."""
    quant, layout = log.get("quant", "F16"), Layout(**log["layout"])
    sizes = {quant: round(log.get("file_gib", 1) * GIB)}
    target = ModelInfo.listed(log["model"], quant, SHAPES[log["model"]], sizes)
    own, total = _predict(target, layout, log)
    predicted = {"kv": own.kv_cache, "recurrent": own.recurrent_state, "total": total}
    if "mtp_kv_mib" in log:
        head = MtpSpec.inside(target).info
        layout = replace(layout, kv_type=log.get("mtp_kv_type", layout.kv_type))
        buffers, total = _predict(head, layout, log)
        predicted |= {"mtp_kv": buffers.kv_cache, "total": predicted["total"] + total}
    return {
        name: size / MIB / log[f"{name}_mib"] - 1
        for name, size in predicted.items()
        if f"{name}_mib" in log
    }


def _predict(model, layout, log):
    """(buffers, total). A log shows no overhead, so the total leaves ours out."""
    backend, placement = log.get("backend", "CUDA"), Placement(-1, log.get("cpu_experts", 0))
    gpu = Gpu("", backend, 0, 0, (1, 1), unified=backend == METAL)
    machine = Machine((gpu,) * log.get("gpus", 1), None, 1)
    streamed = max(weights_on_cpu(model.weights, placement))
    buffers = estimate_buffers(model.shape, layout, gpus=len(machine.gpus), streamed=streamed)
    # Nor does it show the tokenizer, or the logits that a server copies out a few at a time.
    weights = replace(model.weights, tokenizer=0, uncertainty=0)
    footprint = place(model.shape, weights, replace(layout, outputs=1), buffers, placement, machine)
    return buffers, footprint.total - footprint.overhead * gpu.unified


def speed_errors():
    """By device: each of its scores, predicted by a fit that has seen none of them."""
    errors = defaultdict(list)
    for score in scores():
        seconds = gpu_seconds(score.work, score.family, score.gbps, without=score.device)
        errors[score.device].append(1 / seconds / score.tokens_per_second - 1)
    return errors
