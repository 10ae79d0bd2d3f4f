from functools import partial

import pytest

from localspec.config import Placement
from localspec.runtime.model import Model
from testkit.replies import processor_for


@pytest.fixture(scope="session")
def vocabulary(smollm2):
    model = Model([smollm2("135M", "F16")], Placement(0), name="vocabulary", dry=True)
    yield model.vocabulary
    model.close()


@pytest.fixture(scope="session")
def open_template(vocabulary):
    return partial(processor_for, vocabulary=vocabulary)
