"""How often a head's subset holds the next token of real text.

    python -m benchmarks.subset.coverage GGUF TEXT...

Any GGUF file with a tokenizer will do, such as llama.cpp's models/ggml-vocab-gemma-4.gguf. A text
is a file, which may be HTML or a gettext catalog, or a pattern for several. It is cut into
conversations of three lengths, and only their replies count. Tokens that were left to the whole
layer are counted apart, as neither held nor missed. The last column is for a fixed subset of the
same size, which has the first ids.
"""

import argparse
import gettext
import glob
import html
import re
from collections import Counter
from pathlib import Path

from localspec.runtime.layout import SUBSET_BASE, SUBSET_PAGE
from localspec.runtime.subset.choice import Follower
from localspec.runtime.subset.slots import pages_of
from testkit.models.upstream import open_vocabulary

LENGTHS = (16, 48), (50, 400), (2000, 2000)  # of a prompt and its reply
MOST_TOKENS = 80_000  # of one text, for each length


def paragraphs(path):
    if path.suffix == ".mo":
        with path.open("rb") as file:
            return [text for key, text in gettext.GNUTranslations(file)._catalog.items() if key]
    text = path.read_text("utf-8", errors="replace")
    if path.suffix != ".html":
        return re.sub(r"\x1b\[[\d;]*m", "", text).split("\n\n")  # Fortunes are coloured.
    found = re.findall(r"<p[ >].*?</p>", text, re.DOTALL)
    return [" ".join(html.unescape(re.sub(r"<[^>]*>", "", each)).split()) for each in found]


def read_tokens(vocabulary, pattern, *, skip_ascii=False):
    """A paragraph that recurs, such as a page's footer, is read only once."""
    paths = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    distinct = dict.fromkeys(each for path in paths for each in paragraphs(path))
    text = "\n\n".join(each for each in distinct if not (skip_ascii and each.isascii()))
    tokens = vocabulary.tokenize(text, parse_control=False)
    assert len(tokens) >= sum(LENGTHS[-1]), f"{pattern} has only {len(tokens)} tokens."
    return tokens


def passages(tokens, length):
    """They are spread evenly over the text, and do not overlap."""
    stride = max(length, len(tokens) * length // MOST_TOKENS)
    return [tokens[at : at + length] for at in range(0, len(tokens) - length + 1, stride)]


def count(pages, conversations, prompt):
    follower, counts = Follower(pages), Counter()
    for tokens in conversations:
        follower.start(text := tokens[:prompt])
        for token in tokens[prompt:]:
            follower.follow(text)
            if (page := follower.page) is None:
                counts["whole"] += 1
            else:
                counts["held" if pages.in_base[token] or token in page else "missed"] += 1
            text.append(token)
    return counts


def row(pages, tokens, prompts):
    for prompt, reply in LENGTHS:
        conversations = passages(tokens, prompt + reply)
        others = passages(prompts, prompt) if prompts else []
        for text, other in zip(conversations, others * len(conversations), strict=False):
            text[:prompt] = other
        counts = count(pages, conversations, prompt)
        held = counts["held"] / max(1, counts["held"] + counts["missed"])
        yield f"{held:.1%} ({counts['whole'] / counts.total():.1%})"
    yield f"{sum(token < SUBSET_BASE + SUBSET_PAGE for token in tokens) / len(tokens):.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("gguf", type=Path)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--prompts", help="take every prompt from this text instead")
    parser.add_argument("--skip-ascii", action="store_true", help="skip untranslated paragraphs")
    options = parser.parse_args()
    with open_vocabulary(options.gguf) as vocabulary:
        pages = pages_of(vocabulary, SUBSET_BASE, SUBSET_PAGE)
        prompts = read_tokens(vocabulary, options.prompts) if options.prompts else None
        size = f"{SUBSET_BASE + SUBSET_PAGE:,} of {vocabulary.size:,} tokens"
        print(f"Held by {size} (and left to the whole layer)\n")
        lengths = (f"{prompt} + {reply}" for prompt, reply in LENGTHS)
        print("| Text | Tokens", *lengths, "Fixed |\n|---|---|---|---|---|---|", sep=" | ")
        for pattern in options.texts:
            tokens = read_tokens(vocabulary, pattern, skip_ascii=options.skip_ascii)
            print(f"| {pattern} | {len(tokens):,} |", " | ".join(row(pages, tokens, prompts)), "|")


if __name__ == "__main__":
    main()
