"""What the theorems say about a layer, and solvers built from layers."""

from hjtorch.pde._assumptions import Assumptions, check, prune
from hjtorch.pde._chain import Chain, chain
from hjtorch.pde._commute import commute
from hjtorch.pde._conservation import EntropySolution, entropy_solution, riemann
from hjtorch.pde._equation import conjugate, hamiltonian
from hjtorch.pde._solve import Solution, solve
from hjtorch.pde._tangent_planes import tangent_planes
from hjtorch.pde._verdicts import Verdict, solves
from hjtorch.pde._viscous import ColeHopfSolution, cole_hopf, inviscid_limit

__all__ = [
    "Assumptions",
    "Chain",
    "ColeHopfSolution",
    "EntropySolution",
    "Solution",
    "Verdict",
    "chain",
    "check",
    "cole_hopf",
    "commute",
    "conjugate",
    "entropy_solution",
    "hamiltonian",
    "inviscid_limit",
    "prune",
    "riemann",
    "solve",
    "solves",
    "tangent_planes",
]
