"""A max-plus layer's neurons as points, scaled for linear programming."""

import numpy as np
import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch._inputs.points import in_float64
from hjtorch._unaltered import require_unaltered
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from hjtorch.pde._programs import blocks, minimise, nearest


def require_max_plus(layer: object, name: str) -> None:
    if not isinstance(layer, MaxPlusHJ):
        raise TypeError(
            f"{name} must be a MaxPlusHJ, got {type(layer).__name__}. pde.tangent_planes makes one from a "
            "convex function, and pde.inviscid_limit from a smooth layer."
        )
    require_one_head(layer, name)


def require_one_head(layer: MaxPlusHJ | LogSumExpHJ | ViscousHJ, name: str) -> None:
    if layer.p.ndim != 2:
        raise ValueError(
            f"{name} must have no heads, got p of shape {tuple(layer.p.shape)}. Pass one head at a time, "
            f"as {type(layer).__name__}.from_parameters(p=layer.p[h], gamma=layer.gamma[h], ...)."
        )
    require_unaltered(layer, layer.p, name)


def live_neurons(layer: MaxPlusHJ, name: str) -> Tensor:
    """The indices of the neurons that gamma = +inf has not switched off."""
    live = (layer.gamma != torch.inf).nonzero()[:, 0]
    if len(live) == 0:
        raise ValueError(f"{name} must have a neuron with finite gamma, but every gamma is +inf.")
    # The extremes show NaN and infinity without a copy of p.
    extremes = [layer.p.amin(1), layer.p.amax(1), layer.gamma, layer.theta]
    finite = torch.column_stack(extremes)[live].isfinite().all(1)
    if not finite.all():
        raise ValueError(
            f"{name} must have finite parameters, but neuron {int(live[~finite][0])} holds NaN or infinity. "
            "Remove it, or set its gamma to +inf to switch it off."
        )
    return live


def live_parameters(layer: MaxPlusHJ, name: str) -> tuple[Tensor, Tensor]:
    """The p and gamma of those neurons, in float64."""
    p, gamma, live = layer.p, layer.gamma, live_neurons(layer, name)
    if len(live) < len(p):
        return in_float64(p[live]), in_float64(gamma[live])
    return in_float64(p), in_float64(gamma)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


