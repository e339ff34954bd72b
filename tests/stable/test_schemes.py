"""Each scheme against its formula, and the stability that its theory states."""

import math

import pytest
import torch
from torch.nn import functional

from hjtorch.nn import AntisymmetricNet, EulerNet, HamiltonianNet, LeapfrogNet, VerletNet

NETS = [EulerNet, AntisymmetricNet, VerletNet, LeapfrogNet, HamiltonianNet]
REVERSIBLE = NETS[2:]
SIDES = {0: (), 1: (7,), 2: (5, 6), 3: (3, 4, 2)}
F64 = torch.float64


def with_matrix(cls, matrix, depth, bias=0.0, **options):
    matrix = torch.as_tensor(matrix, dtype=F64)
    net = cls(len(matrix), depth, tied=True, dtype=F64, **options).requires_grad_(False)
    net.weight.copy_(matrix)
    net.bias.copy_(torch.as_tensor(bias))
    return net


def convolution(dims, kernel_size=3):
    return {"kernel_size": kernel_size, "spatial_dims": dims} if dims else {}


def by_the_formula(net, x):
    """The states, from the published recurrences and torch's own transposed convolution."""
    h, act, n = net.step, net.activation, net.features

    def times(k, y):
        return y @ k.T if k.ndim == 2 else getattr(functional, f"conv{k.ndim - 2}d")(y, k, padding="same")

    def transposed(k, y):
        if k.ndim == 2:
            return y @ k
        return getattr(functional, f"conv_transpose{k.ndim - 2}d")(y, k, padding=k.shape[-1] // 2)

    y, z, before, states = x, torch.zeros_like(x), x, [x]
    for j in range(net.depth):
        rows = slice(None) if net.tied else slice(j * n, (j + 1) * n)
        k, b = net.weight[rows], net.bias[rows].view(n, *[1] * (x.ndim - 2))
        if type(net) is EulerNet:
            y = y + h * act(transposed(k, y) + b)
        elif type(net) is AntisymmetricNet:
            y = y + h * act((transposed(k, y) - times(k, y) - net.gamma * y) / 2 + b)
        elif type(net) is VerletNet:
            z = z - h * act(transposed(k, y) + b)
            y = y + h * act(times(k, z) + b)
        elif type(net) is LeapfrogNet:
            y, before = 2 * y - before - h**2 * transposed(k, act(times(k, y) + b)), y
        else:
            (p, q), (k1, k2), (b1, b2) = y.chunk(2, 1), k.chunk(2), b.chunk(2)
            p = p + h * transposed(k1, act(times(k1, q) + b1))
            y = torch.cat([p, q - h * transposed(k2, act(times(k2, p) + b2))], 1)
        states.append(y)
    return torch.stack(states)


@pytest.mark.parametrize("cls", NETS)
@pytest.mark.parametrize("dims, kernel_size", [(0, None), (1, 3), (1, 5), (2, 1), (2, 3), (2, 5), (3, 3)])
@pytest.mark.parametrize("tied", [False, True])
def test_values_and_gradients_follow_the_formula(cls, dims, kernel_size, tied, device):
    net = cls(4, 5, step=0.3, **convolution(dims, kernel_size), tied=tied, dtype=F64, device=device)
    torch.nn.init.normal_(net.weight, std=net.weight[0].numel() ** -0.5)
    torch.nn.init.normal_(net.bias)
    x = torch.randn(3, 4, *SIDES[dims], dtype=F64, device=device, requires_grad=True)
    expected = by_the_formula(net, x)
    torch.testing.assert_close(net.states(x), expected)
    torch.testing.assert_close(net(x), expected[-1])
    inputs, weights = [x, net.weight, net.bias], torch.randn_like(x)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (net(x), expected[-1])))


@pytest.mark.parametrize(
    "matrix, norm", [([[2, -2], [0, 2]], 2.513), ([[-2, 0], [2, -2]], 0.029), ([[0, -1], [1, 0]], 0.546)]
)
def test_euler_phase_planes(matrix, norm):
    end = with_matrix(EulerNet, matrix, 21)(torch.tensor([0, 0.5], dtype=F64))
    assert end.norm().item() == pytest.approx(norm, abs=5e-4)


