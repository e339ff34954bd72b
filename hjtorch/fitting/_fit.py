"""`fit` and its result."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch._precision import full_precision
from hjtorch.fitting import _arguments, _stages
from hjtorch.fitting._arguments import Array, Inputs
from hjtorch.fitting._gauss_newton import softmax
from hjtorch.fitting._max_plus_descent import normal_equations, winners
from hjtorch.fitting._samples import Coordinates, Net, Samples, standardise
from hjtorch.fitting._search import Search
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ

Layer = MaxPlusHJ | LogSumExpHJ | ViscousHJ

_QUIET_SECONDS = 2


@dataclass(frozen=True)
class Fit:
    """The result of `fit`."""

    layer: Layer
    rms_error: float  # of the layer on the samples' values, weighted
    iterations: int  # Gauss-Newton steps, over the whole search
    unidentified: tuple[int, ...]  # neurons that too few samples depend on to determine them
    held_out_errors: dict[int, float]  # the RMS error by number of neurons, where that was chosen


def _check_options(
    neurons: object, eps: object, viscous: bool, enforce_assumptions: bool, times: int
) -> None:
    if neurons != "auto" and (
        isinstance(neurons, bool) or not isinstance(neurons, Integral) or int(neurons) < 1
    ):
        raise ValueError(f'neurons must be an integer of at least 1 or "auto", got {neurons!r}.')
    if not (eps is None or eps == "learn" or (isinstance(eps, Real) and 0 < float(eps) < math.inf)):
        raise ValueError(f'eps must be positive or "learn", got {eps!r}. Leave it out for max-plus.')
    if viscous and (eps is None or times != 1):
        raise ValueError(
            f"viscous=True needs eps and one time for each sample, got eps={eps!r} and {times} times. "
            'Pass t, and eps as a number or "learn".'
        )
    if enforce_assumptions and eps is not None:
        raise ValueError(
            f"enforce_assumptions=True needs a max-plus layer, got eps={eps!r}. Leave eps out, or pass "
            "viscous=True for a smooth layer that solves an equation."
        )


def _check_count(inputs: Inputs, data: Samples, neurons: int | str) -> None:
    width = inputs.columns.shape[1] + 1
    # So few rows cannot tell a repeated column from one that they happen to span.
    each = data.rank if len(data) > width else width
    unknowns = each * (2 if isinstance(neurons, str) else neurons)
    if data.equations < unknowns or (neurons == "auto" and len(data) < 5):
        raise ValueError(
            f"too few samples: neurons={neurons!r} takes {max(unknowns, 5 * (neurons == 'auto'))} numbers to "
            f"determine, at {each} for each neuron, but the {len(data)} samples of positive weight give "
            f"{data.equations}. Add samples or use fewer neurons."
        )


def _unidentified(data: Samples, net: Net) -> Tensor:
    """A mask of the neurons with no more equations than unknowns, or whose samples span too little."""
    per_sample = data.equations / len(data)
    if net.size == 1:
        return net.neurons.new_zeros(1, dtype=torch.bool)
    few = 20 * net.neurons.numel()
    if len(data) > 4 * few and not (undetermined := _unidentified(data[:few], net)).any():
        return undetermined
    if net.eps:
        weights = (softmax(data.z[part] @ net.neurons.T, net.eps) for part in chunks(data.rows, net.size))
        first, second = torch.stack([torch.stack([w.sum(0), w.square().sum(0)]) for w in weights]).sum(0)
        return (per_sample * first.square() <= data.rank * second) | (second < net.loss)
    samples = winners(data, net.neurons)[1].bincount(minlength=net.size)
    rank = torch.linalg.matrix_rank(normal_equations(data, net.neurons)[0], rtol=1e-13, hermitian=True)
    return (per_sample * samples <= data.rank) | (rank < data.rank)


def _dtype(inputs: Inputs, coordinates: Coordinates, data: Samples, net: Net) -> torch.dtype:
    """That of x, unless float32 cannot hold the fit beside a large offset, such as a time stamp's."""
    offset = coordinates.parameters(net.neurons)[2].abs().median() + inputs.values.abs().mean()
    harmless = coordinates.unit * (1e-4 + 0.1 * math.sqrt(net.loss) + 4 * math.sqrt(data.rounding_loss))
    return torch.float64 if offset * torch.finfo(inputs.dtype).eps / 2 > harmless else inputs.dtype


def _layer(inputs: Inputs, coordinates: Coordinates, neurons: Tensor, eps: float, viscous: bool) -> Layer:
    p, theta, gamma = (part.to(inputs.dtype) for part in coordinates.parameters(neurons))
    if viscous:
        return ViscousHJ.from_parameters(p=p, gamma=gamma, eps=eps)
    theta = theta if inputs.times > 1 else theta.sum(1)
    if eps:
        return LogSumExpHJ.from_parameters(p=p, gamma=gamma, theta=theta, eps=eps)
    return MaxPlusHJ.from_parameters(p=p, gamma=gamma, theta=theta)


