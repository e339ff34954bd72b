"""A function is solved as it is called, or refused, even if its operations look like a norm's."""

from functools import partial

import pytest
import torch
from torch.nn.utils import prune

from hjtorch import convex, nn, pde
from tests.pde.problems import kinetic

X = torch.tensor([[1.0, 2.0], [-3.0, 0.5], [0.3, 0.1]], dtype=torch.float64)


def solve(initial, hamiltonian=kinetic):
    return pde.solve(initial, hamiltonian, convexity="convex")


@pytest.mark.parametrize(
    "build", [solve, lambda f: solve(convex.Norm(), f), lambda f: solve(nn.MaxPlusHJ(2, 3), f)]
)
@pytest.mark.parametrize("factor", [len, lambda x: 1 + torch.rand(())])
def test_a_norm_that_depends_on_the_batch_or_on_chance_is_refused(build, factor):
    with pytest.raises(ValueError, match="each point alone"):
        build(lambda x: kinetic(x) / factor(x))(X, 1.0)


def test_a_fallback_that_the_function_never_takes_is_not_read():
    def initial(x):
        try:
            return torch.linalg.vector_norm(x, 3, dim=-1)
        except Exception:
            return x.norm(dim=-1)

    torch.testing.assert_close(solve(initial)(X, 0.0), X.abs().pow(3).sum(1) ** (1 / 3))


@pytest.mark.parametrize(
    "build", [solve, lambda f: solve(convex.Norm(), f), lambda f: pde.cole_hopf(f, eps=1.0)]
)
def test_a_function_that_changes_its_argument_is_refused(build):
    def shifted(x):
        x -= 1
        return x.norm(dim=-1)

    with pytest.raises(ValueError, match="must not change its argument"):
        build(shifted)(X, 1.0)


class Raised(nn.MaxPlusHJ):
    def forward(self, x, t=0.0):
        return super().forward(x, t) + 5


def test_a_subclass_with_other_values_is_refused_and_solves_as_a_plain_function():
    layer = Raised(2, 4).double()
    with pytest.raises(ValueError, match=r"lambda x: module\(x\)"):
        solve(layer)
    base = nn.MaxPlusHJ.from_parameters(p=layer.p, gamma=layer.gamma)
    torch.testing.assert_close(solve(lambda x: layer(x))(X, 1.0), solve(base)(X, 1.0) + 5, atol=1e-5, rtol=0)


@pytest.mark.parametrize("cls", [nn.MaxPlusHJ, partial(nn.LogSumExpHJ, eps=1.0)])
@pytest.mark.parametrize("build", [solve, lambda f: solve(convex.Union(f, convex.Ball(9.0, 0.1)))])
def test_a_hook_is_refused_only_if_it_changes_the_values(cls, build):
    solution = build(layer := cls(2, 4))
    before = solution(X, 1.0)
    layer.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(solution(X, 1.0), before)
    layer.register_forward_hook(lambda module, inputs, output: output + 5)
    with pytest.raises(ValueError, match="a hook changes"):
        solution(X, 1.0)


def test_a_pruned_layer_is_solved_with_its_present_weights():
    solution = solve(layer := prune.l1_unstructured(nn.MaxPlusHJ(2, 4).double(), "p", 0.5))
    with torch.no_grad():
        layer.p_orig.mul_(2)
    torch.testing.assert_close(solution(X, 0.0), layer(X))
