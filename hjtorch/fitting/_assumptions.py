"""Fitting under (A1)-(A3), so that the net is the viscosity solution of its own equation.

(A2) is the constraint: gamma_i - J*(p_i) = 0, where any net has it non-negative. It is met by sequential
quadratic programming. Once it holds, (A1) and (A3) fail only at neurons that can be removed.
"""

import math

import torch
from torch import Tensor

from hjtorch import pde
from hjtorch.fitting._max_plus_descent import normal_equations, winners
from hjtorch.fitting._samples import Coordinates, Samples, identity
from hjtorch.nn import MaxPlusHJ


def _violations(coordinates: Coordinates, neurons: Tensor) -> tuple[Tensor, Tensor]:
    """gamma - J*(p) [m], and its gradient in the neurons at the k neurons where it is not 0, [k, m, d]."""
    p, _, gamma = coordinates.parameters(neurons)
    layer = MaxPlusHJ.from_parameters(p=p, gamma=gamma)
    cuts = []
    with torch.enable_grad():
        excess = layer.gamma - pde.conjugate(layer, layer.p)
        for i in (excess > 1e-9 * coordinates.unit).nonzero()[:, 0]:
            by_p, by_gamma = torch.autograd.grad(excess[i], (layer.p, layer.gamma), retain_graph=True)
            cuts.append(
                by_p @ coordinates.basis[:, : coordinates.dim].T
                - by_gamma[:, None] * coordinates.basis[:, -1]
            )
    return excess.detach().clamp(min=0), torch.stack(cuts) if cuts else neurons[None][:0]


def _constrained_step(data: Samples, neurons: Tensor, cuts: Tensor, damping: float) -> Tensor:
    """The least-squares neurons for the present cells, within the bounds and with <cut, neurons> <= 0."""
    from scipy.optimize import nnls

    limits = cuts.new_zeros(len(cuts))
    if data.bounds is not None:
        axes = identity(neurons.numel(), neurons).view(-1, *neurons.shape)
        lower, upper = data.bounds.repeat(1, len(neurons))
        cuts, limits = torch.cat([cuts, -axes, axes]), torch.cat([limits, -lower, upper])
        cuts, limits = cuts[limits.isfinite()], limits[limits.isfinite()]
    gram, right = normal_equations(data, neurons)
    root = torch.linalg.cholesky(gram + damping * identity(neurons.shape[1], neurons))
    free = neurons + torch.cholesky_solve(right, root)[..., 0]
    # With u = root^T (neurons - free), this asks for the shortest u in a polyhedron. The dual of that problem
    # is non-negative least squares (Lawson and Hanson's least distance programming).
    normals = torch.linalg.solve_triangular(root, cuts.permute(1, 2, 0), upper=False).flatten(0, 1)
    scale = math.sqrt(len(data))
    system = torch.cat([-normals, ((cuts * free).sum((1, 2)) - limits)[None] / scale]) / normals.norm(dim=0)
    target = identity(len(system), system)[-1]
    multipliers = nnls(system.cpu().numpy(), target.cpu().numpy(), maxiter=100 * len(cuts))[0]
    miss = system @ torch.from_numpy(multipliers).to(system) - target
    u = (-scale * miss[:-1] / miss[-1]).view(*neurons.shape, 1)
    neurons = free + torch.linalg.solve_triangular(root.mT, u, upper=True)[..., 0]
    return neurons if data.bounds is None else neurons.clamp(*data.bounds)


def constrain(data: Samples, coordinates: Coordinates, neurons: Tensor) -> Tensor:
    """The best neurons found that satisfy (A2)."""
    best, least, damping = neurons, math.inf, 1e-6 * len(data) / len(neurons)
    cuts = neurons[None][:0]
    for _ in range(15):
        excess, new = _violations(coordinates, neurons)
        feasible = neurons.clone()
        feasible[:, -1] += excess / coordinates.unit
        loss = float(data.weights @ winners(data, feasible)[0].square()) / len(data)
        done = abs(loss - least) < 1e-4 * loss or loss <= data.rounding_loss
        best, least, damping = (feasible, loss, damping) if loss < least else (best, least, 5 * damping)
        cuts = torch.cat([new, cuts])[: 4 * len(neurons)]
        if done or len(cuts) == 0:
            break
        neurons = _constrained_step(data, neurons, cuts, damping)
    return best


def repair(layer: MaxPlusHJ) -> tuple[MaxPlusHJ, Tensor]:
    """Restore the assumptions after rounding to the layer's dtype. Also gives the indices that are kept."""
    kept = torch.arange(layer.neurons, device=layer.p.device)
    while True:
        layer.gamma.copy_(torch.minimum(layer.gamma, pde.conjugate(layer, layer.p)))
        layer, index = pde.prune(layer)
        kept, report = kept[index], pde.check(layer)
        if report.ok:
            return layer, kept
        stay = torch.arange(layer.neurons, device=kept.device) != max(report.a1 + report.a2 + report.a3)
        layer = MaxPlusHJ.from_parameters(p=layer.p[stay], gamma=layer.gamma[stay], theta=layer.theta[stay])
        kept = kept[stay]
