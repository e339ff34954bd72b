"""Products against dense float64 matrices, in every mode of differentiation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.autograd.functional import hessian, jacobian

from tests.optim.problems import both_curvatures, closure_for, flat, objective_for, regression


def as_function(model, x):
    """The model's outputs as a function of one flat vector."""
    names, params = zip(*model.named_parameters(), strict=True)

    def outputs(w):
        parts = [v.view(p.shape) for v, p in zip(w.split([p.numel() for p in params]), params, strict=True)]
        return torch.func.functional_call(model, dict(zip(names, parts, strict=True)), x)

    return outputs


def dense(outputs, loss, w, gauss_newton):
    """The Hessian of loss(outputs(w), w), or of the same with the outputs linearised."""
    if not gauss_newton:
        return hessian(lambda v: loss(outputs(v), v), w)
    z, j = outputs(w), jacobian(outputs, w)
    return hessian(lambda v: loss(z + j @ (v - w), v), w)


def check(params, closure, matrix, tolerance=1e-10, **options):
    params = list(params)
    before, v = flat(params), torch.randn(len(matrix), dtype=torch.float64)
    with torch.no_grad():
        product = objective_for(params, closure, "products", **options)[0].product(v)
        objectives = (
            objective_for(params, closure, "quadratic", separate=s, **options)[0] for s in (False, True)
        )
        quadratics = [objective.quadratic(v) for objective in objectives]  # reverse mode, then forward
    scale = tolerance * (matrix @ v).abs().max().item()
    torch.testing.assert_close(product, matrix @ v, rtol=0, atol=scale)
    torch.testing.assert_close(quadratics, [v @ matrix @ v] * 2, rtol=0, atol=scale * len(v))
    assert torch.equal(flat(params), before)


LOSSES = {
    "squares": lambda z, y, w: F.mse_loss(z, y),
    "cross-entropy": lambda z, y, w: F.cross_entropy(z, y.argmax(1)),
    "penalised": lambda z, y, w: F.mse_loss(z, y) + 0.1 * (w**4).sum(),
    "learnt noise": lambda z, y, w: F.mse_loss(z, y) * w[0].exp() - w[0],
}


@both_curvatures
@pytest.mark.parametrize("differences", [False, True], ids=["autograd", "differences"])
@pytest.mark.parametrize("name", LOSSES)
def test_products_match_dense_matrices(name, gauss_newton, differences):
    model, x, y = regression(points=8)
    params = list(model.parameters())

    def closure():
        z = model(x)
        loss = LOSSES[name](z, y, torch.cat([p.flatten() for p in params]))
        return (loss, z) if gauss_newton else loss

    outputs, w = as_function(model, x), flat(params)
    matrix = dense(outputs, lambda z, v: LOSSES[name](z, y, v), w, gauss_newton)
    if name == "learnt noise" and gauss_newton and not differences:  # The product of the terms is linearised.
        error, weight = F.mse_loss(outputs(w), y), w[0].exp()
        matrix = dense(outputs, lambda z, v: weight * F.mse_loss(z, y) + error * v[0].exp(), w, True)
    check(params, closure, matrix, 1e-7 if differences else 1e-10, differences=differences)
    gradient = jacobian(lambda v: LOSSES[name](outputs(v), y, v), w)
    torch.testing.assert_close(objective_for(params, closure, "products")[1], gradient)


@pytest.mark.parametrize("name", ["squares", "cross-entropy", "penalised"])
def test_outputs_are_found_in_the_graph(name):
    model, x, y = regression(points=8)
    params = list(model.parameters())
    matrix = dense(as_function(model, x), lambda z, v: LOSSES[name](z, y, v), flat(params), True)
    check(
        params,
        lambda: LOSSES[name](model(x), y, torch.cat([p.flatten() for p in params])),
        matrix,
        find="all",
    )


def test_one_output_may_feed_another():
    w = torch.randn(5, dtype=torch.float64, requires_grad=True)

    def outputs(v):
        hidden = v.sin() * v.roll(1)
        return hidden, hidden.cumsum(0).tanh()

    def closure():
        hidden, last = outputs(w)
        return hidden.square().sum() + (last - 1).square().sum(), (hidden, last, hidden)

    j = jacobian(lambda v: torch.cat(outputs(v)), w.detach())
    check([w], closure, 2 * j.T @ j)


def test_complex_outputs():
    w = torch.randn(4, dtype=torch.float64, requires_grad=True)

    def closure():
        z = torch.fft.fft(w) - 1j
        return (z * z.conj()).real.sum(), z

    check([w], closure, 8 * torch.eye(4, dtype=torch.float64))  # Parseval


class NoForwardRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class OnceDifferentiable(NoForwardRule):
    backward = staticmethod(once_differentiable(NoForwardRule.backward))


class OpaqueBackward(NoForwardRule):
    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.detach().numpy() * ctx.saved_tensors[0].detach().cos().numpy())


@torch.library.custom_op("hjtorch_tests::sine", mutates_args=())
def registered_sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


registered_sine.register_autograd(
    NoForwardRule.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Residual(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x + self.function(x)


@both_curvatures
@pytest.mark.parametrize(
    "sine",
    [NoForwardRule.apply, OnceDifferentiable.apply, OpaqueBackward.apply, registered_sine],
    ids=["no forward rule", "once differentiable", "opaque backward", "custom op"],
)
def test_missing_rules_lose_no_curvature(sine, gauss_newton):
    model, x, y = regression(Residual(torch.sin), points=8)
    matrix = dense(
        as_function(model, x), lambda z, v: F.mse_loss(z, y), flat(model.parameters()), gauss_newton
    )
    model[1].function = sine
    check(model.parameters(), closure_for(model, x, y, gauss_newton), matrix, 1e-7)
