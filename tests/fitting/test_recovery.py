import math

import numpy as np
import pytest
import torch

from hjtorch import fit, nn, pde
from tests.fitting.nets import Truth, paraboloid, rand, randn


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize(("n", "m"), [(1, 6), (2, 16), (5, 12), (16, 8), (32, 4)])
def test_exact_samples_give_the_weights(n, m, timed, device):
    truth = paraboloid(n, m)
    x, t = randn(6000, n), rand(6000) if timed else None
    result = fit(x.to(device), truth(x, t), m, t=t)
    assert type(result.layer) is nn.MaxPlusHJ and result.layer.p.device.type == device.type
    assert truth.error(result.layer, timed) < 1e-7 and result.rms_error < 1e-8
    assert result.unidentified == () and result.iterations > 0
    assert torch.cdist(truth.p, result.layer.p.cpu()).amin(1).max() < 1e-6


@pytest.mark.parametrize("seed", range(6))
def test_every_neuron_with_enough_samples_is_found(seed):
    torch.manual_seed(seed)
    n, m = 1 + seed, 16
    truth, x = Truth(randn(m, n), randn(m), randn(m)), 2 * rand(5000, n) - 1
    result = fit(x, truth(x), m, seed=seed)
    determined = truth.scores(x).argmax(1).bincount(minlength=m) > n + 1
    found = result.layer.p[[i for i in range(m) if i not in result.unidentified]]
    assert len(found) == determined.sum()
    assert torch.cdist(truth.p[determined], found).amin(1).max() < 1e-6


def test_a_rare_neuron_in_many_dimensions():
    truth, x = paraboloid(12, 5), randn(4000, 12)
    lead = truth.scores(x)[:, 0] - truth.scores(x)[:, 1:].amax(1)
    truth.gamma[0] += lead.topk(21).values[-2:].mean()
    assert (truth.scores(x).argmax(1) == 0).sum() == 20
    assert torch.cdist(truth.p, fit(x, truth(x), 5).layer.p).amin(1).max() < 1e-6


@pytest.mark.parametrize("seed", [0, 1])
def test_a_rare_smooth_neuron_in_many_dimensions(seed):
    torch.manual_seed(seed)
    truth, x = paraboloid(12, 5, 0.03), randn(2000, 12)
    truth.p[0] *= 2
    lead = truth.scores(x)[:, 0] - truth.scores(x)[:, 1:].amax(1)
    truth.gamma[0] += lead.topk(21).values[-2:].mean()
    assert torch.cdist(truth.p, fit(x, truth(x), 5, eps=0.03).layer.p).amin(1).max() < 1e-5


def test_a_neuron_with_one_sample_is_reported():
    x = randn(500, 2)
    top = x[:, 0].topk(2).values.mean()
    result = fit(x, torch.maximum(x[:, 1].abs(), 1000 * (x[:, 0] - top)), 3)
    assert result.unidentified == (result.layer.active(x[x[:, 0].argmax()]).item(),)


@pytest.mark.parametrize("neurons", [6, 20])
def test_noise_costs_what_the_unknowns_must(neurons):
    truth, x = paraboloid(3, 6), randn(4000, 3)
    result = fit(x, truth(x) + 0.05 * randn(4000), neurons)
    fresh = randn(4000, 3)
    assert (result.layer(fresh) - truth(fresh)).square().mean().sqrt() < 1.5 * 0.05 * math.sqrt(24 / 4000)
    assert result.rms_error == pytest.approx(0.05, rel=0.05)
    assert (result.layer.neurons, len(result.unidentified)) == (neurons, neurons - 6)


@pytest.mark.parametrize("eps", [0.2, "learn"])
@pytest.mark.parametrize(("n", "m"), [(2, 4), (12, 10)])
def test_log_sum_exp(n, m, eps, device):
    truth, x, t = paraboloid(n, m, 0.2), randn(3000, n), rand(3000)
    result = fit(x.to(device), truth(x, t), m, t=t, eps=eps)
    assert type(result.layer) is nn.LogSumExpHJ and result.layer.eps == pytest.approx(0.2, rel=1e-6)
    assert truth.error(result.layer, timed=True) < 1e-7 and result.unidentified == ()


def test_a_smooth_neuron_that_wins_nowhere_is_found():
    truth, x = paraboloid(3, 4, 0.2), randn(1500, 3)
    truth.p[0] *= 3
    truth.gamma[0] += (truth.scores(x)[:, 0] - truth.scores(x)[:, 1:].amax(1)).max() + 1.0
    assert fit(x, truth(x), 4, eps=0.2).rms_error < 1e-8


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tailed_noise_does_not_make_a_smooth_fit_explode(seed):
    torch.manual_seed(seed)
    truth, x = paraboloid(6, 3, 0.3), randn(400, 6)
    noise = 0.05 * torch.distributions.StudentT(3.0).sample((400,))
    assert truth.error(fit(x, truth(x) + noise, 8, eps="learn").layer) < 0.15


def test_a_learned_eps_vanishes_on_max_plus_data():
    truth, x = paraboloid(2, 4), randn(1000, 2)
    assert truth.error(fit(x, truth(x), 4, eps="learn").layer) < 1e-8


