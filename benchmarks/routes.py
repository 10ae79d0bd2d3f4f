"""Embeddings, images, infill and schemas, through `localspec serve` and a peer's server."""

import base64
import io
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

from common import PROMPTS
from http_lanes import Call, Ours, Theirs
from PIL import Image, ImageDraw
from race import race

from localspec.models.projector import read_projector
from localspec.models.resolve import obtain
from localspec.plan.hardware.detect import detect
from localspec.reporting import Reporter
from testkit.models import minilm
from testkit.plans import parse_flags

_SOURCE = Path(statistics.__file__).read_text(encoding="utf-8")
_TOWN = {"name": {"type": "string"}, "country": {"type": "string"}, "people": {"type": "integer"}}
_SCHEMA = {
    "type": "array",
    "minItems": 3,
    "maxItems": 3,
    "items": {
        "type": "object",
        "properties": _TOWN,
        "required": [*_TOWN],
        "additionalProperties": False,
    },
}


def _chat(content, max_tokens, **more):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens}
    return Call("/v1/chat/completions", body | {"temperature": 0} | more)


def _embedding(texts):
    return Call("/v1/embeddings", {"input": texts})


def _picture(word):
    image, data = Image.new("RGB", (480, 360), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((60, 140), word, fill="black", font_size=72)
    image.save(data, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}]
    return _chat([*parts, {"type": "text", "text": "Describe this picture."}], 16)


def _infill(start):
    before, after = _SOURCE[start : start + 1500], _SOURCE[start + 1700 : start + 2200]
    body = {"input_prefix": before, "input_suffix": after, "n_predict": 32, "temperature": 0}
    return Call("/infill", body)


def _listing(kind):
    wanted = {"type": "json_schema", "json_schema": {"name": "towns", "schema": _SCHEMA}}
    return _chat(f"List three {kind} as JSON.", 96, response_format=wanted)


def compare(model, options):
    """`model` writes the schemas and the infills, so it needs tokens for those."""
    passages = [_SOURCE[at : at + 400] for at in range(0, 25600, 400)]
    with tempfile.TemporaryDirectory() as folder:
        embedder = Path(folder, "embed-minilm.gguf")
        minilm.write_minilm(embedder)
        calls = {
            "One short embedding": [_embedding(each["prompt"][:80]) for each in PROMPTS],
            "64 embeddings": [_embedding(passages)] * 4,
        }
        _race(str(embedder), options, ["--embeddings"], calls)
    projector = obtain(options.vision, Reporter(), with_projector=True).projector
    pictures = list(map(_picture, ("HELLO", "RIVER", "STONE")))
    # llama-server would otherwise scale a picture up, and encode four times as many tiles.
    flags = [
        "--mmproj",
        projector,
        "--image-max-tokens",
        str(read_projector(projector).most_tokens),
    ]
    _race(options.vision, options, flags, {"An image": pictures})
    calls = {
        "Infill": list(map(_infill, range(6000, 30000, 5000))),
        "A schema": list(map(_listing, ("ports", "capitals", "mountain towns", "old cities"))),
    }
    _race(model, options, [], calls)


def _race(model, options, flags, calls):
    """Each kind's first call is not timed."""
    path = obtain(model, Reporter(), may_embed=True).shards[0]
    with (
        closing(Ours(model, parse_flags())) as ours,
        Theirs(path, [*flags, "--load-mode", "none"], detect().threads, options.peer[0]) as theirs,
    ):
        for kind, each in calls.items():
            races = [race({ours: 1, theirs: 1}, call, None) for call in each][1:]
            ratio = statistics.geometric_mean(it[theirs].seconds / it[ours].seconds for it in races)
            seconds = statistics.median(it[ours].seconds for it in races)
            tokens = [sum(it[lane].tokens for it in races) for lane in (ours, theirs)]
            print(f"| {kind} | {ratio:.2f}× | {seconds:.3f} s | tokens: {tokens} |", flush=True)