def _rms_error(inputs: Inputs, layer: Layer) -> float:
    x, t = inputs.columns.to(inputs.dtype).split([inputs.dim, inputs.times], 1)
    errors = layer(x, t.squeeze(1) if inputs.times else 0.0) - inputs.values
    return math.sqrt(inputs.weights @ errors.square() / inputs.weights.sum())


def fit(
    x: Array,
    values: Array,
    neurons: int | Literal["auto"],
    *,
    t: Array | None = None,
    eps: float | Literal["learn"] | None = None,
    weights: Array | None = None,
    gradients: Array | None = None,
    viscous: bool = False,
    enforce_assumptions: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Fit:
    """Find the layer f that minimises sum_b weights_b * (f(x_b, t_b) - values_b)^2.

    Args:
        x: points [N, n], or [N] in one dimension; a tensor or an array. The layer gets its device, and is
            float32 if x is that or narrower and no large offset needs float64.
        values: [N].
        neurons: how many the layer has, or "auto" to choose on a held-out fifth of the samples. Those that
            the data do not need are switched-off copies, and are listed in `unidentified`.
        t: times [N], one number, or [N, times] for a multi-time layer. Without it this is convex regression.
        eps: None for a `MaxPlusHJ`; a number or "learn" for a `LogSumExpHJ`.
        weights: [N], non-negative.
        gradients: samples [N, n] of the gradient in x, to be matched too. They are weighed against the
            values by the noise found in each.
        viscous: fit a `ViscousHJ`, where theta = -|p|^2 / 2.
        enforce_assumptions: return a layer that satisfies (A1)-(A3), and so has no neuron to spare.
        seed: of the search, which leaves torch's own generator alone.
        progress: show a line on stderr once the fit has taken two seconds.

    >>> x = torch.linspace(-2, 2, 200, dtype=torch.float64)
    >>> result = fit(x, torch.maximum(-x, 3 * x - 1), neurons=2)
    >>> result.rms_error < 1e-9, sorted(result.layer.p.flatten().round(decimals=6).tolist())
    (True, [-1.0, 3.0])
    """
    from tqdm.auto import tqdm

    line = "Fitting: {n} steps in {elapsed}{postfix}"
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        full_precision(),
        torch.autocast(_arguments.working_device(x).type, enabled=False),
        tqdm(bar_format=line, delay=_QUIET_SECONDS, leave=False, disable=not progress) as bar,
    ):
        inputs = _arguments.read(x, values, t, weights, gradients)
        eps = eps.item() if isinstance(eps, Tensor) else eps
        _check_options(neurons, eps, viscous, enforce_assumptions, inputs.times)
        random = torch.Generator().manual_seed(int(seed))
        data, coordinates = standardise(inputs, viscous, random)
        _check_count(inputs, data, neurons)
        steps = []

        def report(net: Net) -> None:
            steps.append(net.steps)
            bar.set_postfix_str(
                f"{net.size} neurons, error {coordinates.unit * net.loss**0.5:.3g}", refresh=False
            )
            bar.update(net.steps)

        search = Search(data, random, report, learn_eps=eps == "learn")
        smoothing = None if eps is None else 0.0 if eps == "learn" else float(eps) / coordinates.unit
        start, losses = _stages.choose_size(search, smoothing) if neurons == "auto" else (None, {})
        limit = start.size if start else int(neurons)
        search, net = _stages.solve(search, limit, smoothing, start, patience=4)
        net = _stages.converge(search, net)
        eps = coordinates.unit * net.eps if eps in (None, "learn") else float(eps)
        inputs = inputs._replace(dtype=_dtype(inputs, coordinates, data, net))

        layer: Layer
        if enforce_assumptions:
            from hjtorch.fitting._assumptions import constrain, repair

            constrained = constrain(search.data, coordinates, net.neurons)
            layer = _layer(inputs, coordinates, constrained, eps, viscous)
            layer, kept = repair(layer)  # type: ignore[arg-type]
            undetermined = _unidentified(search.data, net._replace(neurons=constrained[kept]))
        else:
            spares = net.neurons[:1].repeat(0 if start else limit - net.size, 1)
            spares[:, -1] -= 1 + 50 * net.eps
            layer = _layer(inputs, coordinates, torch.cat([net.neurons, spares]), eps, viscous)
            undetermined = torch.nn.functional.pad(
                _unidentified(search.data, net), (0, len(spares)), value=True
            )
        held_out = {size: coordinates.unit * math.sqrt(loss) for size, loss in sorted(losses.items())}
        unidentified = tuple(undetermined.nonzero()[:, 0].tolist())
        error = _rms_error(inputs, layer)
        if inputs.dtype == torch.float32:  # A float64 layer stays on a device that has float64.
            layer = layer.to(inputs.device)
        return Fit(layer, error, sum(steps), unidentified, held_out)
