"""The parts of a training run, on generated targets."""

from contextlib import closing
from dataclasses import replace

import torch

from localspec.llm.llm import LLM
from localspec.llm.options import ModelOptions
from localspec.messages.case import Case
from localspec.models.generated.heads import TAPS
from localspec.models.generated.targets import VOCABULARY, WIDTH
from localspec.models.gguf.local import open_model
from localspec.reporting import Reporter
from localspec.runtime.layout import Wiring
from localspec.train.data.features import Features
from localspec.train.data.split import TeacherJob
from localspec.train.head.dimensions import Design
from localspec.train.head.initialize import write_initial_head
from localspec.train.head.network import Network
from localspec.train.optim.device import TorchDevice
from localspec.train.stages.teacher import Teacher
from testkit.pairs import planned

CPU = TorchDevice(torch.device("cpu"), torch.float32, 1e9, 2**32, "RAM")
torch.set_num_threads(1)


def questions(count):
    return [f"Question {number}: what is {number * 7919}?" for number in range(count)]


def jobs_for(count, held_out=4):
    cases = (Case("prompts", (question,)) for question in questions(count))
    return [TeacherJob(number, case, number < held_out, False) for number, case in enumerate(cases)]


def written(target, jobs, *, max_tokens=24, batches=None):
    """(job, rows, first) for each reply. With `batches`, the work is cut short."""
    plan, stored = planned(target, ctx=256, threads=1, fit=False, parallel=4), []
    options = ModelOptions(settings={"max_tokens": max_tokens})
    with LLM(replace(plan, has_separate_slots=True), options, Reporter()) as llm:
        teacher = Teacher(llm, Wiring(tuple(TAPS)))
        work = teacher.work(
            iter(jobs), lambda job, rows, first: stored.append((job, rows.copy(), first))
        )
        with closing(work):
            for done, _ in enumerate(work):
                if done == batches:
                    break
    return stored


def cached(folder, target):
    """The features of 64 replies."""
    features = Features(folder, 3 * WIDTH)
    for job, rows, first in written(target, jobs_for(64, held_out=8), max_tokens=64):
        features.add(rows, first, job.number, 0.0, held_out=job.held_out)
    return features


def initial_head(path, target, features, *, width=WIDTH, vocabulary=VOCABULARY, with_norms=True):
    design = Design.of_width(WIDTH, width, vocabulary)
    model = open_model(target)
    write_initial_head(path, model, design, tuple(TAPS), features, with_norms=with_norms)
    return open_model(path, as_draft=True)


def network_of(head, target, features):
    return Network.reading(features, head, open_model(target))
