"""`localspec serve` against llama-server, on generated weights of full size.

    python -m benchmarks.full_size FOLDER LLAMA-SERVER dense|hybrid|experts

The layers are random, and add little to a token's embedding. The output layer sends each token to
a fixed successor, and a drafter knows three quarters of these. So the costs are real, and the
acceptance is made up. No token recurs: lookup never gains, and nor does a cache of experts by
locality. As in real text, 3% of the tokens lie outside a head's subset. Each of llama-server's
settings is raced in turn. Quote the lowest ratio.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs

from benchmarks.racing.comparison import race_cases
from benchmarks.racing.http_lanes import Ours, Theirs
from benchmarks.support.workloads import GREEDY, Case
from localspec.models.catalog.entries import load_catalog
from localspec.models.generated.architectures import full_name
from localspec.models.generated.targets import header_of
from localspec.models.generated.tokenizer import TOKENS
from localspec.models.gguf.header import Tensor
from localspec.models.gguf.local import open_model
from localspec.models.gguf.writer import Planned
from localspec.models.info import ModelInfo
from localspec.plan.hardware.detect import detect
from localspec.reporting import MIB
from localspec.sampling import Sampling
from testkit.models.skeleton import architecture_of, random_tensor
from testkit.models.weight_types import WEIGHT_TYPES

LAYER_WEIGHT, TOP_LOGIT = 0.1, 24
SURE_AND_WRONG, UNSURE = 0.12, 0.13  # shares of a drafter's proposals
CONTEXT, PROMPT_TOKENS, REPLY_TOKENS, PROMPTS_EACH = 8192, (256, 4096), 256, 2
SERVER_LENGTHS = (2, 4, 7)
COMMON_TOKENS, RARE_SHARE = 64_000, 0.03
_BLOCK = 256  # values
_RESIDUAL = ("attn_output", "ffn_down", "ssm_out")


def cycles(vocabulary):
    """A reply goes round the first, which has the common tokens and a few of the others."""
    random = np.random.default_rng(1)
    rare = random.permutation(np.arange(COMMON_TOKENS, vocabulary))
    few, others = np.split(rare, [round(RARE_SHARE * COMMON_TOKENS)])
    return random.permutation([*range(len(TOKENS), COMMON_TOKENS), *few]), others


def write_model(folder, name, *, small, mtp_layers=0, is_draft=False):
    """It has the dimensions of this entry of the catalog. If `small`, it has four layers."""
    entry = load_catalog().entry(name)
    path = folder / (f"{name}-small.gguf" if small else f"{name}.gguf")
    if path.exists():
        return path
    shape = structs.replace(entry.shape, tied=False)
    if small:
        caches = tuple(
            structs.replace(it, layers=it.layers * 4 // shape.layers) for it in shape.caches
        )
        shape = structs.replace(shape, layers=4, caches=caches)
    model, sizes = header_of(architecture_of(entry), shape, mtp_layers)
    if mtp_layers:
        sizes[f"blk.{shape.layers}.nextn.embed_tokens"] = sizes["token_embd"]
    kind, random = WEIGHT_TYPES["Q8_0" if is_draft else "Q4_K"], np.random.default_rng(0)
    # An embedding is a choice of sample blocks, and its successor's output row is the same choice.
    blocks = random.integers(_BLOCK, size=(shape.vocabulary, shape.width // _BLOCK))
    outputs, guessed = random.permutation(blocks.T).T, blocks.copy()
    for words in cycles(shape.vocabulary):
        outputs[np.roll(words, -1)] = blocks[words]
    luck = random.random(shape.vocabulary)
    guessed[luck < SURE_AND_WRONG] = random.permutation(blocks)[luck < SURE_AND_WRONG]
    guessed[luck > 1 - UNSURE] = random.integers(_BLOCK, size=blocks.shape)[luck > 1 - UNSURE]

    def make(tensor, own, size):
        if tensor.endswith(("token_embd", "embed_tokens")):
            return own.sample(1.0)[guessed if is_draft or "nextn" in tensor else blocks]
        if tensor == "output":
            return own.sample(TOP_LOGIT / shape.width)[outputs]
        if "norm" in tensor:
            return np.ones(size, np.float32)
        if tensor.endswith("eh_proj"):  # It passes the token's embedding on.
            return own.quantize(np.eye(*size[::-1], dtype=np.float32))
        scale = LAYER_WEIGHT if any(part in tensor for part in _RESIDUAL) else 1.0
        return random_tensor(random, full_name(tensor), own, size, scale)

    plan = []
    for tensor, size in sizes.items():
        is_matrix = len(size) > 1 and size[0] % _BLOCK == 0 and "gate_inp" not in tensor
        own = kind if is_matrix else WEIGHT_TYPES["F32"]
        record = Tensor(full_name(tensor), own.name, size[::-1], 0, own.bytes_for(math.prod(size)))
        plan.append(Planned(record, partial(make, tensor, own, size)))
    print(f"Writing {path.name}")
    return model.write_planned(path.with_suffix(".part"), plan).replace(path)


def contests(name, write):
    """Yield a model, our drafters and flags, and llama-server's settings."""
    lengths = [["--spec-draft-n-max", str(n), "--spec-draft-p-min", "0.4"] for n in SERVER_LENGTHS]
    if name == "dense":
        model, draft = write("qwen3-8b"), write("qwen3-0.6b", is_draft=True)
        drafting = ["--spec-type", "draft-simple", "--model-draft", str(draft)]
        yield model, [draft, "lookup"], {}, [[], *([*drafting, *each] for each in lengths)]
    elif name == "hybrid":
        settings = [[], *(["--spec-type", "draft-mtp", *each] for each in lengths)]
        yield write("qwen3.5-9b", mtp_layers=1), ["mtp", "lookup"], {}, settings
    else:  # A quarter of the experts stay on the GPU, or else a cache takes their room.
        experts = ModelInfo.read(open_model(model := write("qwen3-30b-a3b"))).weights.experts
        in_ram, loading = len(experts) * 3 // 4, ["--load-mode", "none"]
        yield model, ["lookup"], {"cpu_experts": in_ram}, [[*loading, "--n-cpu-moe", str(in_ram)]]
        if detect().gpus:
            cache = sum(experts[in_ram:]) // MIB
            flags = [*loading, "--cpu-moe", "--moe-cache-mib", str(cache)]
            yield model, ["lookup"], {"cpu_experts": len(experts), "expert_cache": cache}, [flags]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for models of up to 17 GB")
    parser.add_argument("server", type=Path, help="llama-server's program")
    parser.add_argument("race", choices=["dense", "hybrid", "experts"])
    parser.add_argument("--small", action="store_true", help="four layers, and short requests")
    options, random = parser.parse_args(), np.random.default_rng(2)
    options.folder.mkdir(exist_ok=True)
    write = partial(write_model, options.folder, small=options.small)
    shorter = 8 if options.small else 1

    def cases():
        for length in (tokens // shorter for tokens in PROMPT_TOKENS * PROMPTS_EACH):
            prompt = random.integers(len(TOKENS), COMMON_TOKENS, length).tolist()
            yield Case(f"{length} tokens", prompt, REPLY_TOKENS // shorter)

    for model, drafters, flags, settings in contests(options.race, write):
        with Ours(str(model), *drafters, ctx=CONTEXT, **flags) as ours:
            for setting in settings:
                words = [*setting, "--ctx-size", str(CONTEXT)]
                with Theirs(model, words, detect().threads, options.server) as theirs:
                    for sampling in (GREEDY, Sampling()):
                        print(
                            f"\n{model.name} at {sampling.temperature}, against",
                            *setting or ["plain"],
                        )
                        lanes = {"localspec": ours, "llama-server": theirs}
                        race_cases(lanes, list(cases()), sampling, remembers=False)


if __name__ == "__main__":
    main()
