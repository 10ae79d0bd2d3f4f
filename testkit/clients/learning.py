"""Models and servers that learn."""

from dataclasses import replace

from localspec.engine.events import Finished
from localspec.llm.llm import LLM
from localspec.llm.options import ModelOptions
from localspec.pipeline.request import ChatRequest
from localspec.reporting import Reporter
from localspec.server.service import Service
from localspec.server.transport.access import Access
from localspec.train.learning.learner import IdleLearner
from testkit.clients.in_process import InProcess
from testkit.clients.serving import wait_until
from testkit.pairs import planned

PROMPTS = [f"Question {number}: what is {number * 7919}?" for number in range(24)]


def learning_llm(path, *drafts, reporter=None, machine=None):
    plan = planned(path, *drafts or ["lookup"], length=3, threads=1, fit=False, learn=True)
    options = ModelOptions(config=plan.config, learner=IdleLearner)
    return LLM(replace(plan, machine=machine or plan.machine), options, reporter or Reporter())


def learning_server(path, **access):
    service = Service(access=Access(**access))
    return InProcess(path, service=service, options={"learner": IdleLearner}, learn=True, ctx=512)


def answer(llm, prompt, **options):
    settings = {"temperature": 0, "max_tokens": 32}
    *_, finished = llm.generate(ChatRequest(prompt=prompt, settings=settings, **options))
    assert isinstance(finished, Finished)
    return finished


def work_until(learner, condition):
    def is_met():
        learner.tidy()
        while not learner.work() and not condition():
            pass
        activity = learner.status.activity
        assert condition() or not activity.startswith("not training"), activity
        return condition()

    wait_until(is_met)
