"""Loading real models in the test's own process."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from localspec.chat.chat import Chat
from localspec.chat.own_model import OwnModel
from localspec.drafters.resolve import DraftAccess, resolve_drafters
from localspec.llm.llm import LLM
from localspec.llm.options import ModelOptions
from localspec.llm.pair import Pair
from localspec.models.info import ModelInfo
from localspec.plan.planner import Planner
from localspec.plan.prepare import prepare
from localspec.reporting import Reporter
from testkit.plans import parse_flags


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


def planned(path, *drafts, length=None, reporter=None, ctx=512, **flags):
    request, config = parse_flags(*drafts or ["none"], draft_tokens=length, **flags)
    config = replace(config, ctx=ctx, given=config.given | {"ctx"})  # Tests go below its limit.
    with pytest.MonkeyPatch.context() as patch:
        if not config.fit:  # Its child process would take longer than most such tests.
            patch.setattr(Planner, "try_loading", lambda *_: None)
            patch.setattr("localspec.plan.prepare.BufferSizer", nullcontext)
        return prepare(str(path), request, config, reporter or Reporter())


def load_pair(path, *drafts, reporter=None, **flags):
    return Pair(planned(path, *drafts, reporter=reporter, **flags), reporter or Reporter())


def load_llm(path, *drafts, reporter=None, template=None, settings=(), disk=None, **flags):
    plan = planned(path, *drafts, reporter=reporter, **flags)
    options = ModelOptions(config=plan.config, template=template, settings=dict(settings))
    return LLM(plan, options, reporter or Reporter(), disk=disk)


def chat_on(llm, **settings):
    return Chat(OwnModel(llm, Reporter()), settings, Reporter(), saves=False)


def logits_of(path, batches):
    """Return the last few rows of each batch."""
    with load_pair(path, fit=False) as pair:
        rows = [pair.slots[0].decode(each, min(len(each), 4)).copy() for each in batches]
    return np.concatenate(rows)


def resolved(target, *drafts, length=None, reporter=None):
    request, reporter = parse_flags(*drafts, draft_tokens=length)[0], reporter or Reporter()
    return resolve_drafters(ModelInfo.read(target), request, DraftAccess.DOWNLOAD, reporter)


def switch(pair, *drafts, length=None):
    pair.use(resolved(pair.target, *drafts, length=length))


def chat_prompt(pair, question):
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return pair.vocabulary.tokenize(text, parse_control=True)