def linear_growth(cls, matrix, depth, **options):
    """The largest factor by which any layer's linearisation stretches an input."""
    net = with_matrix(cls, matrix, depth, activation=lambda y: y, **options)
    return torch.linalg.matrix_norm(net.states(torch.eye(net.features, dtype=F64)), 2).max().item()


def test_euler_is_stable_only_inside_its_disc():
    assert linear_growth(EulerNet, [[-1.0]], 200, step=1.99) == 1
    assert linear_growth(EulerNet, [[-1.0]], 200, step=2.01) == pytest.approx(1.01**200)


@pytest.mark.parametrize("step", [0.01, 0.1])
def test_antisymmetric_needs_gamma_of_about_h_omega_squared(step):
    k = torch.randn(6, 6, dtype=F64)
    omega = torch.linalg.matrix_norm(k - k.T, 2).item() / 2

    def growth(gamma):
        return linear_growth(AntisymmetricNet, k, 300, step=step, gamma=gamma)

    assert growth(0) == pytest.approx(math.hypot(1, step * omega) ** 300)
    assert growth(0.9 * step * omega**2) > 1.001
    assert growth(1.1 * step * omega**2) == pytest.approx(1)


@pytest.mark.parametrize("dims", SIDES)
@pytest.mark.parametrize("step", [0.01, 0.1, 0.5])
def test_the_initial_antisymmetric_layers_keep_lengths(dims, step):
    net = AntisymmetricNet(6, 200, step=step, activation=lambda y: y, **convolution(dims), dtype=F64)
    x = torch.randn(6, *SIDES[dims], dtype=F64)
    assert net(x).norm().item() == pytest.approx(x.norm().item(), rel=1e-9)
    assert (net(x) - x).norm() > 0.1


ACTIVATIONS = [torch.tanh, torch.relu, functional.gelu, functional.silu, functional.elu, functional.softplus]


def growth_over_1000_layers(cls, activation, dims=0):
    """By how much the initial weights scale the features, and the gradient that flows back."""
    net = cls(8, 1000, activation=activation, **convolution(dims)).requires_grad_(False)
    x, gradient = torch.randn(2, 2 if dims else 16, 8, *SIDES[dims])
    y = net(x.requires_grad_())
    return y.norm() / x.norm(), torch.autograd.grad(y, x, gradient)[0].norm() / gradient.norm()


@pytest.mark.parametrize("cls", NETS[1:])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nothing_explodes_or_vanishes_over_1000_layers(cls, activation):
    features, gradient = growth_over_1000_layers(cls, activation)
    # A one-sided activation pushes the features one way for a time of 100, so they grow as a power of it.
    assert 0.2 < features < (2 if activation is torch.tanh else 1e3)
    assert 0.2 < gradient < (20 if activation is torch.tanh else 1e3)


@pytest.mark.parametrize("cls", NETS[1:])
@pytest.mark.parametrize("dims", [1, 3])
def test_relu_is_stable_on_signals_and_volumes(cls, dims):
    assert all(0.2 < growth < 300 for growth in growth_over_1000_layers(cls, torch.relu, dims))


def test_the_plain_resnet_explodes():
    assert min(growth_over_1000_layers(EulerNet, torch.relu)) > 1e6


@pytest.mark.parametrize("cls", [VerletNet, LeapfrogNet])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_convolution_is_linearly_stable_up_to_h_norm_k_of_two(cls, dims):
    net = cls(2, 100, activation=lambda y: y, tied=True, **convolution(dims), dtype=F64).requires_grad_(False)
    basis = torch.eye(2 * math.prod(SIDES[dims]), dtype=F64).unflatten(1, (2, *SIDES[dims]))
    matrix = getattr(functional, f"conv{dims}d")(basis, net.weight, padding=1).flatten(1)
    net.weight /= torch.linalg.matrix_norm(matrix, 2)
    x = torch.randn(2, *SIDES[dims], dtype=F64)
    for net.step, stable in (1.95, True), (2.05, False):
        growth = net(x).norm() / x.norm()
        assert growth < 5 if stable else growth > 1e10


