"""Hamilton-Jacobi layers and stable residual networks."""

from hjtorch.nn._affine import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from hjtorch.nn._classifier import StableClassifier
from hjtorch.nn._lax_oleinik import ConcaveLaxOleinikHJ, LaxOleinikHJ
from hjtorch.nn._riccati import IntegratedRiccatiHJ, RiccatiHJ
from hjtorch.nn._schemes import AntisymmetricNet, EulerNet, HamiltonianNet, LeapfrogNet, VerletNet
from hjtorch.nn._stable import StableNet

__all__ = [
    "AntisymmetricNet",
    "ConcaveLaxOleinikHJ",
    "EulerNet",
    "HamiltonianNet",
    "LaxOleinikHJ",
    "LeapfrogNet",
    "LogSumExpHJ",
    "MaxPlusHJ",
    "RiccatiHJ",
    "IntegratedRiccatiHJ",
    "StableClassifier",
    "StableNet",
    "VerletNet",
    "ViscousHJ",
]
