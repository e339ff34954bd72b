"""A max-plus layer's neurons as points, scaled for linear programming."""

import numpy as np
import torch
from torch import Tensor

from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._programs import blocks, minimise, nearest


def require_max_plus(layer: object, name: str) -> None:
    if not isinstance(layer, MaxPlusHJ):
        raise TypeError(
            f"{name} must be a MaxPlusHJ, got {type(layer).__name__}. pde.tangent_planes makes one from a "
            "convex function, and pde.inviscid_limit from a smooth layer."
        )
    if layer.p.ndim != 2:
        raise ValueError(
            f"{name} must have no heads, got p of shape {tuple(layer.p.shape)}. Pass one head at a time, "
            "as MaxPlusHJ.from_parameters(p=layer.p[h], gamma=layer.gamma[h], theta=layer.theta[h])."
        )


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


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float64).numpy()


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
        self.gamma, _, self.gamma_unit = self._standardise(to_numpy(layer.gamma[live]))
        self.theta, _, self.theta_unit = self._standardise(to_numpy(layer.theta[live]).reshape(len(live), -1))
        self._flatten()

    def __len__(self) -> int:
        return len(self.index)

    def _standardise(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Medians set the centre and the unit, so that one outlying neuron does not blur the others."""
        centre = np.sort(values, axis=0)[(len(values) - 1) // 2]
        deviations = np.sort(np.abs(values - centre), axis=0)
        middle = ((deviations == 0).sum(0) + len(values) - 1) // 2
        spread = np.take_along_axis(deviations, np.asarray(middle)[None], axis=0)[0]
        spread = np.maximum(spread, 1e-3 * np.minimum(deviations[-1], 1))
        unit = spread + np.abs(centre) * self._rounding / self.resolution
        unit = np.where(unit > 0, unit, 1)
        return (values - centre) / unit, centre, unit

    def _flatten(self) -> None:
        """Drop the directions in which the p_i differ only by rounding: a program would take it for data."""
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

    def unscale_slopes(self, slopes: np.ndarray) -> np.ndarray:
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
        for block in np.array_split(np.arange(len(self)), 1 + len(self) ** 2 // 2**22):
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

    def reproduced(self, candidates: np.ndarray, task: str, *, lower_gamma: bool) -> dict[int, np.ndarray]:
        """The candidates that a mixture of other neurons matches, each with the neurons of that mixture.

        A match has the same p, no larger theta, and the same gamma, or no larger with `lower_gamma`.
        """
        points, rays = self.lifted(), self.theta.shape[1] + lower_gamma
        mixtures = {}
        for block in blocks(candidates, len(self), task):
            distance, weights = nearest(points, points[block], self.others(block), rays)
            for row in np.flatnonzero(distance <= self.resolution):
                mixtures[int(block[row])] = np.flatnonzero(weights[row])
        return mixtures

    def lifted(self) -> np.ndarray:
        return np.column_stack([self.p, self.gamma, self.theta])
