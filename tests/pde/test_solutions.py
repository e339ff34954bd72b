"""What every solution from `solve` and `chain` promises as a module, and what they refuse."""

import copy
import pickle

import pytest
import torch
from torch import nn

from hjtorch import pde
from hjtorch.nn import MaxPlusHJ
from tests.pde.problems import huber, kinetic, net, one_norm, random_net, tensor


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = nn.Parameter(tensor(scale))

    def forward(self, p):
        return self.scale * kinetic(p)


def build(kind, initial=None):
    initial = random_net(1, 6) if initial is None else initial
    if kind == "chain":
        return pde.chain(
            initial,
            [Scaled(1), Scaled(-1), torch.sin],
            [0.3, 0.6],
            convexity=["convex", "concave", "neither"],
        )
    return pde.solve(initial, Scaled(-1 if kind == "concave" else 1), convexity=kind)


KINDS = pytest.mark.parametrize("kind", ["convex", "concave", "neither", "chain"])


@KINDS
def test_copies_and_moves(kind, device):
    solution, x = build(kind), torch.randn(7, 1).double()
    expected = solution(x, 1.0)
    restored = build(kind)
    restored(x, 1.0)
    restored.load_state_dict(solution.state_dict())
    for twin in restored, copy.deepcopy(solution), pickle.loads(pickle.dumps(solution)):
        torch.testing.assert_close(twin.to(device)(x.to(device), 1.0).cpu(), expected)
    assert {"initial.p", "initial.gamma", "hamiltonians.0.scale"} < set(solution.state_dict())
    torch.testing.assert_close(solution.float()(x.float(), 1.0), expected.float())
    with torch.inference_mode():
        torch.testing.assert_close(solution(x.float(), torch.ones(7)), expected.float())
        assert build(kind).foot(x, 1.0).isfinite().all()


@KINDS
def test_shapes_and_odd_points(kind):
    solution = build(kind)
    x, t = torch.randn(3, 1, 1).double().requires_grad_(), tensor([0, 0.5, 2]).requires_grad_()
    values = solution(x, t)
    torch.testing.assert_close(values[:, 0], solution.initial(x[:, 0]))
    torch.testing.assert_close(solution(x[1, 0], 2), values[1, 2], atol=1e-6, rtol=0)
    grad_x, grad_t = torch.autograd.grad(values.sum(), (x, t))
    torch.testing.assert_close(solution.momentum(x, t).sum(1, keepdim=True), grad_x)
    torch.testing.assert_close(solution.time_derivative(x, t).sum(0), grad_t, atol=1e-6, rtol=0)

    solution(x[:0], 1.0).sum().backward()
    assert solution.momentum(x[:0], t).shape == solution.foot(x[:0], t).shape == (0, 3, 1)
    for method in solution, solution.momentum:
        result = method(tensor([[0.5], [torch.nan], [0.5]]), tensor([1, 1, torch.nan]))
        assert result.isnan().flatten().tolist() == [False, True, True]
    for t in -1, tensor([1, -1, 1]):
        with pytest.raises(ValueError, match="T - t"):
            solution(x, t)
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., 1\]"):
        solution(torch.zeros(4), 1.0)


@pytest.mark.parametrize("convexity", ["convex", "neither"])
def test_nothing_goes_stale(convexity):
    solution, x = build(convexity, net([-1, 5, 1], [0, torch.inf, 0])), torch.randn(9, 1).double()
    torch.testing.assert_close(solution(x, 1.0), huber(x, 1.0), atol=1e-6, rtol=0)
    solution.hamiltonians[0].scale.data *= 2
    solution.initial.gamma.data += 1
    torch.testing.assert_close(solution(x, 1.0), huber(x, 2.0) - 1, atol=1e-6, rtol=0)


@pytest.mark.parametrize("convexity", ["convex", "concave"])
def test_a_hamiltonian_trained_out_of_its_convexity_is_refused(convexity):
    solution = build(convexity)
    solution.hamiltonians[0].scale.data *= -1
    with pytest.raises(ValueError, match=f"must be {convexity}"):
        solution(torch.zeros(1, 1).double(), 1.0)


def test_closures_follow_the_solution(device):
    matrix = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
    solution = pde.solve(one_norm(2), lambda p: kinetic(p @ matrix.T), convexity="convex").to(device)
    x = torch.randn(9, 2, dtype=torch.float64, device=device)
    torch.testing.assert_close(solution(x, 1.0), huber(x, 1.0))


def test_built_on_the_meta_device():
    solution, x = build("convex"), torch.randn(4, 1).double()
    empty = build("convex", MaxPlusHJ(1, 6, device="meta"))
    empty.load_state_dict(solution.state_dict(), assign=True)
    torch.testing.assert_close(empty(x, 1.0), solution(x, 1.0))


@pytest.mark.parametrize("kind", ["concave", "convex"])
def test_compiled(kind):
    solution, x = build(kind), torch.randn(5, 1).double()
    compiled = torch.compile(solution, backend="eager", fullgraph=kind == "concave")
    torch.testing.assert_close(compiled(x, 1.0), solution(x, 1.0))


