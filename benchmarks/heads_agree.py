"""Whether our heads draft what llama-server's do, on the same generated files. Nothing is timed.

python benchmarks/heads_agree.py
"""

import os
import re
import tempfile
from pathlib import Path

from common import GREEDY
from llama_server import Server
from msgspec import structs
from race import race

from localspec.models import generated
from localspec.models.generated.heads import BLOCK, MASK
from localspec.selftest.steering import text_of
from testkit.models.variants import Eagle, split_off_mtp
from testkit.pairs import load_pair
from testkit.scripted import Outcome

PROMPTS, REPLY_TOKENS = [text_of(40, seed) for seed in range(5)], 40
_ROW = re.compile(r"(\d+): id = +(\d+) .*pos = +(\d+), .*output = (\d)")


def cases():
    """name -> (target, head, llama-server's name for it, proposals a step)"""
    target, eagle = generated.target, Eagle(norm_before_fc=True, norm_before_residual=True)
    shared = structs.replace(generated.SHAPES["gemma4"], layers=6, per_layer_width=32)
    small_gemma, last = target("gemma4", shape=shared), {"target_layers": [2, 3, 4]}
    return {
        "MTP, qwen35": (target("qwen35", mtp_layers=1), None, "mtp", 3),
        "MTP sidecar, qwen35": (*split_off_mtp(target("qwen35", mtp_layers=1)), "mtp", 3),
        "MTP of three layers, hy_v3": (target("hy_v3", mtp_layers=3), None, "mtp", 3),
        "Assistant, gemma4": (target("gemma4"), generated.assistant(), "mtp", 3),
        "Assistant, gemma4 with shared layers": (small_gemma, generated.assistant(), "mtp", 3),
        "EAGLE-3, llama": (target("llama"), Eagle().as_gguf(), "eagle3", 3),
        "EAGLE-3, gpt-oss": (target("gpt-oss"), eagle.as_gguf().changed(last), "eagle3", 3),
        "DFlash, llama": (target("llama"), generated.dflash(), "dflash", BLOCK - 1),
        "DFlash2, qwen35": (
            target("qwen35"),
            generated.dflash(2, mrope=True),
            "dflash2",
            BLOCK - 1,
        ),
    }


def with_few_words(model):
    """So that a head with random weights is often right."""
    name = "output" if "output" in model.weights else "token_embd"
    if model.architecture in ("eagle3", "dflash"):  # They borrow the target's.
        return model
    scores = model.weights[name] / 20
    scores[100:104] *= 20
    return model.changed(weights={name: scores})


def our_drafts(target, head, length, prompt):
    """(the draft at each position, how many proposals were accepted)"""
    drafts = {}
    with load_pair(target, head or "mtp", length=length, threads=1) as pair:
        decode = pair.slots[0].decode

        def recording(tokens, outputs, branches=()):
            if outputs == length + 1:
                drafts[len(pair.slots[0].tokens)] = list(tokens)
            return decode(tokens, outputs, branches)

        pair.slots[0].decode = recording
        return drafts, Outcome(pair.engine, prompt, max_tokens=REPLY_TOKENS).statistics.accepted


def their_drafts(target, head, kind, length, prompt):
    """From its log of batches. Only the target's want an output for a whole draft."""
    flags = ["--verbose", "--spec-type", f"draft-{kind}", "--spec-draft-n-max", str(length)]
    flags += ["--ctx-checkpoints", "0"]  # With them, its EAGLE drafts differ from its own without.
    with Server(target, [*flags, *(["--model-draft", head] if head else [])], 1) as server:
        race({server: REPLY_TOKENS}, prompt, GREEDY)
        race({server: 1}, prompt[:1], GREEDY)  # Its log lags behind.
        log = server.log
    batches = []
    for row, *fields in _ROW.findall(log):
        batches += [[]] * (row == "0")
        batches[-1].append(tuple(map(int, fields)))
    drafts = {}
    for tokens, positions, outputs in (zip(*batch, strict=True) for batch in batches):
        if sum(outputs) == length + 1 and tokens[1] != MASK:
            drafts.setdefault(positions[0], list(tokens))
    return drafts


def main():
    os.environ["LLAMA_BATCH_DEBUG"] = "1"
    print("| Head | Drafts | Equal to llama-server's | Tokens accepted |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOCALSPEC_HOME"] = folder
        for name, (model, head, kind, length) in cases().items():
            target = with_few_words(model).write(Path(folder, "target.gguf"))
            head = head and with_few_words(head).write(Path(folder, "head.gguf"))
            total = equal = accepted = 0
            for prompt in PROMPTS:
                ours, count = our_drafts(target, head, length, prompt)
                theirs = their_drafts(target, head, kind, length, prompt)
                equal += sum(draft == theirs.get(position) for position, draft in ours.items())
                total, accepted = total + len(ours), accepted + count
            print(f"| {name} | {total} | {equal} | {accepted} |", flush=True)


if __name__ == "__main__":
    main()
