"""A plan as the command of another server, with what does not carry over."""

import json
from typing import NamedTuple

from localspec.errors import LocalspecError
from localspec.models.checked import MTP
from localspec.models.filenames import is_gguf_name
from localspec.models.local import LocalModel
from localspec.models.reference import parse_named
from localspec.models.resolve import where_to_look
from localspec.plan.candidate import Candidate
from localspec.plan.settings import DEFAULT_KV_TYPE
from localspec.plan.setup import Setup
from localspec.reporting import shell_command

_USUAL_LENGTH = 3
_MATCHED, _COPIED = 6, 15  # tokens: llama-server's best lookup in benchmarks/tune_server.py


class Export(NamedTuple):
    command: str
    notes: list[str]


def export_setup(setup: Setup, server: str) -> Export:
    if (place := _place(setup.target)) is None:
        raise LocalspecError(
            f"{server} cannot fetch {setup.target.name} by that name.",
            f"Run `localspec pull {setup.target.reference}`, and export again.",
        )
    words, notes = (_vllm if server == "vllm" else _llama_server)(setup, place)
    if setup.drafters and setup.draft_tokens is None:
        notes.append(
            f"{server} keeps to this length of draft whether or not it pays, where localspec "
            "decides at each step. Compare it with no speculation under your own load."
        )
    notes.append(f"{server} has its own sampler and buffers, so seeds and memory use differ.")
    return Export(shell_command(words), notes)


def _llama_server(setup: Setup, place: str) -> tuple[list[object], list[str]]:
    placement, notes = setup.placement, list[str]()
    words: list[object] = [
        "llama-server",
        "--model" if _is_here(setup.target) else "--hf-repo",
        place,
    ]
    words += ["--parallel", setup.slots, "--ctx-size", setup.context * setup.slots]
    words += ["--n-gpu-layers", "all" if placement.gpu_layers < 0 else placement.gpu_layers]
    words += ["--n-cpu-moe", placement.cpu_experts] * bool(placement.cpu_experts)
    if setup.kv_type != DEFAULT_KV_TYPE:
        words += ["--cache-type-k", setup.kv_type, "--cache-type-v", setup.kv_type]
    kinds: list[str] = []
    for draft in setup.drafts:
        if problem := "it takes one draft" if kinds else _llama_server_problem(draft):
            notes.append(f"{draft.name} is left out: {problem}.")
            continue
        head = draft.head
        kind = (
            "simple"
            if not head
            else "dflash2"
            if head.block and head.block.candidates
            else head.kind
        )
        kinds.append(f"draft-{kind}")
        if not (head and head.inside):
            words += ["--model-draft" if _is_here(draft) else "--spec-draft-hf", _place(draft)]
        words += ["--spec-draft-n-max", _length(setup)]
    if setup.lookup:
        kinds.append("ngram-simple")
        words += ["--spec-ngram-simple-size-n", _MATCHED]
        words += ["--spec-ngram-simple-size-m", setup.draft_tokens or _COPIED]
    return words + ["--spec-type", ",".join(kinds)] * bool(kinds), notes


def _llama_server_problem(draft: Candidate) -> str | None:
    if draft.head and draft.head.inside:
        return None
    if _place(draft) is None:
        return f"run `localspec pull {draft.reference}`, and export again"
    if draft.gguf and any(
        draft.gguf.header.value(key) is True for key in ("fc_norm", "norm_output")
    ):
        return "llama-server would skip the two norms of EAGLE 3.1"
    return None


def _vllm(setup: Setup, place: str) -> tuple[list[object], list[str]]:
    words: list[object] = ["vllm", "serve", place, "--max-model-len", setup.context]
    words += ["--max-num-seqs", setup.slots] * (setup.slots > 1)
    notes = [
        "vLLM reads GGUF through vllm-gguf-plugin, which it calls experimental. Add --tokenizer "
        "with the publisher's repository, or better, serve the publisher's own weights.",
        "Tool calls need --enable-auto-tool-choice and the family's --tool-call-parser.",
    ]
    if setup.kv_type != DEFAULT_KV_TYPE:
        words += ["--kv-cache-dtype", "fp8"]
        notes.append(f"It has no {setup.kv_type} cache, so the command asks for fp8.")
    if not setup.placement.is_whole(setup.target.shape.layers):
        notes.append("Layers and experts on the CPU do not carry over: see its --cpu-offload-gb.")
    methods: dict[str, dict[str, object]] = {}  # by drafter
    for draft in setup.drafts:
        if draft.head and draft.head.inside:
            methods[draft.name] = {"method": MTP}
        elif not draft.head and (its_place := _place(draft)):
            methods[draft.name] = {"method": "draft_model", "model": its_place}
        else:
            notes.append(f"{draft.name} is left out: vLLM needs the checkpoint that it came from.")
    if setup.lookup:
        methods["Lookup"] = {"method": "ngram", "prompt_lookup_max": _MATCHED}
    if methods:
        config = next(iter(methods.values())) | {"num_speculative_tokens": _length(setup)}
        words += ["--speculative-config", json.dumps(config)]
    notes += [f"{name} is left out: vLLM runs one method at a time." for name in list(methods)[1:]]
    return words, notes


def _length(setup: Setup) -> int:
    return setup.draft_tokens or _USUAL_LENGTH


def _is_here(model: Candidate) -> bool:
    return isinstance(model.gguf, LocalModel)


def _place(model: Candidate) -> str | None:
    """Its file, or else repository:QUANT if that is enough to find it."""
    if isinstance(model.gguf, LocalModel):
        return str(model.gguf.shards[0].absolute())
    reference = parse_named(model.reference)
    selector, (source, *_) = where_to_look(reference)
    is_published = source.format == "gguf" and "@" not in reference.name
    by_quant = is_published and not model.head and not is_gguf_name(selector or "")
    return f"{source.repo}:{model.quant}" if by_quant else None
