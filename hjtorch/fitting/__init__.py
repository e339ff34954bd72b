"""Fitting a layer to samples: convex regression, and the inverse problem of a Hamilton-Jacobi equation.

_fit                `fit`: its options, and the order of the steps below
_arguments          checks of the arrays
_samples            the standard coordinates in which the search works
_stages             from few samples to all, and from max-plus to log-sum-exp
_search             the global search, which uses _add_neurons, _remove_neurons and _regroup
_max_plus_descent   local descent for max-plus
_smooth_descent     local descent for log-sum-exp, with the matrix in _gauss_newton
_assumptions        `enforce_assumptions`
"""

from hjtorch.fitting._fit import Fit, fit

__all__ = ["Fit", "fit"]
