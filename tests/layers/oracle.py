"""The layers written out densely, as in their docstrings, and comparisons with them in float64."""

import torch

from hjtorch.functional import log_sum_exp, max_plus

# Of the largest magnitude among the expected values, or of 1 if that is more.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

# Points, neurons and dimension for each kind of kernel. No size fills a tile.
REGIMES = {"narrow": (70, 37, 3), "wide": (70, 150, 40), "split": (3, 2100, 3), "long": (3, 5, 4500)}


def scores(x, p, gamma, t=None, theta=None):
    """[..., (heads,) neurons]"""
    s = torch.tensordot(x, p, ([-1], [-1])) - gamma
    if theta is None:
        return s
    t = t if isinstance(t, torch.Tensor) else torch.tensor(t, dtype=x.dtype, device=x.device)
    if theta.ndim == p.ndim:
        return s - torch.tensordot(t.expand(theta.shape[-1]) if t.ndim == 0 else t, theta, ([-1], [-1]))
    return s - t.reshape(t.shape + (1,) * theta.ndim) * theta


def dense(x, p, gamma, t=None, theta=None, eps=None):
    s = scores(x, p, gamma, t, theta)
    return s.max(-1).values if eps is None else eps * (s / eps).logsumexp(-1)


def fused(x, p, gamma, t=None, theta=None, eps=None):
    if eps is None:
        return max_plus(x, p, gamma, t=t, theta=theta)
    return log_sum_exp(x, p, gamma, t=t, theta=theta, eps=eps)


def problem(points, neurons, dim, *, heads=None, time=None, device="cpu", dtype=torch.float32):
    """Random arguments with scores of order 1. `time` is None, "single", "each" or a number of times."""
    shape = (neurons,) if heads is None else (heads, neurons)
    found = {
        "x": torch.randn(points, dim, dtype=torch.float64),
        "p": torch.randn(*shape, dim, dtype=torch.float64) / dim**0.5,
        "gamma": torch.randn(shape, dtype=torch.float64) / 2,
    }
    if time is not None:
        times = (time,) if isinstance(time, int) else ()
        found["t"] = torch.rand(times if time == "single" else (points, *times), dtype=torch.float64)
        found["theta"] = torch.randn(*shape, *times, dtype=torch.float64) / 2
    return {name: a.to(device, dtype) for name, a in found.items()}


def leaves(arguments, exact=False):
    """The tensors as new leaves, with their strides; if `exact`, in float64 on the CPU."""
    return {
        name: (a.detach().cpu().double() if exact else a.detach()).requires_grad_()
        if torch.is_tensor(a)
        else a
        for name, a in arguments.items()
    }


def assert_close(actual, expected, dtype=None, name="value"):
    expected = expected.detach().cpu().double()
    finite = expected[expected.isfinite()]
    scale = max(1.0, finite.abs().max().item() if finite.numel() else 0.0)
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected,
        rtol=0,
        atol=TOLERANCE[dtype or actual.dtype] * scale,
        equal_nan=True,
        msg=lambda message: f"{name}: {message}",
    )


def check(arguments, eps, gradients=True):
    """Compare the value, with and without autograd, and every gradient with the oracle's.

    A near tie may go either way, so max-plus is held to the score at the index that it chose.
    """
    ours, exact = leaves(arguments | {"eps": eps}), leaves(arguments | {"eps": eps}, exact=True)
    dtype = ours["x"].dtype
    expected = dense(**exact)
    with torch.no_grad():
        assert_close(fused(**ours), expected)
    if eps is None:
        del ours["eps"], exact["eps"]
        value, index = max_plus(**ours, return_indices=True)
        assert index.dtype == torch.int64 and index.shape == value.shape
        chosen = scores(**exact).gather(-1, index.cpu()[..., None])[..., 0]
        assert_close(chosen, expected, torch.float64 if dtype == torch.float64 else torch.float32, "winner")
        expected = chosen
    else:
        value = log_sum_exp(**ours)
    assert value.dtype == dtype
    assert_close(value, expected)
    if gradients:
        grad = torch.randn(value.shape).to(value)
        value.backward(grad)
        expected.backward(grad.cpu().double())
        for name, a in ours.items():
            if torch.is_tensor(a):
                assert_close(a.grad, exact[name].grad, dtype, f"gradient of {name}")
