"""Hessian-free Newton optimisation, for any model."""

from hjtorch.optim._hessian_free import HessianFree
from hjtorch.optim._report import StepReport

__all__ = ["HessianFree", "StepReport"]