@pytest.mark.parametrize("eps", [0.3, "learn"])
@pytest.mark.parametrize("snapshot", [False, True])
def test_viscous(eps, snapshot, device):
    """The equation gives theta, so samples at one time determine the solution at all."""
    truth = paraboloid(2, 4, 0.3)
    truth = truth._replace(theta=-truth.p.square().sum(1) / 2)
    x, t = 3 * randn(1500, 2) + 1, 0.5 + 0 * rand(1500) if snapshot else rand(1500)
    layer = fit(x.to(device), truth(x, t), 4, t=t, eps=eps, viscous=True).layer
    assert type(layer) is nn.ViscousHJ and truth.error(layer, timed=True) < 1e-7


def test_a_viscous_fit_to_other_data_is_a_minimum():
    truth, x, t = paraboloid(2, 3, 0.3), randn(1000, 2), rand(1000)
    values = truth(x, t) + 0.02 * randn(1000)
    layer = fit(x, values, 3, t=t, eps=0.3, viscous=True).layer
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (layer(x, t) - values).square().mean()
        loss.backward()
        return loss

    assert optimizer.step(closure) < 1.002 * closure()


def test_several_times():
    x, t, p, theta = randn(2000, 2), rand(2000, 3), randn(3, 2), randn(3, 3)
    layer = fit(x, (x @ p.T - t @ theta.T).amax(1), 3, t=t).layer
    assert torch.cdist(theta, layer.theta).amin(1).max() < 1e-6


@pytest.mark.parametrize(("eps", "bound"), [(None, 2.356e-3), ("learn", 2.386e-5)])
def test_no_worse_than_gpfit_on_its_own_problem(eps, bound):
    u = np.logspace(0, math.log10(3), 101)
    assert fit(np.log(u), np.log((u**2 + 3) / (u + 1) ** 2), 3, eps=eps).rms_error <= bound


@pytest.mark.parametrize("eps", [None, 0.3, "learn"])
def test_gradients_stand_in_for_samples(eps, device):
    truth, x = paraboloid(20, 5, 0.3 if eps else 0.0), randn(100, 20)
    with pytest.raises(ValueError, match="too few samples"):
        fit(x, truth(x), 5, eps=eps)
    layer = fit(x.to(device), truth(x), 5, eps=eps, gradients=truth.gradient(x)).layer
    assert truth.error(layer) < 1e-7


@pytest.mark.parametrize("eps", [None, 0.3])
def test_gradients_are_weighed_by_their_noise(eps):
    truth, x = paraboloid(3, 4, eps or 0.0), randn(1000, 3)
    values, gradients = truth(x) + 0.05 * randn(1000), truth.gradient(x)
    alone, good, bad = (
        truth.error(fit(x, values, 4, eps=eps, gradients=samples).layer)
        for samples in (None, gradients + 0.005 * randn(1000, 3), gradients + 3 * randn(1000, 3))
    )
    assert good < 0.7 * alone and bad < 1.3 * alone


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("eps", [None, 0.1])
def test_the_number_of_neurons_is_chosen_on_held_out_samples(noise, eps):
    truth, x = paraboloid(3, 5, eps or 0.0), randn(1500, 3)
    result = fit(x, truth(x) + noise * randn(1500), "auto", eps=eps)
    assert result.layer.neurons == 5 and truth.error(result.layer) < 1e-7 + noise / 2
    assert result.held_out_errors[5] < result.held_out_errors[2]


def test_the_hamiltonian_is_recovered_under_the_assumptions(device):
    """A Riemann problem, where (A2) holds with no margin, so that noise breaks it."""
    p = torch.linspace(-1, 1, 7, dtype=torch.float64)[:, None]
    truth = Truth(p, p[:, 0].square(), torch.zeros(7))
    x, t = 2 * randn(3000, 1), 2 * rand(3000)
    values = truth(x, t) + 0.01 * randn(3000)
    free = fit(x, values, 7, t=t)
    bound = fit(x.to(device), values, 7, t=t, enforce_assumptions=True)
    assert not pde.check(free.layer).ok and pde.check(bound.layer).ok
    assert bound.rms_error < 1.01 * free.rms_error
    inner = p[1:-1].to(device)
    assert (pde.hamiltonian(bound.layer, inner).cpu() - truth.theta[1:-1]).abs().max() < 0.03


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(3))
def test_the_assumptions_are_enforced_on_data_that_break_them(seed, dtype):
    torch.manual_seed(seed)
    truth, x, t = Truth(randn(10, 2), 2 * randn(10), randn(10)), randn(1500, 2), 2 * rand(1500)
    result = fit(x.to(dtype), truth(x, t), 10, t=t, enforce_assumptions=True)
    assert pde.check(result.layer).ok
    # Lowering each gamma of the truth to the envelope is one way to meet (A2).
    layer = nn.MaxPlusHJ.from_parameters(p=truth.p, gamma=truth.gamma, theta=truth.theta)
    lowered = truth._replace(gamma=pde.conjugate(layer, truth.p))
    assert result.rms_error <= (lowered(x, t) - truth(x, t)).square().mean().sqrt() + 1e-5
