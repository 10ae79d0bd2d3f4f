"""Loading real models in the test's own process."""

from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from localspec.engine.pair import Pair
from localspec.plan import launch
from localspec.plan.drafting import plan_drafting
from localspec.plan.planner import Planner
from localspec.plan.settings import Wish
from localspec.reporting import Reporter


def published(name, size="135M"):
    return Path(hf_hub_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", name))


@contextmanager
def home_at(folder):
    """For fixtures of a wider scope, which run before each test gets its own home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALSPEC_HOME", str(folder))
        yield


class Notices(Reporter):
    def __init__(self):
        super().__init__()
        self.text = ""

    def notice(self, message, *, command=None):
        self.text += f"{message} {command or ''}\n"


def load_pair(path, *drafts, length=None, reporter=None, context=512, **settings):
    wish = Wish(tuple(map(str, drafts or ["none"])), length, context, **settings)
    reporter = reporter or Reporter()
    with pytest.MonkeyPatch.context() as patch:
        if not wish.check_fit:  # Its child process would take longer than most such tests.
            patch.setattr(Planner, "try_loading", lambda *_: None)
            patch.setattr(launch, "Sizer", nullcontext)
        return Pair(launch.prepare(str(path), wish, reporter), reporter)


def switch(pair, *drafts, length=None):
    pair.use(plan_drafting(pair.target, list(map(str, drafts)), Reporter(), length=length))


def chat_prompt(pair, question):
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return pair.vocabulary.tokenize(text, parse_control=True)
