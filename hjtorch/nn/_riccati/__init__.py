"""The Riccati net of Darbon, Dower and Meng (2023), for optimal control with a min-plus terminal cost.

In the coordinates z = (x - centre, 1), each branch of the value is z^T Q z / 2. Its *form*
Q = [[P, q], [q^T, 2 r]] obeys one matrix Riccati equation in the *time to go*, horizon - t. That equation is
integrated on the CPU in float64. docs/riccati.md describes the method.

net           RiccatiHJ, which integrates in each call
integrated    IntegratedRiccatiHJ, which holds a table and exports
one_state     its route for a single state
source        whether the net that a table came from has changed
queries       what both answer: the value, the momentum, the control, from the lowest branch
table         the forms as piecewise polynomials, for many times at once
paths         optimal paths
stages        the integration from the horizon back to t, with its error control
flows         the map that takes a form over an interval, computed by doubling
problem       the coefficients: their checks, and the Hamiltonian matrix
segments      the search for jumps, kinks and pulses in the coefficients
sampling      calling a user's function of t at many times
polynomials   Chebyshev nodes and interpolation
recompute     a smaller graph for large matrices
"""

from hjtorch.nn._riccati.integrated import IntegratedRiccatiHJ
from hjtorch.nn._riccati.net import RiccatiHJ
from hjtorch.nn._riccati.paths import Trajectory

__all__ = ["IntegratedRiccatiHJ", "RiccatiHJ", "Trajectory"]
