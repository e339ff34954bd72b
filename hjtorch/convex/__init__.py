"""Convex functions and sets, as modules that map [..., n] to [...]. A set is where its function is <= 0."""

from hjtorch.convex._function import ConvexFunction
from hjtorch.convex._norms import Norm, SquaredNorm
from hjtorch.convex._sets import Ball, Box, Ellipsoid, Polytope, Union

__all__ = ["Ball", "Box", "ConvexFunction", "Ellipsoid", "Norm", "Polytope", "SquaredNorm", "Union"]
