"""The assembled Jacobian against one backward pass for each residual, and what is built on it."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from hjtorch.nn import LogSumExpHJ
from hjtorch.optim import HessianFree, _assembly, _uses
from hjtorch.optim._assembly import jacobian_root
from hjtorch.optim._cost import Costs
from hjtorch.optim._factor import Factor, elements, factor_of
from tests.optim.problems import closure_for, flat, objective_for, regression, train

POINTS = 40


def mlp(*widths, middle=nn.Tanh):
    layers = [m for a, b in zip(widths, widths[1:], strict=False) for m in (nn.Linear(a, b), middle())]
    return nn.Sequential(*layers[:-1])


def laplace(net, x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(net(x)[:, 0].sum(), x, create_graph=True)
    return sum(torch.autograd.grad(first[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2))


class Mixed(nn.Module):
    """Fourier features, a tied layer in a residual connection, a learnt slope and a hard constraint."""

    def __init__(self):
        super().__init__()
        self.frequencies, self.slope = nn.Parameter(torch.randn(2, 3)), nn.Parameter(torch.tensor(0.3))
        self.tied, self.last, self.gain = nn.Linear(6, 6), nn.Linear(6, 1), nn.Parameter(torch.rand(6))

    def forward(self, x):
        h = torch.cat([(x @ self.frequencies).sin(), (x @ self.frequencies).cos()], -1)
        for _ in range(2):
            h = h + self.gain * F.gelu(self.slope.exp() * self.tied(h))
        return x[..., :1] * self.last(h)


class Flat(nn.Module):
    """All weights are slices of one vector, and multiply from the left."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(48))

    def forward(self, x):
        return (self.w[36:] @ (self.w[:24].view(12, 2) @ x.T + self.w[24:36, None]).tanh())[:, None]


def with_weight_norm():
    return nn.Sequential(weight_norm(nn.Linear(2, 9)), nn.SiLU(), weight_norm(nn.Linear(9, 1)))


def in_func(derivative):
    return lambda net, x: [torch.vmap(derivative(lambda point: net(point)[0]))(x).flatten(1).sum(1)]


def plain():
    return mlp(2, 6, 6, 1)


CASES = {  # the model, its blocks of residuals, and the number of colours
    "two blocks": (plain, lambda net, x: [laplace(net, x), net(x[:7])], 2),
    "concatenated": (plain, lambda net, x: [torch.cat([laplace(net, x), net(x[:7])[:, 0]])], 1),
    "one pass for both": (plain, lambda net, x: [torch.cat([(u := net(x)).sin(), u[[0, -1, 9]]])], 2),
    "mask": (plain, lambda net, x: [net(x)[x[:, 0] > 0]], 1),
    "periodic": (plain, lambda net, x: [net(x) - net(x + 1)], 1),
    "stencil": (plain, lambda net, x: [net(x)[:, 0].diff(2)], 3),
    "integral": (plain, lambda net, x: [net(x), net(x).square().mean() - 1], 2),
    "one point": (plain, lambda net, x: [net(x), net(x[0])], 2),
    "three outputs": (lambda: mlp(2, 6, 3), lambda net, x: [net(x)], 3),
    "interleaved": (lambda: mlp(2, 6, 3), lambda net, x: [net(x).flatten()], 3),
    "two nets": (
        lambda: nn.ModuleList([plain(), plain()]),
        lambda n, x: [n[0](x)[:, 0] * laplace(n[1], x)],
        1,
    ),
    "sequences": (plain, lambda net, x: [net(x.view(4, -1, 2))], 1),
    "ReLU": (lambda: mlp(2, 3, 9, 1, middle=nn.ReLU), lambda net, x: [net(x)], 1),
    "mixed": (Mixed, lambda net, x: [laplace(net, x)], 1),
    "flat": (Flat, lambda net, x: [laplace(net, x)], 1),
    "weight norm": (with_weight_norm, lambda net, x: [laplace(net, x)], 1),
    "func.grad": (plain, in_func(torch.func.grad), 1),
    "func.jacfwd": (plain, in_func(torch.func.jacfwd), 1),
    "func.hessian": (Mixed, in_func(torch.func.hessian), 1),
    "func.jvp": (plain, lambda net, x: [torch.func.jvp(net, (x,), (torch.ones_like(x),))[1]], 1),
    "layer norm": (lambda: mlp(2, 6, 6, 1, middle=lambda: nn.LayerNorm(6)), lambda net, x: [net(x)], 1),
    "our layer": (lambda: nn.Sequential(mlp(2, 9, 3), LogSumExpHJ(3, 4, eps=0.5)), lambda n, x: [n(x)], 1),
    "batch norm": (lambda: mlp(2, 9, 1, middle=lambda: nn.BatchNorm1d(9)), lambda net, x: [net(x)], 0),
}


