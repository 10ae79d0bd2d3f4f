import pytest

from localspec.models import generated


@pytest.fixture
def target(tmp_path):
    (tmp_path / "models").mkdir()
    return generated.target("llama", context=0.2).write(tmp_path / "models" / "target.gguf")
