"""What the theorems say about a layer, and solvers built from layers."""

from hjtorch.pde._assumptions import Assumptions, check, prune
from hjtorch.pde._equation import conjugate, hamiltonian

__all__ = ["Assumptions", "check", "conjugate", "hamiltonian", "prune"]
