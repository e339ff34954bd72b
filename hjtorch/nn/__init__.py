"""Hamilton-Jacobi layers and stable residual networks."""

from hjtorch.nn._affine import LogSumExpHJ, MaxPlusHJ, ViscousHJ

__all__ = ["LogSumExpHJ", "MaxPlusHJ", "ViscousHJ"]
