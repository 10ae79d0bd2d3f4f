import pytest

from localspec.models import generated
from testkit.prompt_files import saved
from testkit.surroundings.other_programs import place


@pytest.fixture
def target(tmp_path):
    return generated.target("llama", context=0.2).write(place(tmp_path / "models" / "target.gguf"))


@pytest.fixture
def prompts(tmp_path):
    return saved(tmp_path / "prompts.txt", "".join(f"Question {number}?\n" for number in range(20)))


@pytest.fixture
def project(tmp_path):
    for number in range(24):
        saved(tmp_path / "src" / f"{number}.py", f"def scaled_by_{number}(x):\n    return x * 2\n")
    return tmp_path / "src"