@pytest.mark.parametrize("cls", [VerletNet, LeapfrogNet])
def test_linearly_stable_up_to_h_norm_k_of_two(cls):
    k = torch.randn(4, 4, dtype=F64)
    k /= torch.linalg.matrix_norm(k, 2)
    assert linear_growth(cls, k, 1000, step=1.95) < 5
    assert linear_growth(cls, k, 100, step=2.05) > 1e10


def test_verlet_is_reversible():
    net, x = VerletNet(5, 200, dtype=F64).requires_grad_(False), torch.randn(7, 5, dtype=F64)
    net.bias.normal_()
    y, z = (path[-1] for path in net.phase_space(x))
    assert (y - x).norm() > 1
    for k, b in zip(net.weight.split(5)[::-1], net.bias.split(5)[::-1], strict=True):
        y = y - net.step * torch.tanh(z @ k.T + b)
        z = z + net.step * torch.tanh(y @ k + b)
    torch.testing.assert_close((y, z), (x, torch.zeros_like(x)), atol=1e-11, rtol=0)


@pytest.mark.parametrize("cls", REVERSIBLE)
@pytest.mark.parametrize("dims", SIDES)
@pytest.mark.parametrize("options", [{}, {"tied": True}, {"activation": torch.relu}])
def test_inverse_returns_the_input_through_100_layers(cls, dims, options, device):
    like = {"dtype": F64, "device": device}
    net = cls(4, 100, **convolution(dims), **options, **like).requires_grad_(False)
    net.bias.normal_(std=0.3)
    y, z = net.phase_space(torch.randn(2, 1, 4, *SIDES[dims], **like))
    assert (y[-1] - y[0]).norm() > 0.1
    torch.testing.assert_close(net.inverse(y[-1], z[-1]), (y[0], z[0]), atol=1e-10, rtol=0)


@pytest.mark.parametrize("cls", REVERSIBLE)
@pytest.mark.parametrize("save_memory", [False, True])
def test_inverse_is_differentiable_and_keeps_volume(cls, save_memory):
    net = cls(2, 7, step=0.5, save_memory=save_memory, dtype=F64)
    point = torch.randn(2, 1 if cls is HamiltonianNet else 2, dtype=F64, requires_grad=True)

    def inverse(point):
        return torch.cat(net.inverse(*point))

    assert torch.autograd.gradcheck(inverse, point)
    assert torch.autograd.functional.jacobian(inverse, point).flatten(1).det().item() == pytest.approx(1)


def test_verlet_invariant_oscillates_without_drift():
    k, b = torch.tensor([[2.0, -1, 0], [0.5, 1, 1], [0, -1, 1.5]], dtype=F64), torch.tensor([0.3, -0.2, 0.1])
    y, z = with_matrix(VerletNet, k, 5000, bias=b, step=0.05).phase_space(torch.randn(4, 3, dtype=F64))
    energy = (y @ k + b).cosh().log().sum(-1) + (z @ k.T + b).cosh().log().sum(-1)
    error = energy / energy[0] - 1
    assert 1e-4 < error.abs().max() < 0.1
    assert (error[:1000].mean(0) - error[-1000:].mean(0)).abs().max() < 0.05 * error.abs().max()


@pytest.mark.parametrize("shape", [(6,), (2, 5), (2, 3, 3), (2, 2, 3, 2)])
def test_hamiltonian_is_symplectic(shape):
    net = HamiltonianNet(shape[0], 20, step=0.4, **convolution(len(shape) - 1), dtype=F64)
    n = math.prod(shape)
    jacobian = torch.func.jacrev(net)(torch.randn(shape, dtype=F64)).view(n, n)
    form = torch.kron(torch.tensor([[0.0, 1], [-1, 0]]), torch.eye(n // 2)).double()
    torch.testing.assert_close(jacobian.T @ form @ jacobian, form)
    assert (jacobian - torch.eye(n)).norm() > 0.5
