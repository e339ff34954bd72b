"""Whether a layer solves a given equation, and whether that answer is proved or rests on samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hjtorch._inputs.convexity import require_convexity
from hjtorch._inputs.functions import Function, call, require_finite
from hjtorch._inputs.points import describe
from hjtorch._inputs.regions import Hull
from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._assumptions import prune
from hjtorch.pde._equation import mixtures
from hjtorch.pde._hopf.derivatives import mix
from hjtorch.pde._neurons import Neurons, live_neurons, require_max_plus, to_numpy
from hjtorch.pde._solve import Convexity, listed

_SAMPLED_CELLS = 256
# A multi-time layer is tested with the other times held at these multiples of their typical size.
_HELD_TIMES = (0.0, 0.1, 1.0, 10.0)


@dataclass(frozen=True)
class Verdict:
    """An answer, which is true when `ok`.

    It is `proved`, up to rounding, by a theorem or a counter-example; otherwise it rests on samples. A
    theorem that needs a convex or concave Hamiltonian counts only if that follows from the operations that
    the Hamiltonian is made of, and not if a search merely found nothing against it.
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

    Leave out the neurons that never win. The layer is then the solution if and only if (A2) holds,
    hamiltonian(p_i) = theta_i, and `hamiltonian` is nowhere below the layer's own H on the hull of the p_i.
    The last condition is sampled, unless `convexity` settles it. For a layer with N times, pass a list of N.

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
    if layer.p.is_mps:  # That device has no float64.
        layer = MaxPlusHJ.from_parameters(p=layer.p.cpu(), gamma=layer.gamma.cpu(), theta=layer.theta.cpu())
    live = live_neurons(layer, "layer")
    hull, remedy = Hull(layer.p[live].double()), 'Leave convexity at "neither".'
    proofs = [require_convexity(function, convexity, hull, "hamiltonian", remedy) for function in functions]

    if convexity == "concave":
        if (verdict := _at_neurons(*prune(layer), functions)) is not None:
            return verdict
        basis = "H is concave" if all(proofs) else "a search found nothing against H being concave"
        return Verdict(True, all(proofs), f"theta_i = H(p_i) at every neuron that wins, and {basis}.")
    theta = layer.theta.reshape(layer.neurons, -1)
    if len(functions) == 1:
        single = MaxPlusHJ.from_parameters(p=layer.p, gamma=layer.gamma, theta=theta[:, 0])
        return _solves_one(single, functions[0], proved_convex=proofs[0])

    # A multi-time net solves its system if it solves each equation, wherever the other times are held.
    spreads = theta[live].std(0, correction=0)
    typical = (float(layer.gamma[live].std(correction=0) or layer.gamma[live].abs().max()) or 1) / spreads
    typical = typical.where(spreads > 32 * torch.finfo(theta.dtype).eps * theta[live].abs().amax(0), 0)
    for multiple in _HELD_TIMES:
        for k, function in enumerate(functions):
            held = (multiple * typical).index_fill(0, live.new_tensor([k]), 0)
            gamma = layer.gamma + (theta * held).sum(1)
            verdict = _solves_one(
                MaxPlusHJ.from_parameters(p=layer.p, gamma=gamma, theta=theta[:, k]), function
            )
            if not verdict:
                return Verdict(False, True, f"for time {k}, from t = {describe(held)}: {verdict.reason}")
    return Verdict(True, False, f"each equation holds at {len(_HELD_TIMES)} settings of the other times.")


def _allowance(layer: MaxPlusHJ, function: Function, theta: Tensor) -> Tensor:
    """How far the Hamiltonian may be from each neuron's theta [m], through the rounding of theta and p."""
    p, precision = layer.p.double(), 32 * torch.finfo(layer.p.dtype).eps
    # Parameters that came from a fit or a linear program are good to about 1e-9 of their spread.
    blur = precision * p.abs() + 1e-9 * (p - p.median(0).values).abs()
    jitters = Hull(p).normal(2, *p.shape) * blur / 2
    nearby = torch.stack([call(function, p + jitter, "hamiltonian") for jitter in (*jitters, *-jitters)])
    moved = (nearby - call(function, p, "hamiltonian")).abs().nan_to_num(0, 0).amax(0)
    own = moved + precision * theta.abs() + 1e-9 * (theta - theta.median()).abs()
    return own + own.quantile(0.5, interpolation="higher")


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


def _solves_one(layer: MaxPlusHJ, function: Function, proved_convex: bool = False) -> Verdict:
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
    p, allowance = layer.p.double(), _allowance(layer, function, layer.theta.double())
    hull = Hull(p)
    draws = max(1, min(2**16, 2**24 // layer.dim) // len(cells))
    for attempt in range(4):
        index = cells.repeat(draws if attempt else 1, 1)
        # First each cell's centre, then points ever nearer its faces.
        weights = (hull.uniform(*index.shape).log() * (0, 1, 3, 9)[attempt]).softmax(1)
        points, own = mix(p, index, weights), (weights * layer.theta[index]).sum(1)
        values = require_finite(call(function, points, "hamiltonian"), points, "hamiltonian")
        excess = own - values - (weights * allowance[index]).sum(1)
        if excess.max() > 0:
            j = int(excess.argmax())
            reason = f"at p = {describe(points[j])} the Hamiltonian is {values[j]:.6g}"
            return Verdict(False, True, f"{reason}, below the layer's own {own[j]:.6g}.")
    if complete and (proved_convex or len(p) == 1):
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
    anywhere = Hull(p).chords(max(_SAMPLED_CELLS, count))[0]
    beside = p.lerp(anywhere[:count].lerp(p.mean(0), 0.1), 1e-2)
    found = mixtures(neurons, to_numpy(torch.cat([anywhere[:_SAMPLED_CELLS], beside])), time=0)
    heaviest = np.take_along_axis(found.neurons, found.weights.argmax(1)[:, None], axis=1)
    cells = np.sort(np.where(found.weights > 0, found.neurons, heaviest)[found.inside], axis=1)
    return torch.as_tensor(np.unique(cells, axis=0), device=layer.p.device), False