class Neurons:
    """The live neurons of a layer, with every coordinate centred and scaled to be near 1.

    Scaled values closer than `resolution` count as equal: that is the rounding of the layer's dtype,
    or the accuracy of the linear programs if that is coarser.
    """

    def __init__(self, layer: MaxPlusHJ) -> None:
        require_max_plus(layer, "layer")
        live = live_neurons(layer, "layer")
        self.index = live.cpu().numpy()
        self._rounding = 8 * torch.finfo(torch.promote_types(layer.p.dtype, torch.float32)).eps
        self.resolution = max(self._rounding, 1e-10)
        self.raw_p = to_numpy(layer.p[live])
        self.p, self._centre, self._unit = self._standardise(self.raw_p)
        self._flatten()
        heights = np.column_stack([to_numpy(layer.gamma[live]), to_numpy(layer.theta[live])])
        heights, self._height_units, self._trends = self._level(heights)
        self.gamma, self.theta = heights[:, 0], heights[:, 1:]

    def __len__(self) -> int:
        return len(self.index)

    def _standardise(
        self, values: np.ndarray, heights: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Columns [m, k] less their centres and over their units, with those centres [k] and units [k].

        Medians set both, so that one outlying neuron does not hide the differences between the others.
        """
        centre = np.sort(values, axis=0)[(len(values) - 1) // 2]
        deviations = np.sort(np.abs(values - centre), axis=0)
        middle = ((deviations == 0).sum(0) + len(values) - 1) // 2
        spread = np.take_along_axis(deviations, middle[None], axis=0)[0]
        # If most values nearly coincide, the others must still be within the range of a linear program.
        # Heights at the one greatest value may exceed it: users switch neurons off with gamma = 1e30.
        switched_off = heights & (values - centre > 0.999 * deviations[-1])
        largest = np.where(switched_off, 0, np.abs(values - centre)).max(0)
        spread = np.maximum(spread, (1e-8 if heights else 1e-4) * largest)
        unit = spread + np.abs(centre) * self._rounding / self.resolution
        unit = np.where(unit > 0, unit, 1)
        return (values - centre) / unit, centre, unit

    def _level(self, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Columns of gamma and theta [m, k] standardised, their units [k], and the slopes [r, k] taken out.

        Moving the origin of x adds a linear function of p to gamma, and a moving origin adds one to theta.
        Neither changes which neurons matter, so where it is far larger than the rest it is subtracted.
        """
        scaled, _, units = self._standardise(heights, heights=True)
        if self._rounding == self.resolution:  # The dtype keeps no detail that the subtraction could show.
            return scaled, units, np.zeros((self.p.shape[1], len(units)))
        design = np.column_stack([self.p, np.ones(len(self))])
        trends = np.linalg.lstsq(design, scaled * units, rcond=None)[0]
        rest = scaled * units - design @ trends
        sizes = np.abs(heights).max(0) + np.abs(self.raw_p).max(0) @ np.abs(self._slopes(trends[:-1].T)).T
        finer = np.abs(rest).max(0) + 8 * sizes * self._rounding / self.resolution
        use = finer < 0.1 * units
        units = np.where(use & (finer > 0), finer, units)
        return np.where(use, rest / units, scaled), units, trends[:-1] * use

    def _flatten(self) -> None:
        """Drop the directions in which the p_i differ only by rounding, which a program would fit."""
        self._basis = None
        blur = self.resolution * np.linalg.norm(1 + np.abs(self.p), axis=1, keepdims=True)
        mean = np.average(self.p, axis=0, weights=blur[:, 0] ** -2)
        axes, values, left = np.linalg.svd(((self.p - mean) / blur).T, full_matrices=False)
        wide = (np.abs(left).max(1) * values > 0.25) | (np.arange(len(values)) == 0)
        if wide.sum() < len(mean):
            shrink = len(mean) ** -0.5
            self._basis, self._centre = axes[:, wide], self._centre + mean * self._unit
            self.p, self._unit = (self.p - mean) @ self._basis * shrink, self._unit / shrink

    def scale(self, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Momenta [B, n] in the coordinates of `self.p`, and how far they are from the span of those."""
        scaled = (p - self._centre) / self._unit
        if self._basis is None:
            return scaled, np.zeros(len(p))
        inside = scaled @ self._basis
        off_span = np.linalg.norm(scaled - inside @ self._basis.T, axis=1)
        return inside, off_span / (1 + np.linalg.norm(inside, axis=1))

    def unscale_slopes(self, slopes: np.ndarray, time: int | None) -> np.ndarray:
        """Slopes [B, r] of the scaled gamma, or of the scaled theta for a `time`, in the layer's units."""
        column = 0 if time is None else 1 + time
        return self._slopes(slopes * self._height_units[column] + self._trends[:, column])

    def _slopes(self, slopes: np.ndarray) -> np.ndarray:
        return (slopes if self._basis is None else slopes @ self._basis.T) / self._unit

    def others(self, block: np.ndarray) -> np.ndarray:
        return np.arange(len(self)) != block[:, None]

    def inner(self) -> np.ndarray:
        """The neurons whose p may lie in the hull of the others'; the rest need no linear program.

        After whitening, a point that is farthest along its own direction is a vertex. In high dimensions
        that is nearly every point.
        """
        left, values, right = np.linalg.svd(self.p - self.p.mean(0), full_matrices=False)
        wide = values > 1e-6 * values[0]
        directions = (left[:, wide] / values[wide]) @ right[wide]
        margins = np.empty(len(self))
        every = np.arange(len(self))
        for chunk in chunks(torch.from_numpy(every), len(self), iterative=True):
            block = every[chunk]
            heights = directions[block] @ self.p.T
            rivals = np.where(self.others(block), heights, -np.inf).max(1)
            margins[block] = heights[np.arange(len(block)), block] - rivals
        return np.flatnonzero(margins <= self.resolution * (np.abs(directions) * (1 + np.abs(self.p))).sum(1))

    def above_envelope(self, candidates: np.ndarray) -> np.ndarray:
        """Those of the candidates with gamma > J*(p)."""
        above = np.zeros(len(self), dtype=bool)
        for block in blocks(candidates, len(self), "Checking (A2)"):
            itself = ~self.others(block)
            best = minimise(self.p, self.gamma, self.p[block], np.ones_like(itself), itself)
            # Rounding p moves the envelope by its slope.
            blur = 1 + np.abs(self.gamma[block]) + (np.abs(best.slopes) * (1 + np.abs(self.p[block]))).sum(1)
            above[block] = self.gamma[block] - best.weights @ self.gamma > self.resolution * blur
        return np.flatnonzero(above)

    def reproduced(
        self, candidates: np.ndarray, among: np.ndarray, task: str, *, lower_gamma: bool
    ) -> dict[int, np.ndarray]:
        """The candidates that a mixture of others in the mask `among` matches, each with those neurons.

        A match has the same p, no larger theta, and the same gamma, or no larger with `lower_gamma`.
        """
        points, rays = self.lifted(), self.theta.shape[1] + lower_gamma
        mixtures = {}
        for block in blocks(candidates, len(self), task):
            distance, weights = nearest(points, points[block], self.others(block) & among, rays)
            for row in np.flatnonzero(distance <= self.resolution):
                mixtures[int(block[row])] = np.flatnonzero(weights[row])
        return mixtures

    def lifted(self) -> np.ndarray:
        return np.column_stack([self.p, self.gamma, self.theta])
