"""The inverse problem: recovering a layer from samples of a solution."""

from hjtorch.fitting._fit import Fit, fit

__all__ = ["Fit", "fit"]
