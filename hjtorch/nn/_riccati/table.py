"""The forms as piecewise polynomials in the time to go.

Each stage is halved into *pieces* until a polynomial fits exact samples of the forms. On a piece, with s
from 0 to 1 and u = 2 s - 1, the polynomial is c_0 + s (c_1 + c_2 u + c_3 u^2 + ...). So it is exact at s = 0.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from numpy.typing import NDArray
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch.nn._riccati.flows import Flow, Flows, trace_of_square
from hjtorch.nn._riccati.polynomials import even_nodes
from hjtorch.nn._riccati.recompute import recomputed
from hjtorch.nn._riccati.stages import Stage, form_sizes, probe_sizes, with_probe

DEGREE = 14
# A piece is sampled at both ends and at the even times that this many halvings give.
_HALVINGS = 5
_SAMPLES = 2**_HALVINGS + 1
_MOST_NUMBERS = 2**26


class Table(NamedTuple):
    """J pieces, in the order of the time to go. Below the n + 1 rows of a form come those of the control."""

    starts: Tensor  # [J]
    lengths: Tensor  # [J]
    coefficients: Tensor  # [J, DEGREE + 1, m, rows, n + 1]

    def weights(self, to_go: Tensor, *, slopes: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """For times to go [U]: the piece [U], and the weights [U, DEGREE + 1] of its coefficients.

        With `slopes`, the weights that give the derivative in the time to go come third. A time on the edge
        of two pieces belongs to the one nearer the horizon.
        """
        if torch.compiler.is_exporting():  # ONNX has no searchsorted.
            piece = (to_go[:, None] > self.starts[1:]).sum(1)
        else:
            piece = torch.searchsorted(self.starts[1:], to_go.detach().contiguous())
        length = self.lengths[piece][:, None]
        s = (to_go[:, None] - self.starts[piece][:, None]) / length
        s = s + (s.clamp(0, 1) - s).detach()
        powers, factor = torch.ones_like(s), 2 * s - 1
        while powers.shape[1] < DEGREE:
            powers, factor = torch.cat([powers, powers * factor], 1), factor * factor
        powers = powers[:, :DEGREE]
        weights = torch.cat([torch.ones_like(s), s * powers], 1)
        if not slopes:
            return piece, weights, None
        orders = torch.arange(DEGREE, dtype=s.dtype, device=s.device)
        return piece, weights, torch.cat([0 * s, powers + 2 * orders * weights[:, :-1]], 1) / length


def control_rows(gain: Tensor, forms: Tensor) -> Tensor:
    """Forms [..., m, n + 1, n + 1], and below each the rows that take z to the control."""
    return torch.cat([forms, -gain[..., None, :, :] @ forms[..., :-1, :]], -2)


def tabulate(stages: list[Stage], needed: Tensor | None, *, control: bool) -> Table:
    """The pieces that hold the increasing times to go `needed`, or all the pieces."""
    probe = with_probe(stages[0].forms[0]) if stages[-1].forms[-1].requires_grad else None
    parts, numbers = [], 0
    for flows, forms in stages:
        probes = None
        if probe is not None:
            carried = [probe]
            with torch.no_grad():
                for flow in flows.steps(flows.top):
                    carried.append(flow.advance(carried[-1]))
            probe, probes = carried[-1], torch.cat(carried[:-1])[..., -1:, :]
        roots = _Pieces(flows.top, even_nodes(2**flows.top), torch.cat(forms[:-1]), probes)
        for part in _refine(flows, roots, needed, control):
            parts.append(part)
            numbers += part.coefficients.numel()
            if numbers > _MOST_NUMBERS:
                raise ArithmeticError(
                    f"The table of the solution may take {_MOST_NUMBERS >> 17} MB, but needs more. If the "
                    "solution oscillates throughout, shorten the horizon or call the net with fewer times."
                )
    starts, lengths, coefficients = (torch.cat(each) for each in zip(*parts, strict=True))
    order = starts.argsort()
    return Table(starts[order], lengths[order], coefficients[order])


class _Pieces(NamedTuple):
    """J steps of one level of a stage's flows."""

    level: int
    positions: Tensor  # [J]
    forms: Tensor  # [J, m, n + 1, n + 1], at their starts
    probes: Tensor | None  # [J, m, 1, n + 1], where gradients are wanted

    def select(self, index: Tensor | slice) -> "_Pieces":
        probes = None if self.probes is None else self.probes[index]
        return _Pieces(self.level, self.positions[index], self.forms[index], probes)

    def to_go(self, flows: Flows, share: float | Tensor) -> Tensor:
        """The times to go at this share of each piece."""
        return flows.start + flows.step.detach() * (self.positions + share * 2.0**-self.level)


