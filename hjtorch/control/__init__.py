"""Optimal control and reachability for linear systems."""

from hjtorch.control._reach import Bounds, Reach, Trajectory, reach

__all__ = ["Bounds", "Reach", "Trajectory", "reach"]
