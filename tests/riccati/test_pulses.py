"""Coefficients that jump, bend or act briefly. With A = C = 0, 1 / P grows by the integral of M."""

import math

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicSpline
from torch.testing import assert_close

from tests.riccati.problems import ONE, regulator, tensor

KNOTS, LEVELS = tensor([0.2, 0.7, 0.700001]), tensor([0, 0, 1e6, 0])
TIMES, HEIGHTS = np.linspace(0, 1, 8), np.array([1, 3, 0, 2, 2, 5, 1, 4.0])
SPLINE = CubicSpline(TIMES, HEIGHTS + 2)
# Each function of t, and its integral from 0 to 1.
STEERING = {
    "if": (lambda t: 1e6 if 0.88 < t < 0.880001 else 0.0, 1),
    "where": (lambda t: torch.where((t >= 0.3) & (t < 0.30001), 1e5, 1), 2 - 1e-5),
    "rescaled time": (lambda t: 1e5 * (30 < 100 * t < 30.001), 1),
    "distance": (lambda t: 5e4 * ((t - 0.123).abs() < 1e-5), 1),
    "gaussian": (lambda t: torch.exp(-(((t - 0.61) / 1e-6) ** 2)) * 1e6, math.pi**0.5),
    "periodic": (lambda t: 1e4 * (t % 0.3 < 1e-5), 0.4),
    "table": (lambda t: LEVELS[torch.searchsorted(KNOTS, t)], 1),
    "float": (lambda t: 1e3 * (0.4441 < float(t) < 0.4451), 1),
    "at the ends": (lambda t: 1e5 * (float(t) < 1e-5 or float(t) > 1 - 1e-5), 2),
    "kinks": (lambda t: np.interp(float(t), TIMES, HEIGHTS), np.trapezoid(HEIGHTS, TIMES)),
    "spline": (lambda t: float(SPLINE(float(t))), SPLINE.integrate(0, 1)),
    "root": (lambda t: t.sqrt(), 2 / 3),
    "fast": (lambda t: 1 + torch.sin(100 * t), 1 + (1 - math.cos(100)) / 100),
    "float32": (lambda t: float(np.float32(math.exp(t))), math.e - 1),
}


@pytest.mark.parametrize("kind", STEERING)
def test_it_is_found_without_breakpoints(kind):
    steering, integral = STEERING[kind]
    net = regulator(ONE, M=lambda t: ONE * steering(t), horizon=1)
    assert net.momentum(ONE[0]).item() == pytest.approx(1 / (1 + integral), rel=2e-8)


def test_breakpoints_reveal_a_pulse_that_the_function_hides():
    net = regulator(
        ONE, M=lambda t: ONE * 1e6 * (0.5 < float(t) < 0.500001), breakpoints=[0.500001, 0.5], horizon=1
    )
    assert_close(net.momentum(ONE, tensor([0, 0.5000005, 0.6]))[:, 0], 1 / tensor([2, 1.5, 1]))


@pytest.mark.parametrize("off", [1e13, 1e30])
def test_a_price_that_turns_the_control_off_does_not_hide_a_pulse(off):
    def price(t):
        return ONE * (off if float(t) < 0.25 else 0.01 if 0.35 < float(t) < 0.352 else 1 / (1 + t))

    integral = 0.75 * 1.625 + 0.002 * (100 - 1.351)
    net = regulator(ONE, B=ONE, R=price, horizon=1)
    assert net.momentum(ONE[0]).item() == pytest.approx(1 / (1 + integral), rel=1e-8)


def test_the_rounding_in_a_difference_is_not_taken_for_jumps():
    calls = []

    def steering(t):
        calls.append(None)
        return ONE * ((293.15 + torch.exp(-((20 * (t - 0.5)) ** 2))) - 293.15)

    net = regulator(ONE, M=steering, horizon=1)
    assert net.momentum(ONE[0]).item() == pytest.approx(1 / (1 + math.pi**0.5 / 20), rel=1e-8)
    assert len(calls) < 1000


def test_too_many_jumps_are_refused_before_they_are_all_located():
    calls = []

    def switching(t):
        calls.append(None)
        return ONE * ((20_000 * t).floor() % 2)

    net = regulator(ONE, B=switching, horizon=1)
    with pytest.raises(ValueError, match="B may have at most 10000 smooth segments"):
        net(ONE)
    assert len(calls) < 5000


def test_a_time_just_past_the_horizon_is_shown_in_full():
    with pytest.raises(ValueError, match=r"horizon, 0.3, got 0.30000000000000004\. .* clamp"):
        regulator(ONE, B=ONE, horizon=0.3)(ONE, 0.1 + 0.1 + 0.1)


def test_a_running_cost_that_acts_briefly():
    net = regulator(0 * ONE, M=ONE, C=lambda t: ONE * (0.42 < t < 0.45), horizon=1)
    assert net.momentum(ONE[0], 0).item() == pytest.approx(1 / (1 / math.tanh(0.03) + 0.42), rel=1e-10)


@pytest.mark.parametrize("breakpoints", [(), (0.25, 0.5)])
def test_at_a_jump_the_control_is_the_one_that_follows(breakpoints):
    net = regulator(ONE, B=lambda t: 2 * ONE * (0.25 < t <= 0.5), breakpoints=breakpoints, horizon=1)
    t, expected, table = tensor([0.25, 0.5]), tensor([[-1], [0]]), net.integrated()
    for module in net, table:
        assert_close(module.control(ONE, t), expected)
        assert_close(torch.stack([module.control(ONE[0], each) for each in t]), expected)
    path = net.trajectory(ONE[0], samples=5)
    assert_close(path.states[:, 0], tensor([1, 1, 0.5, 0.5, 0.5]))
    assert_close(path.controls[:, 0], tensor([0, -1, 0, 0, 0]))


def test_functions_run_in_float64_however_they_are_written():
    torch.set_default_dtype(torch.float32)
    buffer = torch.zeros(1, 1, dtype=torch.float64)

    def filled(t):
        buffer[0, 0] = t.exp()
        return buffer

    for steering in filled, lambda t: torch.tensor([[math.exp(t)]]), lambda t: t.float().exp().view(1, 1):
        assert regulator(ONE, M=steering, horizon=1)(ONE[0]).item() == pytest.approx(0.5 / math.e, rel=1e-11)
