import pytest
import torch

from hjtorch.fitting import _arguments
from hjtorch.fitting._gauss_newton import GaussNewton
from hjtorch.fitting._max_plus_descent import cell_moments
from hjtorch.fitting._samples import Net, standardise
from tests.fitting.nets import rand, randn


@pytest.mark.parametrize("count", [1, 50, 5000])
def test_cell_moments_with_empty_and_unequal_cells(count, device):
    rows, weights, cell = randn(count, 5), randn(count), (rand(count) ** 4 * 6).long() * 2
    expected = torch.stack([(rows.T * weights * (cell == i)) @ rows for i in range(13)])
    found = cell_moments(rows.to(device), weights.to(device), cell.to(device), 13)
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize("viscous", [False, True])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_the_curvature_is_the_gauss_newton_matrix(viscous, with_gradients):
    inputs = _arguments.read(
        randn(40, 2), randn(40), rand(40), rand(40), randn(40, 2) if with_gradients else None
    )
    data = standardise(inputs, viscous, torch.Generator().manual_seed(0))[0]
    project = data.viscous.project if viscous else lambda neurons: neurons
    neurons, eps = project(randn(3, 4)), 0.7

    def outputs(step):
        moved, new_eps = project(neurons + step[:-1].view(3, 4)), eps * step[-1].exp()
        scores = data.z @ moved.T / new_eps
        columns = [new_eps * scores.logsumexp(1), scores.softmax(1) @ moved @ data.to_gradient]
        return (torch.column_stack(columns[: 1 + with_gradients]) * data.weights.sqrt()[:, None]).flatten()

    jacobian, step = torch.func.jacrev(outputs)(0 * randn(13)), randn(13)
    curvature = GaussNewton(data, Net(neurons, eps, 0.0, data.values), learn_eps=True, dense=True)
    torch.testing.assert_close(curvature.product(step), jacobian.T @ (jacobian @ step))
