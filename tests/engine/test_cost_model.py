import itertools
import json

import pytest

from localspec.engine.costs.cost_model import CostModel
from localspec.engine.costs.profiling import measure_costs, refresh_costs
from testkit.scripted import LINEAR, STAIRCASE, ScriptedModel, costs, random_script


def ratio(table, depth=0):
    return table.seconds(4, depth) / table.seconds(1, depth)


def test_a_busy_machine_changes_the_pace_and_not_the_ratios():
    table = costs(STAIRCASE)
    for _ in range(50):
        table.observe(4, 0, 2 * 0.069)
    assert table.seconds(1, 0) == pytest.approx(2 * 0.038, rel=0.01)
    assert ratio(table) == pytest.approx(69 / 38)


def test_each_depth_learns_its_own_ratios():
    table = costs(STAIRCASE)
    assert not table.knows_plain_cost(3000)
    table.observe(1, 3000, 0.05)
    assert table.seconds(1, 3000) == pytest.approx(0.05)
    for _ in range(20):
        table.observe(1, 3000, 0.05)
        table.observe(4, 3000, 0.125)
    assert table.knows_plain_cost(3000)
    assert ratio(table, 3000) == pytest.approx(2.5, rel=0.02)
    assert ratio(table) == pytest.approx(69 / 38)


def test_a_depth_not_yet_met_is_priced_with_its_attention_until_it_is():
    table = costs(STAIRCASE)
    table.attention_share = 1 / 1024
    assert table.seconds(1, 0) == pytest.approx(0.038)
    assert table.seconds(1, 1500) == pytest.approx(3 * 0.038)
    assert table.seconds(4, 3000) == pytest.approx(5 * 0.069)
    table.observe(1, 3000, 0.06)
    assert table.seconds(1, 3000) == pytest.approx(0.06)
    assert table.seconds(1, 5000) == pytest.approx(0.06 * 9 / 3)


def test_one_stalled_step_barely_matters():
    table = costs(STAIRCASE)
    table.observe(1, 0, 0.038)
    table.observe(4, 0, 30.0)
    assert ratio(table) == pytest.approx(69 / 38, rel=0.06)
    assert table.seconds(1, 0) < 0.042


def test_costs_survive_json():
    table = costs(STAIRCASE)
    table.observe(1, 3000, 0.05)
    restored = CostModel.from_json(json.loads(json.dumps(table.to_json())))
    assert (restored.table(0), restored.table(3000)) == (table.table(0), table.table(3000))


def calibrate(model, **options):
    return measure_costs(
        model, as_drafter=False, advance=lambda _: None, clock=model.clock, **options
    )


def test_calibration_finds_the_staircase_and_leaves_the_cache_alone():
    model = ScriptedModel(random_script(0), STAIRCASE)
    model.decode([1, 2, 3], 0)
    table = calibrate(model)
    assert table.seconds(4, 0) == pytest.approx(0.069)
    assert table.seconds(3, 0) == pytest.approx(0.087)
    assert model.tokens == [1, 2, 3]
    assert model.seconds < 6.5


def test_calibration_stays_brief_on_a_slow_machine():
    model = ScriptedModel(random_script(0), {rows: 10 * cost for rows, cost in STAIRCASE.items()})
    model.decode([1, 2, 3], 0)
    assert list(calibrate(model).table(0)) == [1, 2, 3, 4]
    assert model.seconds < 8


def test_stored_costs_are_brought_to_todays_speed():
    table, model = costs(STAIRCASE), ScriptedModel(random_script(0), {1: 19})
    refresh_costs(table, model, model.clock)
    assert table.seconds(4, 0) == pytest.approx(0.069 / 2)


def test_stalls_of_plain_steps_do_not_make_batches_look_cheap():
    stalls = itertools.cycle([0.04, 0])

    class Stalling(ScriptedModel):
        def decode(self, tokens, outputs):
            self.clock.now += next(stalls) if len(tokens) == 1 else 0
            return super().decode(tokens, outputs)

    model = Stalling(random_script(0), {rows: 50 * rows for rows in LINEAR})
    assert ratio(calibrate(model)) == pytest.approx(4)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_on_a_gpu_the_compiling_of_a_sizes_kernels_is_not_taken_for_its_cost(on_gpu):
    class Compiling(ScriptedModel):
        def decode(self, tokens, outputs):
            if all(len(batch) != len(tokens) for batch in self.batches):
                self.clock.now += 2
            return super().decode(tokens, outputs)

    measured = calibrate(Compiling(random_script(0), STAIRCASE), on_gpu=on_gpu)
    assert (ratio(measured) == pytest.approx(69 / 38)) == on_gpu


@pytest.mark.parametrize("reshape", [(4, 0), (2, 3)])
@pytest.mark.parametrize("plain", [6, 30])
def test_calibration_tells_a_change_of_shape_from_the_cost_of_rows(plain, reshape):
    model = ScriptedModel(random_script(0), {1: plain, 32: 2 * plain}, reshape=reshape)
    table = calibrate(model)
    restored = CostModel.from_json(json.loads(json.dumps(table.to_json())))
    assert restored.reshape == pytest.approx([each / 1000 for each in reshape])
    assert table.seconds(1, 0) == pytest.approx(plain / 1000)
    assert table.seconds(32, 0) == pytest.approx(plain / 500)


def test_changes_of_shape_do_not_inflate_the_plain_step():
    table = costs({1: 6, 4: 7})
    table.reshape = (0.004,)
    for rows, milliseconds in [(1, 10), (4, 11), (4, 7)] * 50:
        table.observe(rows, 0, milliseconds / 1000)
    assert table.table(0) == pytest.approx({1: 0.006, 4: 0.007})


def test_costs_that_were_stored_without_a_change_of_shape_gain_one():
    table = CostModel.from_json({"0": [[1, 0.006, 6], [2, 0.007, 6]]})
    model = ScriptedModel(random_script(0), {1: 6, 2: 7}, reshape=(4,))
    refresh_costs(table, model, model.clock)
    assert table.reshape_seconds == pytest.approx(0.004)