def setup(name, device="cpu"):
    make, blocks, _ = CASES[name]
    model, x = make().to(device, torch.float64), torch.randn(POINTS, 2, dtype=torch.float64, device=device)
    return list(model.parameters()), lambda: blocks(model, x)


def rows_by_autograd(params, blocks):
    residuals = torch.cat([block.flatten() for block in blocks()])
    rows = [torch.autograd.grad(r, params, retain_graph=True, materialize_grads=True) for r in residuals]
    return torch.stack([flat(row) for row in rows])


def root_of(params, blocks, count, height=None):
    objective, gradient = objective_for(
        params, lambda: sum((r * r).sum() / 2 for r in blocks()), "jacobian", "all"
    )
    with torch.no_grad():
        return jacobian_root(objective, [count], height or count, 200, seed=1), objective, gradient


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_root_is_the_jacobian(name, device):
    params, blocks = setup(name, device)
    j = rows_by_autograd(params, blocks)
    root, objective, gradient = root_of(params, blocks, len(j))
    a, layout = root.factor.matrix, objective.cache.layouts[0][1]
    torch.testing.assert_close(a.T @ a, j.T @ j)
    torch.testing.assert_close(root.residuals @ a, gradient)
    assert len(layout.colours) == CASES[name][2]
    assert bool(layout.loose) == (name in ("layer norm", "our layer", "batch norm"))


@pytest.mark.parametrize("name", ["two blocks", "three outputs", "weight norm", "layer norm"])
@pytest.mark.parametrize("height", [9, 32])
def test_a_sketch_adds_each_residual_to_one_row(name, height, device):
    params, blocks = setup(name, device)
    j = rows_by_autograd(params, blocks)
    root, _, gradient = root_of(params, blocks, len(j), height)
    (part,) = root.parts.values()
    sketch = part.rows.add(part.factors.diag(), j.new_zeros(height, len(j)))
    assert root.kind == "sketch" and (sketch.abs().sum(0) == 1).all() and (sketch < 0).any()
    whole = root_of(params, blocks, len(j))[0]
    rows = whole.factor.matrix[whole.parts[0].rows.order.argsort()]
    torch.testing.assert_close(root.factor.matrix, sketch @ rows)
    torch.testing.assert_close(root.residuals @ root.factor.matrix + root.remainder, gradient)


def test_a_wrong_rule_costs_only_time(monkeypatch):
    params, blocks = setup("two blocks")
    j, saved = rows_by_autograd(params, blocks), _uses.saved_factor
    monkeypatch.setattr(_uses, "saved_factor", lambda node, slot: saved(node, slot).roll(1, 0))
    root, objective, _ = root_of(params, blocks, len(j))
    torch.testing.assert_close(root.factor.matrix.T @ root.factor.matrix, j.T @ j)
    assert objective.cache.layouts[0][1].loose


def test_the_layout_follows_resampled_points(monkeypatch):
    net, found, find = plain().double(), [], _assembly.find_layout
    monkeypatch.setattr(_assembly, "find_layout", lambda *args: found.append(None) or find(*args))
    optimizer = HessianFree(net.parameters())
    for points, chosen in (30, range(5)), (30, range(5)), (30, range(5, 10)), (20, range(5, 10)):
        x = torch.randn(points, 2, dtype=torch.float64)
        optimizer.step(lambda x=x, rows=list(chosen): (laplace(net, x)[rows] - 1).square().sum())
        assert (optimizer.last_step.status, optimizer.last_step.preconditioner) == ("ok", "jacobian")
    assert len(found) == 3


@pytest.mark.parametrize(
    "shape", [(200, 170), (170, 200), (50, 9), (5, 9)], ids=["primal", "dual", "QR", "wide QR"]
)
@pytest.mark.parametrize("bounded", [False, True])
def test_factor_solves_the_damped_system(shape, bounded, device):
    a = torch.randn(shape, dtype=torch.float64, device=device)
    r, q, shift = torch.randn_like(a[:, 0]), torch.randn_like(a[0]), torch.rand_like(a[0]) + 0.1
    free, factor = shift > (0.3 if bounded else 0), factor_of(a)
    factor.factorise(shift, free if bounded else None)
    expected = torch.zeros_like(q)
    expected[free] = torch.linalg.solve((a.T @ a + shift.diag())[free][:, free], (r @ a + q)[free])
    torch.testing.assert_close(factor.solve(r, q), expected)
    torch.testing.assert_close(factor.solve(r, None) + factor.solve(None, q), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 2e-5)])
