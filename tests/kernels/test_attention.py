"""Attention against float64, and its independence of batches, cells and threads."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from testkit.kernel_driver import assert_same_bits
from testkit.models.weight_types import WEIGHT_TYPES, WeightType

CACHE_TYPES = [WEIGHT_TYPES[name] for name in ("F16", "Q8_0", "Q4_0")]
F16 = CACHE_TYPES[0]


@dataclass(frozen=True)
class Case:
    kind: WeightType
    q: np.ndarray  # [slice][row][head][value]
    k: np.ndarray  # [slice][cell][head][value]
    v: np.ndarray
    mask: np.ndarray  # [slice][row][cell]
    sinks: np.ndarray | None = None
    max_bias: float = 0
    soft_cap: float = 0

    def run(self, driver, *, threads=1, cells=None):
        k, v = (self.kind.quantize(each).swapaxes(1, 2) for each in (self.k, self.v))
        return driver.attend(
            np.ascontiguousarray(self.q).swapaxes(1, 2),
            (self.kind, k),
            (self.kind, v),
            np.ascontiguousarray(self.mask[:, None], np.float16),
            size=self.v.shape[-1],
            sinks=self.sinks,
            cells=cells,
            threads=threads,
            options=(self.q.shape[-1] ** -0.5, self.max_bias, self.soft_cap),
        )

    def expected(self):
        heads, group = self.q.shape[2], self.q.shape[2] // self.k.shape[2]
        k, v = (
            self.kind.dequantize(self.kind.quantize(each)).astype(np.float64).repeat(group, 2)
            for each in (self.k, self.v)
        )
        scores = np.einsum("srhv,schv->srhc", self.q, k) * self.q.shape[-1] ** -0.5
        if self.soft_cap:
            scores = self.soft_cap * np.tanh(scores / self.soft_cap)
        slopes = 2 ** (-self.max_bias * np.arange(1, heads + 1) / heads)  # for 2**n heads
        weights = np.exp(scores + slopes[:, None] * self.mask[:, :, None])
        total = weights.sum(-1) + (0 if self.sinks is None else np.exp(self.sinks))
        return np.einsum("srhc,schv->srhv", weights, v) / total[..., None]

    def with_cells(self, order):
        k, v = (np.ascontiguousarray(each[:, order]) for each in (self.k, self.v))
        return replace(self, k=k, v=v, mask=self.mask[..., order])


def draw(random, kind, rows, cells, *, heads=2, group=2, sizes=(64, 64), window=None, slices=1):
    def normal(*shape):
        return random.normal(0, 1, (slices, *shape)).astype(np.float32)

    # Values vary in size, and some queries are so sharp that one cell takes most of the weight.
    q = normal(rows, heads * group, sizes[0]) * (0.2 + 2 * abs(normal(rows, heads * group, 1)))
    v = normal(cells, heads, sizes[1]) * np.exp(0.5 * normal(cells, heads, 1))
    behind = np.arange(cells - rows, cells)[:, None] - np.arange(cells)
    mask = np.where((behind >= 0) & (behind < (window or cells)), 0, -np.inf)
    return Case(kind, q, normal(cells, heads, sizes[0]), v, mask[None].repeat(slices, 0))


def assert_accurate(driver, case, **options):
    """The error is a small part of what keeping the result in 16 bits would add."""
    error = abs(case.run(driver, **options) - case.expected())
    assert error.max() < 3e-5 * abs(case.v).max()


@pytest.mark.parametrize("kind", CACHE_TYPES, ids=lambda kind: kind.name)
def test_odd_shapes_equal_float64(driver, kind):
    random = np.random.default_rng(kind.number)
    sizes = [(32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
    sizes += [(16, 16), (40, 40), (80, 72)] * (kind == F16)
    for number, each in enumerate(sizes * 2):
        rows = int(random.choice([1, 2, 3, 5, 16, 41]))
        shape = {"heads": random.integers(1, 4), "group": random.integers(1, 6), "sizes": each}
        shape |= {"window": random.choice([0, 1, 37]), "slices": 1 + number % 2}
        case = draw(random, kind, rows, rows + random.integers(0, 150), **shape)
        assert_accurate(driver, case, threads=1 + number % 4)


def test_sinks_soft_caps_and_alibi_equal_float64(driver):
    random = np.random.default_rng(0)
    case = draw(random, F16, 5, 100)
    assert_accurate(driver, replace(case, sinks=np.array([-3, 0, 4, 30], np.float32)))
    assert_accurate(driver, replace(case, soft_cap=3))
    assert_accurate(driver, replace(case, max_bias=8, mask=case.mask - np.arange(100)[::-1]))


@pytest.mark.parametrize("size", [1e-4, 1, 3000])
def test_a_long_context_is_accurate_for_values_of_any_size(driver, size):
    case = draw(np.random.default_rng(0), F16, 2, 9000, heads=1)
    assert_accurate(driver, replace(case, v=case.v * np.float32(size)), threads=2)


@pytest.mark.parametrize("kind", CACHE_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize(("cells", "window"), [(90, None), (200, 50), (2300, None)])
def test_a_row_has_the_same_bits_in_any_batch_and_any_order_of_cells(driver, kind, cells, window):
    random = np.random.default_rng(cells)
    case = draw(random, kind, 16, cells, heads=1 + (cells < 1000), window=window)
    case = replace(case, sinks=random.normal(0, 1, case.q.shape[2]).astype(np.float32))
    whole = case.run(driver)
    for rows in (1, 2, 3, 4, 7, 16):
        chosen = random.choice(16, rows, replace=False)
        # Other texts' cells lie among these. They hold larger values, which no row here sees.
        others = random.integers(0, 70)
        concurrent = replace(
            case,
            q=case.q[:, chosen],
            k=np.concatenate([case.k, 9 * case.k[:, :others]], 1),
            v=np.concatenate([case.v, 500 * case.v[:, :others]], 1),
            mask=np.concatenate([case.mask[:, chosen], np.full((1, rows, others), -np.inf)], 2),
        )
        shuffled = concurrent.with_cells(random.permutation(cells + others))
        assert_same_bits(shuffled.run(driver, threads=1 + rows % 5), whole[:, chosen])


@pytest.mark.parametrize(("rows", "cells"), [(1, 1500), (3, 1500), (40, 700)])
def test_threads_that_divide_the_cells_agree_with_one_however_their_values_differ(
    driver, rows, cells
):
    case = draw(np.random.default_rng(rows), F16, rows, cells, heads=5, group=1, sizes=(64, 96))
    case.v[:, 100:110, 0] *= 100  # Only the first thread meets these, and only the last the next.
    case.v[:, -60:-50, 1] *= 100
    assert_accurate(driver, case, threads=2)
    for threads in (2, 3, 7):
        assert_same_bits(case.run(driver, threads=threads), case.run(driver))


def test_a_list_of_cells_gives_what_moving_them_does(driver):
    random = np.random.default_rng(0)
    case, order = draw(random, F16, 3, 70), random.permutation(70)[:50].astype(np.int32)
    listed = replace(case, mask=case.mask[..., order]).run(driver, cells=order[None])
    assert_same_bits(listed, case.with_cells(order).run(driver))


@pytest.mark.parametrize("part", ["k", "v"])
def test_a_cell_that_is_not_a_number_spoils_only_the_rows_that_see_it(driver, part):
    case = draw(np.random.default_rng(0), F16, 4, 50)
    clean = case.run(driver)
    getattr(case, part)[0, 48] = np.nan
    result = case.run(driver)
    assert_same_bits(result[:, :2], clean[:, :2])
    assert np.isnan(result[:, 2:]).all()
