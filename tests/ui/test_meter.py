import pytest

from localspec.engine.events import PrefillProgress, Step
from localspec.llm.jobs import LoadedModel
from localspec.ui.live.meter import Meter

LONG_NAME = "a-very-long-model-name-" * 4


def meter_after(*steps, drafters=("small", "lookup"), name="big"):
    """Each step is (seconds, drafted, accepted). A plain step costs 0.1 s."""
    meter, elapsed = Meter(LoadedModel(name, "CUDA Some GPU", 8192, drafters), color=True), 0
    for seconds, drafted, accepted in [(5, 0, 0), *steps]:
        elapsed += seconds
        sent = drafters[:1] * drafted
        meter.update(Step((), accepted + 1, sent, (), sent[:accepted], elapsed, 0.1, 1234))
    return meter


def shown(meter):
    return "\n".join(line.plain for line in meter.lines(80, tinted=False))


def test_it_shows_every_figure():
    text = shown(meter_after(*[(0.2, 4, 3)] * 99))
    expected = ["20.0 tok/s", "2.00× plain (est.)", "75% accepted", "3.97 tokens/step", "×4 small"]
    for part in [*expected, "██", "1,234/8,192", "CUDA Some GPU"]:
        assert part in text


def test_the_rate_is_recent_and_a_pause_is_named():
    meter = meter_after(*[(0.2, 4, 3)] * 50, *[(0.1, 0, 0)] * 30)
    assert meter.rate == pytest.approx(10)
    assert "paused: not paying" in shown(meter)


def test_plain_decoding_claims_no_speedup():
    text = shown(meter_after((0.1, 0, 0), drafters=()))
    assert "plain decoding" in text and "×" not in text


def test_it_shows_progress_through_a_prompt():
    meter = meter_after()
    meter.update(PrefillProgress(512, 2048))
    assert "prefilling the prompt 25%" in shown(meter)


@pytest.mark.parametrize("width", [20, 40, 60, 200])
@pytest.mark.parametrize("tinted", [False, True])
def test_its_frame_is_square_and_fits(width, tinted):
    meter = meter_after(
        *[(0.002, 15, 14)] * 500, drafters=(LONG_NAME, "lookup"), name="東\x1b" + LONG_NAME
    )
    lines = meter.lines(width, tinted=tinted)
    assert {line.cell_len for line in lines} == {min(width - 1, 80)}
    assert all(line.plain.isprintable() for line in lines)
