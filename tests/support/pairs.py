"""Loading real models in the test's own process."""

from pathlib import Path

from huggingface_hub import hf_hub_download

from localspec.engine.pair import Pair
from localspec.models.local import open_model
from localspec.plan.drafting import plan_drafting
from localspec.plan.settings import plan_settings
from localspec.reporting import Reporter


def published(name, size="135M"):
    return Path(hf_hub_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", name))


class Notices(Reporter):
    def __init__(self):
        super().__init__()
        self.text = ""

    def notice(self, message):
        self.text += message + "\n"


def load_pair(path, *drafts, length=None, reporter=None, context=512, **settings):
    target, reporter = open_model(path), reporter or Reporter()
    drafting = plan_drafting(target, list(map(str, drafts or ["none"])), reporter, length=length)
    return Pair(
        target, drafting, plan_settings(target, reporter, context=context, **settings), reporter
    )


def switch(pair, *drafts, length=None):
    pair.use(plan_drafting(pair.target, list(map(str, drafts)), Reporter(), length=length))


def chat_prompt(pair, question):
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return pair.vocabulary.tokenize(text, parse_control=True)
