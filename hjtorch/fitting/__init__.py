"""Fitting a layer to samples: convex regression, and the inverse problem of a Hamilton-Jacobi equation.

_fit                `fit`: its options, and the order of the steps below
_arguments          checks of the arrays, with pandas objects read by _tables
_outliers           `robust`, which uses _outlier_clusters and the robust net of _reweighting
_samples            the standard coordinates in which the search works
_cross_validation   neurons="auto", which ends in _averaging if the function is curved
_stages             from few samples to all, and from max-plus to log-sum-exp
_search             the global search, which uses _add_neurons, _remove_neurons and _regroup
_max_plus_descent   local descent for max-plus
_smooth_descent     local descent for log-sum-exp, with the matrix in _gauss_newton
_bounds             bounded least squares, for `slopes`
_assumptions        `enforce_assumptions`
_layer              from the net to the user's layer, which _concave negates and _result holds
"""

from hjtorch.fitting._concave import Concave
from hjtorch.fitting._fit import fit
from hjtorch.fitting._result import Fit

__all__ = ["Concave", "Fit", "fit"]
