"""What the theorems say about a layer, and solvers built from layers.

Solving an equation
    _solve           `solve` and its result
    _routes          which of the next four methods applies
    _norms           initial data and a Hamiltonian that are both built on norms
    _hopf            polyhedral initial data
    _vertices        a concave Hamiltonian with a few affine pieces
    _bundle          any convex functions, from their values and gradients
    _chain           Hamiltonians that change over time; _commute tests whether their order matters
    _conservation    conservation laws in one dimension
    _viscous         `cole_hopf`, on the lattices of _quadrature or the samples of _sampling
    _tangent_planes  from a convex function to a layer

From a layer to its equation
    _equation        its Hamiltonian and the conjugate of its initial data
    _assumptions     `check` and `prune`
    _verdicts        `solves`
    _programs        the linear programs behind these, on the scaled neurons of _neurons
"""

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
