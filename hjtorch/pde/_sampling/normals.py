"""Standard normal samples that are spread more evenly than random ones, in independent replicates."""

import torch
from torch import Tensor

# The error of a result is estimated from how it varies between this many replicates.
REPLICATES = 16
# Sobol's sequence gives at most this many coordinates. In more it is no better than random numbers.
_SOBOL_DIMENSIONS = 256
# From this many dimensions the length of a sample gets a coordinate of the sequence to itself.
_RADIAL_FROM = 16
_STREAMS = ("wells", "fits", "trials", "tails")
_LEVELS = 2**torch.quasirandom.SobolEngine.MAXBIT


class Normals:
    """Samples in the dimension of `like` [..., n], and on its device. They depend on the seed alone."""

    def __init__(self, seed: int, like: Tensor) -> None:
        self.dim, self.device = like.shape[-1], like.device
        generator = torch.Generator().manual_seed(seed)
        self._seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
        columns = min(self.dim + (self.dim >= _RADIAL_FROM), _SOBOL_DIMENSIONS)
        # Each replicate flips its own random choice of the binary digits of the sequence.
        self._flips = torch.randint(_LEVELS, (REPLICATES, 1, columns), generator=generator, device="cpu")
        self._engine = torch.quasirandom.SobolEngine(columns, scramble=True, seed=self._seed)
        self._sequence = self._flips[0, :0]

    def generator(self, stream: int | str) -> torch.Generator:
        """A generator at the start of a named stream, or of that of the final samples from this pair on."""
        index = stream if isinstance(stream, int) else -1 - _STREAMS.index(stream)
        return torch.Generator(self.device).manual_seed((self._seed + index) % 2**32)

    def pairs(self, start: int, stop: int, generator: torch.Generator) -> Tensor:
        """These samples of each replicate, and their negatives: [REPLICATES * 2 * (stop - start), n]."""
        if stop > len(self._sequence):
            more = self._engine.draw(
                max(stop, 2 * len(self._sequence)) - len(self._sequence), dtype=torch.float64
            )
            self._sequence = torch.cat([self._sequence, (more * _LEVELS).long().clamp_max_(_LEVELS - 1)])
        uniform = (self._sequence[start:stop] ^ self._flips).double().add_(0.5).div_(_LEVELS)
        normals = torch.special.ndtri(uniform.to(self.device))
        if self.dim >= _RADIAL_FROM:
            from scipy.special import gammaincinv

            rest = random((REPLICATES, stop - start, self.dim + 1 - uniform.shape[2]), generator)
            normals = torch.cat([normals[..., 1:], rest], 2)
            lengths = torch.from_numpy(2 * gammaincinv(self.dim / 2, uniform[..., :1].numpy())).sqrt()
            normals *= lengths.to(self.device) / normals.norm(dim=2, keepdim=True)
        return torch.cat([normals, -normals], 1).flatten(0, 1)


def random(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Independent standard normal numbers in float64. Drawing them in float32 is several times faster."""
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device).double()
