"""How often trained heads are right in the real engine. Nothing is timed.

    python trained_heads.py depths MODEL test.jsonl new.gguf plain.gguf
    python trained_heads.py server MODEL test.jsonl plain.gguf

`depths` compares heads on the prompts as they are, after a long conversation, and under another
system prompt. `server` gives a plain EAGLE-3 head to llama-server too.
"""

import sys
from itertools import pairwise
from pathlib import Path

from common import GREEDY, REPLY_TOKENS, open_pair
from llama_server import Server

from localspec.messages.conversation import Message
from localspec.pipeline.prompt import open_prompts
from localspec.reporting import Reporter
from testkit.pairs import switch
from testkit.prompt_files import read_cases
from testkit.scripted import Outcome

DRAFT_LENGTH, PROMPTS, LONG_CONTEXT = 4, 40, 3000
OTHER_SYSTEM = (
    "You are the code reviewer of a bank. Be formal and terse, mention what could go wrong, and "
    "use type hints and British spelling."
)


def encode(pair, history, question):
    prompts, _ = open_prompts(pair.target, pair.vocabulary, None, None, Reporter())
    return prompts.build([*history, Message("user", question)]).tokens


def answer(pair, history, question):
    return Outcome(pair.engine, encode(pair, history, question), GREEDY, max_tokens=REPLY_TOKENS)


def long_conversation(pair, questions):
    """Each reply was written on its own, so that the conversation does not repeat itself."""
    history = []
    for question in questions:
        if len(encode(pair, history, "")) > LONG_CONTEXT:
            return history
        reply = b"".join(map(pair.vocabulary.piece, answer(pair, [], question).tokens))
        history += [Message("user", question), Message("assistant", reply.decode(errors="replace"))]
    raise SystemExit("The file has too few prompts.")


def depths(model, questions, *heads):
    print("| Condition | Head | Token 1 | 2 | 3 | 4 | Tokens a step | Steps |")
    with open_pair(model, "lookup") as pair:
        conditions = {
            "As trained": [],
            "Long context": long_conversation(pair, questions[PROMPTS:]),
            "Another system prompt": [Message("system", OTHER_SYSTEM)],
        }
        for condition, history in conditions.items():
            for head in heads:
                switch(pair, head, length=DRAFT_LENGTH)
                pair.slots[0].rewind(0)  # The head needs the states of the whole prompt.
                steps = [
                    s for each in questions[:PROMPTS] for s in answer(pair, history, each).steps
                ]
                runs = [len(step.accepted) for step in steps if len(step.drafted) == DRAFT_LENGTH]
                reached = [sum(run >= depth for run in runs) for depth in range(DRAFT_LENGTH + 1)]
                rates = " | ".join(f"{b / a:.1%}" for a, b in pairwise(reached))
                row = f"{rates} | {sum(reached) / len(runs):.2f} | {len(runs)}"
                print(f"| {condition} | {Path(head).stem} | {row} |", flush=True)


def server(model, questions, head):
    with open_pair(model, head) as pair:
        switch(pair, head, length=DRAFT_LENGTH)
        prompts = [encode(pair, [], question) for question in questions[:PROMPTS]]
        ours = [answer(pair, [], question) for question in questions[:PROMPTS]]
        target, threads = pair.target.shards[0], pair.plan.machine.threads
    flags = ["--spec-type", "draft-eagle3", "--model-draft", head, "--spec-draft-p-min", "0"]
    flags += ["--spec-draft-n-max", str(DRAFT_LENGTH), "--ctx-checkpoints", "0"]
    body = {"temperature": 0, "n_predict": REPLY_TOKENS, "return_tokens": True}
    with Server(target, flags, threads) as other, other.running():
        theirs = [other.http.post("/completion", json=body | {"prompt": p}).json() for p in prompts]
    totals = {
        "localspec": [(each.statistics.accepted, each.statistics.drafted) for each in ours],
        "llama-server": [
            (t["timings"]["draft_n_accepted"], t["timings"]["draft_n"]) for t in theirs
        ],
    }
    for name, counts in totals.items():
        accepted, drafted = map(sum, zip(*counts, strict=True))
        print(f"{name}: {accepted} of {drafted} proposals accepted, {accepted / drafted:.1%}")
    same = sum(
        list(a.tokens) == b["tokens"][: len(a.tokens)] for a, b in zip(ours, theirs, strict=True)
    )
    print(f"{same} of {len(ours)} replies are the same")


if __name__ == "__main__":
    task, model, path, *heads = sys.argv[1:]
    questions = [case.turns[0] for case in read_cases(Path(path))]
    {"depths": depths, "server": server}[task](model, questions, *heads)
