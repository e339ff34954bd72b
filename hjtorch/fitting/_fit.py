"""`fit`: its options, and the order of its steps."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hjtorch._precision import full_precision
from hjtorch.fitting import _arguments, _layer, _stages
from hjtorch.fitting._arguments import Array, Bound, Inputs
from hjtorch.fitting._assumptions import constrain, repair
from hjtorch.fitting._concave import Concave, ConvexLayer
from hjtorch.fitting._cross_validation import solve_auto
from hjtorch.fitting._outliers import find_outliers
from hjtorch.fitting._result import Fit  # Results that hjtorch 0.1 saved look for the class in this module.
from hjtorch.fitting._samples import Net, Samples, standardise
from hjtorch.fitting._search import Search
from hjtorch.fitting._tables import is_table, layout_of

_QUIET_SECONDS = 2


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
    # With no more rows than columns the rank is low even if no column is redundant, so all are counted.
    each = data.rank if len(data) > width else width
    unknowns = each * (2 if isinstance(neurons, str) else neurons)
    if data.equations < unknowns or (neurons == "auto" and len(data) < 5):
        raise ValueError(
            f"too few samples: neurons={neurons!r} takes {max(unknowns, 5 * (neurons == 'auto'))} numbers to "
            f"determine, at {each} for each neuron, but the {len(data)} samples of positive weight give "
            f"{data.equations}. Add samples or use fewer neurons."
        )


class _Fitted(NamedTuple):
    layer: ConvexLayer
    unidentified: Tensor  # [m], a mask
    held_out_errors: dict[int, float]


def _least_squares(
    inputs: Inputs,
    neurons: int | Literal["auto"],
    eps: float | Literal["learn"] | None,
    viscous: bool,
    enforce_assumptions: bool,
    seed: int,
    report: Callable[[Net, float], None],
) -> _Fitted:
    """The convex layer with the least sum of squares on all of `inputs`."""
    random = torch.Generator().manual_seed(seed)
    data, coordinates, _ = standardise(inputs, viscous, random)
    _check_count(inputs, data, neurons)
    unit = coordinates.unit
    search = Search(data, random, lambda net: report(net, unit), learn_eps=eps == "learn")
    smoothing = None if eps is None else 0.0 if eps == "learn" else float(eps) / unit
    if neurons == "auto":
        search, net, losses = solve_auto(
            search, smoothing, may_average=eps is None and not enforce_assumptions
        )
    else:
        search, net = _stages.solve(search, int(neurons), smoothing, None, patience=4)
        net, losses = _stages.converge(search, net), {}

    eps = unit * net.eps if eps in (None, "learn") else float(eps)
    inputs = inputs._replace(dtype=_layer.layer_dtype(inputs, coordinates, data, net))
    layer: ConvexLayer
    if enforce_assumptions:
        constrained = constrain(search.data, coordinates, net.neurons)
        layer = _layer.build(inputs, coordinates, constrained, eps, viscous)
        layer, kept = repair(layer)  # type: ignore[arg-type]
        unidentified = _layer.unidentified(search.data, net._replace(neurons=constrained[kept]))
    else:
        # The neurons that are not needed are copies of the first, lowered so far that they never count.
        spares = net.neurons[:1].repeat(0 if neurons == "auto" else neurons - net.size, 1)
        spares[:, -1] -= 1 + 50 * net.eps
        layer = _layer.build(inputs, coordinates, torch.cat([net.neurons, spares]), eps, viscous)
        unidentified = _layer.unidentified(search.data, net)
        unidentified = torch.nn.functional.pad(unidentified, (0, len(spares)), value=True)
    return _Fitted(layer, unidentified, {size: unit * math.sqrt(loss) for size, loss in losses.items()})


def fit(
    x: Array,
    values: Array,
    neurons: int | Literal["auto"],
    *,
    t: Array | None = None,
    eps: float | Literal["learn"] | None = None,
    weights: Array | None = None,
    gradients: Array | None = None,
    concave: bool = False,
    slopes: tuple[Bound, Bound] | None = None,
    robust: bool = False,
    viscous: bool = False,
    enforce_assumptions: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Fit:
    """Find the layer f that minimises sum_b weights_b * (f(x_b, t_b) - values_b)^2.

    The samples are tensors, arrays, or pandas frames and series.

    Args:
        x: points [N, n], or [N] in one dimension. The layer is on the device of x. It is float32 if x is
            float32 or narrower, unless a large offset needs float64.
        values: [N].
        neurons: how many the layer has, or "auto" to choose by cross-validation. Neurons that the samples
            do not need never win, and are listed in the result's `unidentified`. On a curved function,
            "auto" gives a max-plus layer that averages several fits, with up to 1,024 neurons.
        t: times [N], one number, or [N, times] for a multi-time layer. Without it this is convex regression.
        eps: None for a `MaxPlusHJ`; a number or "learn" for a `LogSumExpHJ`.
        weights: [N], non-negative. Use 1 / variance.
        gradients: samples [N, n] of the gradient in x, to be matched too. They are weighed against the
            values by the noise found in each.
        concave: fit a concave function. The layer is then a `Concave`, which has the sign of the values.
        slopes: (lower, upper), bounds on each partial derivative in x that hold at every point. Each is None,
            a number, or [n]; for a frame, also a dict by column name. (0, None) gives an increasing fit.
        robust: leave out the samples whose values are gross outliers, and mark them in the result.
        viscous: fit a `ViscousHJ`, where theta = -|p|^2 / 2.
        enforce_assumptions: return a layer that satisfies (A1)-(A3), and so has no spare neuron.
        seed: of the search, which does not use torch's global generator.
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
        x_layout = layout_of("x", x, categories=True) if is_table(x) else None
        t_layout = layout_of("t", t) if is_table(t) else None
        inputs = _arguments.read(x, values, t, weights, gradients, slopes, x_layout)
        eps = eps.item() if isinstance(eps, Tensor) else eps
        _check_options(neurons, eps, viscous, enforce_assumptions, inputs.times)
        used = inputs.weights > 0
        inputs = inputs.select(used).negated() if concave else inputs.select(used)
        inputs = inputs if eps is None else inputs.with_rounding_margin()
        steps = []

        def report(net: Net, unit: float) -> None:
            steps.append(net.steps)
            bar.set_postfix_str(f"{net.size} neurons, error {unit * net.loss**0.5:.3g}", refresh=False)
            bar.update(net.steps)

        outliers = torch.zeros_like(used)
        if robust:
            found = find_outliers(inputs, int(seed), report)
            outliers[used], inputs = found, inputs.select(~found)
        fitted = _least_squares(inputs, neurons, eps, viscous, enforce_assumptions, int(seed), report)

        errors = _layer.errors(inputs, fitted.layer)
        layer = Concave(fitted.layer) if concave else fitted.layer
        if isinstance(x, Tensor) and layer.p.dtype == torch.float32:  # x may be on a device without float64.
            layer, outliers = layer.to(x.device), outliers.to(x.device)
        return Fit(
            layer,
            rms_error=math.sqrt(inputs.weights @ errors.square() / inputs.weights.sum()),
            iterations=sum(steps),
            unidentified=tuple(fitted.unidentified.nonzero()[:, 0].tolist()),
            held_out_errors=fitted.held_out_errors,
            max_error=float(errors.abs().max()),
            outliers=outliers.view(inputs.shape),
            _x_layout=x_layout,
            _t_layout=t_layout,
        )
