"""A mixture of Gaussians as the proposal, with annealing (Neal, 2001) where it fits badly."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hjtorch.pde._sampling.cost import Cost, half_square
from hjtorch.pde._sampling.gaussians import Gaussians, inverse, times, transposed
from hjtorch.pde._sampling.normals import random

# Each stage of annealing moves the samples by Hamiltonian Monte Carlo, with this many leapfrog steps.
LEAPFROGS = 4
_LONGEST_STEP, _ACCEPTANCE = 0.4, 0.8


class Mixture(NamedTuple):
    """C Gaussians for each of B points. Each gets equally many samples, which stand for its share."""

    mean: Tensor  # [B, C, n]
    scale: Tensor  # [B, C, n or 1, n]
    inverse: Tensor  # of the scale
    log_share: Tensor  # [B, C]
    log_volume: Tensor  # [B, C]
    steps: Tensor  # [B, C, K], the leapfrog step in each of K stages of annealing

    @classmethod
    def of(cls, gaussians: Gaussians) -> Self:
        mean, scale, log_volume, log_mass, _ = gaussians
        return cls(mean, scale, inverse(scale), log_mass.log_softmax(1), log_volume, mean[..., :0])

    @property
    def components(self) -> int:
        return self.mean.shape[1]

    @property
    def stages(self) -> int:
        return self.steps.shape[2]

    @property
    def centre(self) -> Tensor:
        return self.mean[:, 0]

    def widened(self) -> "Mixture":
        """With half of each share given to a wider copy of its Gaussian, which covers heavier tails."""
        factor = 1 + 1.3 / math.sqrt(self.mean.shape[2])
        growth = self.mean.shape[2] * math.log(factor)
        half = self._replace(log_share=self.log_share - math.log(2))
        wide = half._replace(
            scale=self.scale * factor, inverse=self.inverse / factor, log_volume=self.log_volume + growth
        )
        return Mixture(*(torch.cat(pair, 1) for pair in zip(half, wide, strict=True)))

    def log_density(self, offsets: Tensor) -> Tensor:
        """At offsets [B, M, n], and times (2 pi)^(n / 2): [B, M]."""
        terms = [
            -half_square(times(offsets - self.mean[:, c, None], transposed(self.inverse[:, c])))
            for c in range(self.components)
        ]
        return (torch.stack(terms, 1) + (self.log_share - self.log_volume)[..., None]).logsumexp(1)

    def draw(
        self, cost: Cost, z: Tensor, generator: torch.Generator, tune: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Offsets [B, C, M, n] from normal samples z [M, n], and their log weights [B, C, M].

        The sum of the weights over M estimates the integral. With `tune`, the steps are chosen on the way.
        """
        offsets = self._offsets(z)
        log_weights = -cost(offsets) - self._own_log_density(offsets, z)
        if self.stages:
            offsets, log_weights = self._anneal(cost, z.expand_as(offsets), generator, tune)
        return offsets, log_weights + self.log_share[..., None]

    def _offsets(self, z: Tensor) -> Tensor:
        return times(z, transposed(self.scale)).add_(self.mean[:, :, None])

    def _own_log_density(self, offsets: Tensor, z: Tensor) -> Tensor:
        if self.components == 1:
            return -half_square(z) - self.log_volume[..., None]
        return self.log_density(offsets.flatten(1, 2)).view(offsets.shape[:-1])

    def _anneal(self, cost: Cost, z: Tensor, generator: torch.Generator, tune: bool) -> tuple[Tensor, Tensor]:
        """Carry each Gaussian's samples through its density times (integrand / mixture)^beta, to beta 1."""

        def at(z: Tensor) -> tuple[Tensor, Tensor]:
            """The log of that ratio, and its gradient where the Gaussians do not overlap."""
            offsets = self._offsets(z)
            values, slopes = cost.with_gradient(offsets)
            return -values - self._own_log_density(offsets, z), times(slopes, self.scale).neg_().add_(z)

        betas = [math.sin(math.pi / 2 * k / (self.stages + 1)) ** 2 for k in range(self.stages + 2)]
        log_ratio, force = at(z)
        log_weights, velocity = betas[1] * log_ratio, random(z.shape[2:], generator)
        step = torch.full_like(self.log_share, _LONGEST_STEP)
        for stage, beta in enumerate(betas[1:-1]):
            if tune:
                self.steps[..., stage] = step
            angle = self.steps[..., stage, None, None]
            # The velocity is renewed only in part, so that short trajectories add up to a long one.
            memory = (-LEAPFROGS * angle).exp()
            velocity = memory * velocity + (1 - memory**2).sqrt() * random(z.shape[2:], generator)
            # The motion under the Gaussian alone is a rotation, which is exact.
            cos, sin, kick = angle.cos(), angle.sin(), beta * angle
            new_z, new_velocity = z, torch.addcmul(velocity, kick / 2, force)
            for leapfrog in range(LEAPFROGS):
                new_z, old_z = (cos * new_z).addcmul_(sin, new_velocity), new_z
                new_ratio, new_force = at(new_z)
                new_velocity.mul_(cos).addcmul_(-sin, old_z)
                new_velocity.addcmul_(kick if leapfrog < LEAPFROGS - 1 else kick / 2, new_force)
            gain = beta * (new_ratio - log_ratio) + half_square(z) - half_square(new_z)
            gain += half_square(velocity) - half_square(new_velocity)
            uniform = torch.rand(z.shape[2], generator=generator, dtype=z.dtype, device=z.device)
            accept = uniform.log() < gain
            z, force = new_z.where(accept[..., None], z), new_force.where(accept[..., None], force)
            velocity = new_velocity.where(accept[..., None], -velocity)
            log_ratio = new_ratio.where(accept, log_ratio)
            log_weights += (betas[stage + 2] - beta) * log_ratio
            if tune:
                rate = accept.sum(2) / log_ratio.isfinite().sum(2).clamp_min(1)
                step = (step * (1.5 * (rate - _ACCEPTANCE)).exp()).clamp_max(_LONGEST_STEP)
        return self._offsets(z), log_weights