def test_a_physics_informed_network_reaches_high_accuracy(dtype, tolerance, device):
    """u″ = −k u on [0, 1], with k unknown and u = sin 3x known at a few points."""
    net, k = (
        mlp(1, 10, 10, 1).to(device, dtype),
        torch.ones((), dtype=dtype, device=device, requires_grad=True),
    )
    x = torch.linspace(0, 1, 60, dtype=dtype, device=device)[:, None].requires_grad_()
    exact = (3 * x.detach()).sin()

    def closure():
        (slope,) = torch.autograd.grad((u := net(x)).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return F.mse_loss(second, -k * u) / 100 + F.mse_loss(u[::10], exact[::10])

    train(HessianFree([*net.parameters(), k]), closure, 50)
    assert (net(x) - exact).abs().max() < tolerance and abs(k / 9 - 1) < tolerance


@pytest.mark.parametrize(("memory", "kind"), [(1e9, "jacobian"), (3e5, "sketch"), (1e5, None)])
def test_the_memory_budget_is_kept(memory, kind, monkeypatch):
    model, x, y = regression(points=1000)
    sizes, init = [0], Factor.__init__
    monkeypatch.setattr(Factor, "__init__", lambda self, a: sizes.append(elements(*a.shape)) or init(self, a))
    optimizer = HessianFree(model.parameters(), max_memory=memory)
    losses = train(optimizer, closure_for(model, x, y), 20)
    assert 8 * max(sizes) <= memory and losses[-1] < losses[0] / 300
    assert optimizer.last_step.preconditioner in (kind, kind or "kronecker")


def test_a_sketch_stays_small_where_few_directions_matter(monkeypatch):
    """All 2,000 residuals have the same gradient, so the curvature has rank 1."""
    w, estimate, ranks = torch.zeros(400, requires_grad=True), Factor.effective_rank, []
    monkeypatch.setattr(Factor, "effective_rank", lambda *args: ranks.append(estimate(*args)) or ranks[-1])
    x, y = torch.ones(2000, 400), torch.randn(2000) + 1
    monkeypatch.setattr(Costs, "pays", lambda *_: True)
    optimizer = HessianFree([w], max_memory=8 * elements(300, 400))
    optimizer.step(lambda: F.mse_loss(x @ w, y))
    assert optimizer.last_step.preconditioner == "sketch" and 0 <= ranks[0] < 10


def test_a_factored_step_holds_one_graph_at_a_time():
    model, x, y = regression()
    hidden, alive = [], []

    def closure():
        alive.append(sum(reference() is not None for reference in hidden))
        outputs = model(x)
        outputs.grad_fn.metadata["mark"] = mark = nn.Identity()
        hidden.append(weakref.ref(mark))
        return F.mse_loss(outputs, y)

    optimizer = HessianFree(model.parameters())
    train(optimizer, closure, 5)
    assert optimizer.last_step.preconditioner == "jacobian" and not any(alive)


@pytest.mark.parametrize("points", [20, 200], ids=["dual", "primal"])
@pytest.mark.parametrize("penalty", ["diagonal", "coupled"])
def test_penalties_give_the_penalised_minimum(points, penalty):
    a, w = (
        torch.randn(points, 50, dtype=torch.float64),
        torch.zeros(50, dtype=torch.float64, requires_grad=True),
    )
    b, q = a[:, 0].sin(), torch.eye(50, dtype=a.dtype)
    q = q + 0.3 * (q.roll(1, 0) + q.roll(-1, 0)) * (penalty == "coupled")
    optimizer = HessianFree([w], weight_decay=0.2)
    train(optimizer, lambda: (a @ w - b).square().sum() + (w - 1) @ q @ (w - 1), 20)
    expected = torch.linalg.solve(a.T @ a + q + 0.1 * torch.eye(50, dtype=a.dtype), b @ a + q.sum(1))
    torch.testing.assert_close(w.detach(), expected, rtol=0, atol=1e-10)
