"""Whether a layer solves a given equation, and whether flows commute: proved, or only sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from hjtorch._inputs.convexity import chords, require_convexity
from hjtorch._inputs.functions import Function, call, require_finite
from hjtorch._inputs.points import describe
from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._assumptions import prune
from hjtorch.pde._chain import chain, for_each
from hjtorch.pde._equation import conjugate, mixtures
from hjtorch.pde._hopf.derivatives import mix
from hjtorch.pde._hopf.one_dimension import lower_hull
from hjtorch.pde._neurons import Neurons, live_neurons, require_max_plus, to_numpy
from hjtorch.pde._solve import Convexity, listed, solve

_SAMPLED_CELLS = 256


@dataclass(frozen=True)
class Verdict:
    """An answer, true when `ok`. It is `proved` by a theorem or a counter-example, or else rests on samples.

    A proof takes a declared convexity on trust, once sampling has found nothing against it.
    """

    ok: bool
    proved: bool
    reason: str

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return f"{'Yes' if self.ok else 'No'} ({'proved' if self.proved else 'sampled'}): {self.reason}"


@torch.no_grad()
def solves(
    layer: MaxPlusHJ, hamiltonian: Function | Sequence[Function], *, convexity: Convexity = "neither"
) -> Verdict:
    """Whether the layer is the viscosity solution of f_t + hamiltonian(grad f) = 0 from its own initial data.

    Without the neurons that never win, it is exactly when (A2) holds, hamiltonian(p_i) = theta_i, and
    `hamiltonian` is nowhere below the layer's own H on the hull of the p_i. The last is sampled, unless
    `convexity` settles it. For a layer with N times, pass a list of N Hamiltonians.

    >>> p = torch.tensor([[-1.0], [1.0]])
    >>> net = MaxPlusHJ.from_parameters(p=p, gamma=torch.zeros(2), theta=torch.full((2,), 0.5))
    >>> print(solves(net, lambda p: p.square().sum(-1) / 2))  # zero residual almost everywhere, yet
    No (proved): at p = (0) the Hamiltonian is 0, below the layer's own 0.5.
    """
    require_max_plus(layer, "layer")
    functions = listed(hamiltonian)
    if len(functions) != (layer.times or 1):
        raise ValueError(
            f"hamiltonian must be one function for each of {layer.times or 1} times, got {len(functions)}."
        )
    if convexity not in ("convex", "concave", "neither"):
        raise ValueError(f'convexity must be "convex", "concave" or "neither", got {convexity!r}.')
    live = layer.p[live_neurons(layer, "layer")].double()
    for function in functions:
        require_convexity(function, convexity, live, "hamiltonian", 'Leave convexity at "neither".', 4096)

    # A multi-time net solves its system if it solves each equation, wherever the other times are held.
    theta = layer.theta.reshape(layer.neurons, -1)
    holds = [0.0] if len(functions) == 1 else [0.0, 0.1, 1.0, 10.0]
    if convexity == "concave":
        every = _at_neurons(*prune(layer), functions)
        if every is None:
            return Verdict(True, True, "theta_i = H(p_i) at every neuron that wins, and H is concave.")
        return every
    for hold in holds:
        for k, function in enumerate(functions):
            gamma = layer.gamma + hold * (theta.sum(1) - theta[:, k])
            verdict = _solves_one(
                MaxPlusHJ.from_parameters(p=layer.p, gamma=gamma, theta=theta[:, k]), function, convexity
            )
            if len(functions) == 1:
                return verdict
            if not verdict:
                return Verdict(False, True, f"for time {k}, with the others at {hold:g}: {verdict.reason}")
    return Verdict(True, False, f"each equation holds with the other times at {', '.join(map(str, holds))}.")


def _allowance(layer: MaxPlusHJ, function: Function, theta: Tensor) -> Tensor:
    """How far a Hamiltonian may be from theta through the rounding of the layer's theta, and of its p."""
    rounding, p = max(32 * torch.finfo(layer.p.dtype).eps, 1e-9), layer.p.double()
    jitter = torch.randn(p.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(p)
    jitter *= rounding * p / 2
    moved = torch.stack([call(function, at, "hamiltonian") for at in (p - jitter, p, p + jitter)]).diff(dim=0)
    return rounding * (theta.abs() + layer.theta.abs().mean()) + moved.abs().nan_to_num(0, 0).mean()


def _at_neurons(layer: MaxPlusHJ, names: Tensor, functions: Sequence[Function]) -> Verdict | None:
    """The verdict against a pruned layer whose theta is not the Hamiltonian's value."""
    p = layer.p.double()
    for function, theta in zip(functions, layer.theta.double().reshape(len(p), -1).T, strict=True):
        values = require_finite(call(function, p, "hamiltonian"), p, "hamiltonian")
        excess = (values - theta).abs() - _allowance(layer, function, theta)
        if excess.max() > 0:
            j = int(excess.argmax())
            reason = f"the Hamiltonian is {values[j]:.9g} at neuron {int(names[j])}"
            return Verdict(False, True, f"{reason}, whose theta is {theta[j]:.9g}.")
    return None


def _solves_one(layer: MaxPlusHJ, function: Function, convexity: str) -> Verdict:
    layer, names = prune(layer)
    neurons = Neurons(layer)
    if len(above := neurons.above_envelope(neurons.inner())):
        reason = (
            f"neuron {int(names[above[0]])} wins only after a delay (A2), as under no Hamiltonian of p alone."
        )
        return Verdict(False, True, reason)
    if (verdict := _at_neurons(layer, names, [function])) is not None:
        return verdict

    cells, complete = _cells(layer, neurons)
    generator, p = torch.Generator().manual_seed(0), layer.p.double()
    draws = max(1, min(2**16, 2**24 // layer.dim) // len(cells))
    for attempt in range(4):
        index = cells.repeat(draws if attempt else 1, 1)
        weights = torch.rand(index.shape, generator=generator, dtype=torch.float64, device="cpu").to(p.device)
        # First each cell's centre, then points ever nearer its faces.
        weights = (weights.log() * (0, 1, 3, 9)[attempt]).softmax(1)
        points, own = mix(p, index, weights), (weights * layer.theta[index]).sum(1)
        values = require_finite(call(function, points, "hamiltonian"), points, "hamiltonian")
        excess = own - values - _allowance(layer, function, own)
        if excess.max() > 0:
            j = int(excess.argmax())
            reason = f"at p = {describe(points[j])} the Hamiltonian is {values[j]:.6g}"
            return Verdict(False, True, f"{reason}, below the layer's own {own[j]:.6g}.")
    if complete and (convexity == "convex" or len(p) == 1):
        return Verdict(
            True, True, "the Hamiltonian is convex and meets the layer's own at every cell's centre."
        )
    return Verdict(
        True, False, f"the Hamiltonian is not below the layer's own at {(3 * draws + 1) * len(cells)} points."
    )


def _cells(layer: MaxPlusHJ, neurons: Neurons) -> tuple[Tensor, bool]:
    """Simplices [C, k] of neurons on which the layer's own H is affine, and whether these are all of them."""
    count, rank = neurons.p.shape
    if count <= rank + 1:
        return torch.arange(count, device=layer.p.device)[None], True
    if rank == 1:
        return torch.as_tensor(neurons.p[:, 0].argsort(), device=layer.p.device).unfold(0, 2, 1), True
    # Small cells are found by looking beside each neuron, and large ones by looking anywhere.
    p = layer.p.double()
    anywhere = chords(p, max(_SAMPLED_CELLS, count))[0]
    beside = p.lerp(anywhere[torch.arange(count) % len(anywhere)].lerp(p.mean(0), 0.1), 1e-2)
    found = mixtures(neurons, to_numpy(torch.cat([anywhere[:_SAMPLED_CELLS], beside])), time=0)
    heaviest = np.take_along_axis(found.neurons, found.weights.argmax(1)[:, None], axis=1)
    cells = np.sort(np.where(found.weights > 0, found.neurons, heaviest)[found.inside], axis=1)
    return torch.as_tensor(np.unique(cells, axis=0), device=layer.p.device), False


@torch.no_grad()
def commute(
    initial: MaxPlusHJ,
    hamiltonians: Sequence[Function],
    *,
    convexity: Convexity | Sequence[Convexity],
    tolerance: float = 1e-6,
) -> Verdict:
    """Whether the flows of these Hamiltonians, from this initial data, give the same result in any order.

    Only then does the multi-time system have a viscosity solution. They do if all are convex or all concave.
    Otherwise each pair is run in both orders, for times from 0.1 to 10, and compared at sampled points.

    >>> absolute = MaxPlusHJ.from_parameters(p=torch.tensor([[-1.0], [1.0]]), gamma=torch.zeros(2))
    >>> pair = [lambda p: 1 - p.abs().sum(-1), lambda p: p.abs().sum(-1) - 1]
    >>> commute(absolute, pair, convexity=["concave", "convex"]).ok
    False
    """
    convexities = for_each(convexity, len(hamiltonians))
    for function, kind in zip(hamiltonians, convexities, strict=True):
        solve(initial, function, convexity=kind, tolerance=tolerance)
    if len(hamiltonians) == 1 or set(convexities) in ({"convex"}, {"concave"}):
        return Verdict(True, True, "Hamiltonians of one convexity add up in Hopf's formula.")

    live = live_neurons(initial, "initial")
    initial = MaxPlusHJ.from_parameters(p=initial.p[live].double(), gamma=initial.gamma[live].double())
    for pair in combinations(range(len(hamiltonians)), 2):
        i, j = sorted(pair, key=lambda k: convexities[k] != "concave")
        if convexities[i] == convexities[j] != "neither":
            continue
        functions, kinds = [hamiltonians[i], hamiltonians[j]], [convexities[i], convexities[j]]
        for s, t in (1.0, 1.0), (0.1, 0.1), (10.0, 10.0), (0.1, 1.0), (1.0, 0.1):
            forwards = chain(initial, functions, [s], convexity=kinds, tolerance=tolerance / 10)
            x = _places(initial, functions, s + t)
            value = forwards(x, s + t)
            if initial.dim == 1:
                other = chain(initial, functions[::-1], [t], convexity=kinds[::-1], tolerance=tolerance / 10)(
                    x, s + t
                )
            else:
                other = _joint_objective(initial, functions, (s, t), x, forwards.momentum(x, s + t))
            difference = (other - value).abs()
            k = int(difference.argmax())
            if difference[k] > tolerance + 1e-12 * value.abs().max():
                reason = (
                    f"the order of flow {i} for {s:g} and flow {j} for {t:g} matters at x = {describe(x[k])}."
                )
                return Verdict(False, initial.dim == 1, reason)
    return Verdict(True, False, "each pair of flows gave the same values in both orders.")


def _places(initial: MaxPlusHJ, functions: Sequence[Function], time: float) -> Tensor:
    """Points at many scales about the kinks of the initial data, where the order of flows shows."""
    p, gamma = initial.p, initial.gamma
    generator = torch.Generator().manual_seed(0)
    count = 1024 if initial.dim == 1 else max(8, min(128, 2**20 // initial.dim))
    noise = torch.randn(2, count, initial.dim + 1, generator=generator, dtype=p.dtype, device="cpu").to(
        p.device
    )
    width = (p - p.mean(0)).norm(dim=1).max().clamp_min(1e-100)
    if initial.dim == 1 and len(hull := lower_hull(p[:, 0], gamma)) > 1:
        x = (gamma[hull].diff() / p[hull, 0].diff())[torch.arange(count) % (len(hull) - 1), None]
    else:
        x = noise[0, :, 1:] * noise[0, :, :1].exp() * (gamma - gamma.mean()).abs().max() / width
    speed = sum(
        (values - values.mean()).abs().max() for values in (call(f, p, "hamiltonian") for f in functions)
    )
    spread = (2 * noise[1, :, :1] - 1).exp() * time * (speed / width).clamp_min(1e-3)
    return x + noise[1, :, 1:] * spread


def _joint_objective(
    initial: MaxPlusHJ, functions: Sequence[Function], times: tuple[float, float], x: Tensor, p: Tensor
) -> Tensor:
    """Hopf's objective for the sum of a concave and a convex Hamiltonian, at momenta p.

    Its maximum is the result of the convex flow and then the concave one. The other order maximises an
    objective that is nowhere smaller, so where that has one maximiser p, the orders agree only if this
    reaches the same value there.
    """
    spent = sum(t * call(function, p, "hamiltonian") for function, t in zip(functions, times, strict=True))
    return (p * x).sum(1) - conjugate(initial, p) - spent
