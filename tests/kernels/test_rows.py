"""Gated DeltaNet against float64, and the operations that scale and copy rows."""

import numpy as np
import pytest

from testkit.kernel_driver import assert_same_bits


def draw(random, tokens, size, *, decays=1, sequences=2, heads=4):
    """Return q, k, v, the decay's logarithm and beta. Two heads share each query and key."""

    def normal(heads, values):
        return random.normal(0, 1, (sequences, tokens, heads, values)).astype(np.float32)

    q, k = (normal(heads // 2, size) / np.float32(size**0.5) for _ in range(2))
    return [q, k, normal(heads, size), -abs(normal(heads, decays)), abs(normal(heads, 1)) / 2]


def first_state(random, size):
    return random.normal(0, 1, (2, 4, size, size)).astype(np.float32)


def in_float64(inputs, state):
    """Return the outputs, and the state after each token."""
    outputs, states = [], []
    for q, k, v, logarithms, beta in zip(*(each.swapaxes(0, 1) for each in inputs), strict=True):
        q, k = np.tile(q, (1, 2, 1)), np.tile(k, (1, 2, 1))
        state = state * np.exp(logarithms, dtype=np.float64)[:, :, None]
        delta = (v - np.einsum("shji,shi->shj", state, k)) * beta
        state = state + delta[..., None] * k[:, :, None]
        outputs.append(np.einsum("shji,shi->shj", state, q) / v.shape[-1] ** 0.5)
        states.append(state)
    return np.stack(outputs, 1), np.stack(states)


@pytest.mark.parametrize(("size", "decays"), [(16, 1), (64, 64), (128, 1)])
@pytest.mark.parametrize("snapshots", [1, 3])
def test_delta_net_equals_float64(driver, size, decays, snapshots):
    random = np.random.default_rng(size)
    inputs, state = draw(random, 7, size, decays=decays), first_state(random, size)
    outputs, states = driver.delta_net(inputs, state, snapshots=snapshots, threads=3)
    expected, every_state = in_float64(inputs, state)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    np.testing.assert_allclose(states, every_state[::-1][:snapshots], atol=1e-5)


def test_delta_net_has_the_same_bits_token_by_token(driver):
    random = np.random.default_rng(0)
    inputs, state = draw(random, 5, 32), first_state(random, 32)
    outputs, states = driver.delta_net(inputs, state, snapshots=5, threads=5)
    for index in range(5):
        output, (state,) = driver.delta_net([each[:, [index]].copy() for each in inputs], state)
        assert_same_bits(output[:, 0], outputs[:, index])
        assert_same_bits(state, states[4 - index])


def test_rows_are_scaled_and_copied_exactly(driver):
    random = np.random.default_rng(0)
    rows, factors = (random.normal(0, 1, (5, 3, n)).astype(np.float32) for n in (48, 1))
    assert_same_bits(driver.scale_rows(rows, factors, threads=4), rows * factors)
    states, ids = random.normal(0, 1, (4, 16390)).astype(np.float32), np.int32([3, 0, 3])
    assert_same_bits(driver.get_rows(states, ids, threads=3), states[ids])
