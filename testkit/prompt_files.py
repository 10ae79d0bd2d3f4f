"""The same prompts in every format that `bench` and `train` read."""

import csv
import io
import json
import zipfile

from localspec.prompts.reader import Inputs, Reader
from localspec.reporting import Reporter

TEN = [
    "Write a function that adds two numbers, in Python.",
    'Explain "café culture"; be brief.',
    "Fix this:\n\n  x = 1\n  y = x +",
    "What is 1,234.5 times 2?",
    "Describe Zürich in winter.",
    "Translate into French: a tab\tand a pipe | stay.",
    '"Why not?" is a question. Answer it.',
    "=SUM(A1:A3) gives an error. Why?",
    "東京について教えてください。",
    "Name three rivers",
]


def table(rows, separator=",", **options):
    csv.writer(
        text := io.StringIO(), delimiter=separator, lineterminator="\n", **options
    ).writerows(rows)
    return text.getvalue()


def lines(entries):
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


def array(entries):
    return json.dumps(list(entries), indent=2)


def exchange(prompt):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": "A reply."}]


def node(parent, role, *parts, **more):
    content = {"content_type": "text", "parts": list(parts)}
    message = {"author": {"role": role}, "content": content, "recipient": "all", "metadata": {}}
    return {"parent": parent, "message": message | more}


def exported(prompt):
    """It has a hidden system message, and a first wording that the user edited."""
    hidden = {"is_visually_hidden_from_conversation": True}
    mapping = {
        "Root": {"parent": None, "message": None},
        "System": node("Root", "system", "", metadata=hidden),
        "Second": node("System", "user", prompt),
        "Reply": node("Second", "assistant", "A reply."),
        "First": node("System", "user", "A wording that was edited away"),
    }
    return {"title": "A private title", "mapping": mapping, "current_node": "Reply"}


def archive(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as zipped:
        for name, text in files.items():
            zipped.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def in_each_format(prompts):
    """Return the text of a file by its name. No name says that it holds prompts."""
    numbered = [("id", "prompt", "notes"), *((at, it, "") for at, it in enumerate(prompts))]
    batch = {"method": "POST", "url": "/v1/chat/completions"}
    return {
        "ruled.txt": "\n---\n".join(prompts) + "\n",
        "commas.csv": table(numbered),
        "semicolons.csv": table(numbered, ";"),
        "pipes.csv": table(numbered, "|"),
        "tabs.tsv": table(numbered, "\t"),
        "unicode.txt": table(numbered, "\t"),
        "alone.csv": table([["Prompt"], *([each] for each in prompts)]),
        "quoted.csv": table(numbered, quoting=csv.QUOTE_ALL),
        "alpaca.csv": table([("instruction", "input"), *((each, "") for each in prompts)]),
        "strings.json": array(prompts),
        "own.jsonl": lines({"prompt": each} for each in prompts),
        "turns.jsonl": lines({"question_id": 1, "turns": [each]} for each in prompts),
        "alpaca.json": array({"instruction": it, "input": "", "output": "x"} for it in prompts),
        "openai.jsonl": lines({"messages": exchange(each)} for each in prompts),
        "sharegpt.json": array(
            {"conversations": [{"from": "human", "value": it}, {"from": "gpt", "value": "x"}]}
            for it in prompts
        ),
        "batch.jsonl": lines(
            batch | {"custom_id": str(at), "body": {"model": "m", "messages": exchange(it)[:1]}}
            for at, it in enumerate(prompts)
        ),
        "conversations.json": array(map(exported, prompts)),
    }


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_cases(path):
    return [case for _, each in Reader(Inputs([str(path)]), Reporter()) for case in each.cases]
