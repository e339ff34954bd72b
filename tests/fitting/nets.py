"""Nets to recover, evaluated without the package."""

from typing import NamedTuple

import torch


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def rand(*shape):
    return torch.rand(*shape, dtype=torch.float64)


class Truth(NamedTuple):
    p: torch.Tensor
    theta: torch.Tensor
    gamma: torch.Tensor
    eps: float = 0.0

    def scores(self, x, t=None):
        return x @ self.p.T - self.gamma - (0 if t is None else t[:, None] * self.theta)

    def __call__(self, x, t=None):
        scores = self.scores(x, t)
        return self.eps * (scores / self.eps).logsumexp(1) if self.eps else scores.amax(1)

    def gradient(self, x, t=None):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self(x, t).sum(), x)[0]

    def error(self, layer, timed=False):
        """The relative error on fresh points."""
        x, t = randn(2000, self.p.shape[1]), rand(2000) if timed else None
        found = layer(x.to(layer.p), t.to(layer.p) if timed else 0.0).detach().cpu()
        return float((found - self(x, t)).norm() / self(x, t).norm())


def paraboloid(n, m, eps=0.0):
    """Tangent planes of |x|^2 / 2, each of which wins near its own p."""
    p = 0.8 * randn(m, n)
    return Truth(p, 0.2 * randn(m), p.square().sum(1) / 2, eps)
