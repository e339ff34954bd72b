"""Hamilton-Jacobi layers, stable ResNets and Hessian-free Newton training for PyTorch."""

from hjtorch import control, convex, functional, nn, optim, pde
from hjtorch._ops.backends import backend_for
from hjtorch._plot import plot
from hjtorch.fitting import fit

__version__ = "0.1.0"

__all__ = ["backend_for", "control", "convex", "fit", "functional", "nn", "optim", "pde", "plot"]
