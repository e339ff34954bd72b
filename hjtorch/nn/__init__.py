"""Hamilton-Jacobi layers and stable residual networks."""

from hjtorch.nn._affine import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from hjtorch.nn._classifier import StableClassifier
from hjtorch.nn._schemes import AntisymmetricNet, EulerNet, HamiltonianNet, LeapfrogNet, VerletNet
from hjtorch.nn._stable import StableNet

__all__ = [
    "AntisymmetricNet",
    "EulerNet",
    "HamiltonianNet",
    "LeapfrogNet",
    "StableClassifier",
    "StableNet",
    "VerletNet",
    "LogSumExpHJ",
    "MaxPlusHJ",
    "ViscousHJ",
]
