import os

import msgspec
import pytest

from localspec.models import generated
from localspec.train.learning import background, learner, syllabus
from testkit.surroundings.other_programs import place


@pytest.fixture
def target(tmp_path):
    return generated.target("llama", context=0.2).write(place(tmp_path / "models" / "target.gguf"))


@pytest.fixture
def quick(monkeypatch):
    """Lessons are short and never wait, and no timing decides whether a head wins."""
    order = learner.IdleLearner._order

    def with_cheap_rows(*given):
        real = order(*given)
        return msgspec.structs.replace(real, step_costs=[1.0] * len(real.step_costs))

    monkeypatch.setattr(learner.IdleLearner, "_order", with_cheap_rows)
    monkeypatch.setattr(learner, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(learner, "is_on_battery", lambda: False)
    monkeypatch.setattr(learner.Courtesy, "rest_after", lambda *_: 0)
    monkeypatch.setattr(background, "_LOWEST_PRIORITY", os.nice(0) + 1 if os.name == "posix" else 0)
    monkeypatch.setattr(syllabus, "_FEWEST_NEW_TOKENS", 4000)
    monkeypatch.setattr(syllabus, "_REPLIES_A_PROMPT", 2)