def test_transforms_work_on_a_net_and_are_refused_on_a_search():
    x = torch.randn(5, 1).double()
    concave = build("concave")
    torch.testing.assert_close(
        torch.vmap(torch.func.grad(lambda x: concave(x, 1.0)))(x), concave.momentum(x, 1.0)
    )
    convex = build("convex")
    with pytest.raises(NotImplementedError, match="momentum"):
        torch.func.grad(lambda x: convex(x, 1.0))(x[0])


@pytest.mark.parametrize(
    ("hamiltonian", "convexity", "message"),
    [
        (kinetic, "concave", "must be concave"),
        (lambda p: (kinetic(p) - 0.1) ** 2, "convex", "must be convex"),
        (lambda p: p[..., 0] * p[..., 1], "convex", "must be convex"),
        (lambda p: kinetic(p.detach()), "convex", "bypasses"),
        (lambda p: -kinetic(p.detach()), "concave", "bypasses"),
        (lambda p: 1e7 + kinetic(p), "concave", "must be concave"),
        (lambda p: 1e-3 * kinetic(p) + 1e4 * p[..., 0], "concave", "must be concave"),
        (lambda p: p.norm(), "convex", "last axis"),
        (lambda p: -p.sqrt().sum(-1), "convex", "must be finite"),
        (lambda p: p.square_().sum(-1), "convex", "in-place"),
        (kinetic, "neither", "needs one dimension"),
        (kinetic, "Convex", "convexity must be"),
        ([kinetic, kinetic], "neither", "need not commute"),
    ],
)
def test_what_cannot_be_solved_says_why(hamiltonian, convexity, message):
    with pytest.raises(ValueError, match=message):
        pde.solve(one_norm(2), hamiltonian, convexity=convexity)


@pytest.mark.parametrize("convexity", ["convex", "concave"])
@pytest.mark.parametrize(
    "affine", [lambda p: p.sum(-1) - 1, lambda p: p.float()[..., 0] + 1e6, lambda p: 1e9 + 0.7 * p[..., 1]]
)
def test_rounding_is_not_taken_for_a_bend(affine, convexity):
    pde.solve(net(torch.eye(3), torch.zeros(3)), affine, convexity=convexity)
    with pytest.raises(ValueError, match="must be concave"):
        pde.solve(net([99.9, 100.1], [0, 0]), kinetic, convexity="concave")


def test_a_concave_solution_follows_what_its_hamiltonian_closes_over():
    matrix, x = torch.eye(2), torch.randn(5, 2).double()
    solution = pde.solve(one_norm(2), lambda p: -kinetic(p @ matrix), convexity="concave")
    for scale in 1, 4:
        torch.testing.assert_close(solution(x, 2), x.abs().sum(1) + 2 * scale)
        matrix *= 2


def test_any_hamiltonian_in_one_dimension():
    def wavy(p):
        return (5 * p).sin() + (p - 0.3).abs()

    initial, x = net([-1, 0.2, 1.5, 0], [0.5, -0.3, 0.4, 9]), 4 * torch.randn(16, 1).double()
    p = torch.linspace(-1, 1.5, 250_001, dtype=torch.float64)
    conjugate = torch.maximum(-0.3 - (p - 0.2) * 0.8 / 1.2, -0.3 + (p - 0.2) * 0.7 / 1.3)
    solution = pde.solve(initial, wavy, convexity="neither")
    for t in 0.01, 1.0, 100.0:
        exact, index = (x * p - conjugate - t * wavy(p)).max(1)
        torch.testing.assert_close(solution(x, t), exact, atol=1e-6, rtol=0)
        torch.testing.assert_close(solution.momentum(x, t)[:, 0], p[index], atol=1e-5, rtol=0)
        assert (exact - solution(x, t) <= solution.gap(x, t) + 1e-12).all()
    with pytest.raises(ValueError, match="must be continuous"):
        pde.solve(initial, lambda p: (p - 0.123).sign(), convexity="neither")(x, 1.0)


def test_tangent_planes():
    points = torch.randn(200, 2).double()
    layer = pde.tangent_planes(kinetic, points)
    x = torch.randn(300, 2).double()
    torch.testing.assert_close(kinetic(x) - layer(x), torch.cdist(x, points).amin(1) ** 2 / 2)
    assert pde.check(layer).ok
    with pytest.raises(ValueError, match="must be convex"):
        pde.tangent_planes(lambda x: x.cos().sum(-1), points)


@pytest.mark.parametrize("t", [None, "1", 1j, torch.tensor(1j), [1.0, [2.0]]])
def test_a_time_that_is_not_real_is_refused(t):
    with pytest.raises(TypeError, match="t must be a real number"):
        pde.solve(lambda x: x.abs().sum(-1), kinetic, convexity="convex")(torch.ones(2, 1), t)
