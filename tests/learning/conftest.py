import os

import msgspec
import pytest

from localspec.models import generated
from localspec.train.learning import background, dataset, learner
from localspec.train.learning.rounds import Rounds
from testkit.surroundings.other_programs import place


@pytest.fixture
def target(tmp_path):
    return generated.target("llama", context=0.2).write(place(tmp_path / "models" / "target.gguf"))


@pytest.fixture
def quick(monkeypatch):
    """Rounds are short and never wait, and no timing decides whether a head wins.

    Lookup soon knows all that so small a model can say, so heads are judged without it.
    """
    spec = Rounds._spec

    def with_cheap_rows(*given, **named):
        real = spec(*given, **named)
        return msgspec.structs.replace(
            real, step_costs=[1.0] * len(real.step_costs), has_lookup=False
        )

    monkeypatch.setattr(Rounds, "_spec", with_cheap_rows)
    monkeypatch.setattr(learner, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(learner, "is_on_battery", lambda: False)
    monkeypatch.setattr(background.Throttle, "rest_after", lambda *_: 0)
    monkeypatch.setattr(background, "_LOWEST_PRIORITY", os.nice(0) + 1 if os.name == "posix" else 0)
    monkeypatch.setattr(dataset, "_FEWEST_NEW_TOKENS", 4000)
    monkeypatch.setattr(dataset, "_REPLIES_A_PROMPT", 2)
