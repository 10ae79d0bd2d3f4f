"""The last part of a run: the head in the real engine, on the held-out prompts."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from localspec.bench.heat import Heat
from localspec.bench.methods import PLAIN, Method
from localspec.bench.results import ALL, Result, measure
from localspec.bench.runner import Runner
from localspec.bench.workload import Case
from localspec.engine.pair import Pair
from localspec.engine.request import Request, Sampling
from localspec.errors import LocalspecError
from localspec.models.checked import MTP
from localspec.models.resolve import open_if_here
from localspec.plan.candidate import Candidate
from localspec.plan.draft_choice import auto_drafts
from localspec.plan.drafting import LOOKUP, Drafting
from localspec.plan.launch import Launch, prepare
from localspec.plan.room import added_bytes
from localspec.reporting import Reporter
from localspec.train.order import Order
from localspec.train.outcome import WITH_HEAD
from localspec.train.subject import Subject

_FEWEST_TOKENS, _MOST_TOKENS, _FEWEST_PROMPTS = 16, 256, 8


class _OutOfTimeError(Exception):
    pass


def run_trial(
    order: Order, subject: Subject, cases: Sequence[Case], seconds: float, reporter: Reporter
) -> list[Result]:
    """Plain decoding, lookup, the head with lookup, and what else `auto` has at hand.

    Nothing, if they do not get through one prompt in the time.
    """
    end, heats = time.monotonic() + seconds, list[Heat]()
    launch = _launch(subject, str(order.out), reporter)
    methods = _methods(launch, str(order.out))
    with Pair(launch, reporter) as pair:
        tokens = min(order.max_tokens, _reply_tokens(pair, (end - time.monotonic()) / len(methods)))
        request = Request(sampling=Sampling(temperature=0, seed=0), max_tokens=tokens)
        runner = Runner(
            pair, methods, request, reporter, template=order.template, reasoning=order.reasoning
        )
        fitting = [case for case in cases if _fits(runner, case)]
        with reporter.task("Measuring the head") as advance, suppress(_OutOfTimeError):

            def watch(done: float) -> None:
                if (left := end - time.monotonic()) < 0:
                    raise _OutOfTimeError
                advance(max(done, 1 - left / seconds))

            watch(0)
            runner.warm_up()
            for heat in runner.run(fitting, range(1), watch):
                heats.append(heat)
                runner.remember(heat)
    added = partial(added_bytes, launch.target, settings=launch.settings)
    return [measure(m.name, ALL, heats, added(m.drafting)) for m in runner.methods if heats]


def _reply_tokens(pair: Pair, seconds: float) -> int:
    """So that one method answers a few prompts in that time."""
    costs = pair.engine.scheduler.costs
    affordable = seconds / _FEWEST_PROMPTS / costs.seconds(1, 0) if costs else 0
    return int(min(max(affordable, _FEWEST_TOKENS), _MOST_TOKENS))


def _launch(subject: Subject, head: str, reporter: Reporter) -> Launch:
    """With a rival, if one is on this machine and there is room for both."""

    def beside(*drafts: str, reporter: Reporter) -> Launch:
        wish = replace(subject.wish, drafts=(*drafts, LOOKUP))
        return prepare(subject.target.reference, wish, reporter, subject.launch.settings.machine)

    others = (each for each in auto_drafts(Candidate.read(subject.target)) if each != head)
    with suppress(LocalspecError):
        rival = next(others, None)
        if rival and (rival == MTP or open_if_here(rival, as_draft=True)):
            both = beside(head, rival, reporter=Reporter())
            if len(both.drafting.models) == 2:
                return both
    if not (alone := beside(head, reporter=reporter)).drafting.models:
        raise LocalspecError(f"llama.cpp does not load {head}.", "--verbose shows its log.")
    return alone


def _methods(launch: Launch, head: str) -> list[Method]:
    methods = [PLAIN, Method(LOOKUP, Drafting((LOOKUP,), lookup=True))]
    for draft in launch.drafting.models:
        reference = draft.model.reference
        name = WITH_HEAD if reference == head else f"{draft.model.name} + {LOOKUP}"
        methods.append(Method(name, Drafting((reference, LOOKUP), True, (draft,))))
    return methods


def _fits(runner: Runner, case: Case) -> bool:
    try:
        return runner.fits(case)
    except LocalspecError:  # The template refuses it, as it did when the replies were written.
        return False
