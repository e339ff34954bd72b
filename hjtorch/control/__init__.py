"""Optimal control and reachability for linear systems. The convex programs are solved in hjtorch._minimax.

_reach        `reach`, and the public methods of its result
_module       holding the problem and evaluating it; _watch and _variables notice when it changes
_problem      all that is computed once from the module's tensors
_dynamics     one matrix for each step, from the transitions of _integrate
_schedule     the programs for every number of steps that may be left
_feedback     the upper bound of a game, from strategies against the disturbance
_opponent     the lower bound, from disturbances that are fixed in advance
_unbounded    controls from an unbounded set
_derivatives  the derivatives of V
_layer        `as_layer`
"""

from hjtorch.control._reach import Bounds, Reach, Trajectory, reach

__all__ = ["Bounds", "Reach", "Trajectory", "reach"]