def _refine(flows: Flows, roots: _Pieces, needed: Tensor | None, control: bool) -> Iterator[Table]:
    pending = [roots]
    while pending:
        pieces = pending.pop()
        if needed is not None:
            # The margins keep both neighbours of a time that rounding could put in either.
            starts, ends = pieces.to_go(flows, 0) * (1 - 1e-15), pieces.to_go(flows, 1) * (1 + 1e-15)
            holds = torch.searchsorted(needed, ends, right=True) > torch.searchsorted(needed, starts)
            pieces = pieces.select(holds)
        if not len(pieces.positions):
            continue
        slices = chunks(pieces.forms, 4 * _SAMPLES * pieces.forms[0].numel(), iterative=True)
        if len(slices) > 1:
            pending += [pieces.select(at) for at in slices]
            continue

        steps = _sampling_steps(flows, pieces)
        with torch.no_grad():
            start = pieces.forms if pieces.probes is None else torch.cat([pieces.forms, pieces.probes], -2)
            samples = _sample(start, *steps)
            fits = _fits(flows, pieces, samples, control)
        if fits.any():
            kept = pieces.select(fits)
            gain = _gain(flows, kept) if control else None
            if pieces.probes is None:
                coefficients = _fit(samples[:, fits], gain)
            else:
                size = _SAMPLES * kept.forms.numel()
                coefficients = recomputed(
                    size, _sample_and_fit, kept.forms, gain, *_sampling_steps(flows, kept)
                )
            length = flows.step.detach() * 2.0**-pieces.level
            yield Table(kept.to_go(flows, 0), length.expand(len(coefficients)), coefficients)
        if not fits.all():
            level, positions, forms, probes = pieces.select(~fits)
            middle = flows.at(level + 1, positions).advance(forms)
            if probes is not None:
                probes = torch.cat([probes, samples[_SAMPLES // 2, ~fits, :, -1:]])
            positions = torch.cat([positions, positions + 2.0 ** -(level + 1)])
            pending.append(_Pieces(level + 1, positions, torch.cat([forms, middle]), probes))


def _sampling_steps(flows: Flows, pieces: _Pieces) -> list[Flow]:
    """The flows over each piece, its first half, the first halves of its halves, and so on."""
    steps = [flows.at(pieces.level, pieces.positions)]
    for k in range(_HALVINGS):
        starts = pieces.positions + 2.0**-pieces.level * even_nodes(2**k)[:, None]
        steps.append(flows.at(pieces.level + k + 1, starts.flatten()))
    return steps


def _sample(start: Tensor, whole: Flow, *halves: Flow) -> Tensor:
    """The forms [_SAMPLES, J, ...] across pieces that begin with `start` [J, ...]."""
    samples = start[None]
    for flow in halves:
        middles = flow.advance(samples.flatten(0, 1)).view(samples.shape)
        samples = torch.stack([samples, middles], 1).flatten(0, 1)
    return torch.cat([samples, whole.advance(start)[None]])


def _gain(flows: Flows, pieces: _Pieces) -> Tensor:
    """[_SAMPLES, J, l, n], or [1, l, n] if it is constant."""
    to_go = pieces.to_go(flows, torch.from_numpy(np.linspace(0, 1, _SAMPLES))[:, None])
    gain = flows.interval.gain(to_go.flatten())
    return gain if len(gain) == 1 else gain.unflatten(0, to_go.shape)


def _fit(samples: Tensor, gain: Tensor | None) -> Tensor:
    """The coefficients [J, DEGREE + 1, ...] for samples [_SAMPLES, J, ...]."""
    samples = samples if gain is None else control_rows(gain, samples)
    least_squares, to_powers, _ = map(torch.from_numpy, _fitting_matrices())
    # The product of the two matrices has large entries, so it would round worse than they do in turn.
    terms = to_powers @ (least_squares @ (samples[1:] - samples[:1]).flatten(1))
    return torch.cat([samples[:1], terms.unflatten(1, samples.shape[1:])]).transpose(0, 1)


def _sample_and_fit(start: Tensor, gain: Tensor | None, *steps: Flow) -> Tensor:
    return _fit(_sample(start, *steps), gain)


def _fits(flows: Flows, pieces: _Pieces, samples: Tensor, control: bool) -> Tensor:
    """Whether a polynomial meets the tolerance on each piece, [J]."""
    level, width = pieces.level, samples.shape[-1]
    # Between the samples the error may be some times larger than at them.
    allowed = flows.interval.tolerance / 16 * (form_sizes if pieces.probes is None else probe_sizes)(samples)
    # Steps of different lengths reach the same sample with different rounding, which no polynomial can fit.
    starts = pieces.positions + 2.0**-level * (even_nodes(8)[:, None] + 3 / 32)
    again = flows.at(level + _HALVINGS, starts.flatten()).advance(samples[3::4].flatten(0, 1))
    allowed += 16 * (again.unflatten(0, starts.shape) - samples[4::4]).abs().amax(0)
    changes = (samples[1:] - samples[:1]).flatten(1)
    fits = ~(_residual(changes).view_as(allowed) > allowed).flatten(1).any(1)
    # An oscillation whose period divides the spacing is the same at all samples, but not a shorter step away.
    for finer in range(flows.depth - _HALVINGS, level + _HALVINGS, -3) if fits.any() else ():
        between = flows.at(finer, pieces.positions + 2.0 ** -(level + 1)).advance(samples[_SAMPLES // 2])
        weights = torch.from_numpy(_basis(np.array([0.5 + 2.0 ** (level - finer)])) @ _fitting_matrices()[0])
        error = (between - samples[0]).flatten() - (weights @ changes)[0]
        fits &= ~(error.abs().view_as(allowed) > 4 * allowed).flatten(1).any(1)
    if control and (gain := _gain(flows, pieces)).ndim == 4:
        controls = gain[:, :, None] @ samples[..., : width - 1, :]
        allowed = gain.abs().amax(0)[:, None] @ allowed[..., : width - 1, :]
        error = _residual((controls[1:] - controls[:1]).flatten(1))
        fits &= ~(error.view_as(allowed) > allowed).flatten(1).any(1)

    # An entry that starts from 0 may grow like a power beyond the degree, so that no relative error is ever
    # met. On a piece that is short beside every rate of the problem, the absolute error is rounding.
    if level >= max(flows.depth - _HALVINGS, 12):
        coupling = flows.at(level, pieces.positions).coupling(samples[0])
        fits |= trace_of_square(coupling).abs().amax(1) < 0.25
    # A shorter piece would hold too few floating-point times.
    return fits | (pieces.to_go(flows, 1) < pieces.to_go(flows, 0) * (1 + 2.0**-40))


def _residual(changes: Tensor) -> Tensor:
    """The largest misfit in each column of the samples, less the first sample."""
    return (torch.from_numpy(_fitting_matrices()[2]) @ changes).abs_().amax(0)


def _basis(s: NDArray) -> NDArray:
    return s[:, None] * chebyshev.chebvander(2 * s - 1, DEGREE - 1)


@cache
def _fitting_matrices() -> tuple[NDArray, NDArray, NDArray]:
    """From samples to Chebyshev coefficients, from those to powers, and from samples to residuals."""
    basis = _basis(np.linspace(0, 1, _SAMPLES)[1:])
    least_squares = np.linalg.pinv(basis)
    to_powers = [np.pad(chebyshev.cheb2poly(np.eye(k + 1)[k]), (0, DEGREE - 1 - k)) for k in range(DEGREE)]
    return least_squares, np.stack(to_powers, 1), np.eye(len(basis)) - basis @ least_squares
