"""From x' = A x + B u + E d to one matrix for each step, over which u and d are held."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hjtorch._inputs.functions import ConvertTensors
from hjtorch.control._integrate import exp_less_identity, integrate

_LINEAR = (
    "Only linear dynamics x' = A(t) x + B(t) u + E(t) d are supported. Linearise about a reference path, and "
    "cover the error with a disturbance; for non-linear dynamics in a few dimensions, use a grid solver."
)


def coefficient(value: Any, name: str) -> Tensor | Callable:
    """A matrix as a tensor of its own, or as it is if it requires grad. A function of t is kept."""
    if isinstance(value, Tensor):
        return value if value.requires_grad or isinstance(value, nn.Parameter) else value.to_dense().clone()
    if callable(value):
        try:
            inspect.signature(value.forward if isinstance(value, nn.Module) else value).bind(0.0)
        except TypeError:
            raise TypeError(
                f"{name} must be a matrix or a function of t alone, but takes other arguments. {_LINEAR}"
            ) from None
        except ValueError:  # A built-in function has no signature.
            pass
        return value
    try:
        return _as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{name} must be a matrix or a function of t, but is a {type(value).__name__}. {_LINEAR}"
        ) from None


def _as_tensor(value: Any) -> Tensor:
    """A list or an array in float64. A complex array stays complex, so that it is refused and not cut."""
    if isinstance(value, np.ndarray):
        return torch.tensor(value.astype(complex if np.iscomplexobj(value) else float, order="C"))
    return torch.tensor(value, dtype=torch.float64)


class Dynamics:
    """The coefficients A, B and perhaps E, in float64 on the CPU."""

    def __init__(self, coefficients: dict[str, Any], horizon: float, sources: Sequence[Tensor]) -> None:
        """`sources` are the tensors in which the steps will be differentiated."""
        self.coefficients, self.sources = coefficients, sources
        self.varying = not all(isinstance(value, Tensor) for value in coefficients.values())
        self.time = torch.zeros((), dtype=torch.float64, device="cpu")
        self.shapes: dict[str, torch.Size] = {}
        self.shapes = {name: self._matrix(name, horizon).shape for name in coefficients}
        self.dim = self.shapes["A"][0]
        if self.shapes["A"][1] != self.dim:
            raise ValueError(f"A must be square, but has shape {list(self.shapes['A'])}.")
        for name, shape in self.shapes.items():
            if shape[0] != self.dim:
                raise ValueError(
                    f"{name} must have a row for each of the {self.dim} states of A, but has shape "
                    f"{list(shape)}. Put one input in each column."
                )

    def steps(self, times: Sequence[float]) -> Tensor:
        """For each interval, the map from (x, u, d) at its start to x at its end, [N, n, n + k + l].

        All intervals but the first have one length.
        """
        if self.varying:
            changes = integrate(self._generator, times, self.sources)
        else:
            lengths = self.time.new_tensor([times[1] - times[0], times[-1] - times[-2]])
            first, others = exp_less_identity(lengths[:, None, None] * self._generator(0.0))
            changes = torch.cat([first[None], others.expand(len(times) - 2, -1, -1)])
        return changes[:, : self.dim] + torch.eye(self.dim, changes.shape[-1], device="cpu")

    def step(self, start: float, end: float) -> np.ndarray:
        """One such map, without derivatives."""
        if self.varying:
            return self.steps([start, end])[0].numpy()
        generator, identity = self._arrays
        return exp_less_identity((end - start) * generator)[: self.dim] + identity

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        generator = self._generator(0.0).detach().numpy()
        return generator, np.eye(self.dim, len(generator))

    def _matrix(self, name: str, t: float) -> Tensor:
        value, where = self.coefficients[name], ""
        if not isinstance(value, Tensor):
            where = f" at t = {t:.6g}"
            try:
                with ConvertTensors(self.time):
                    value = value(self.time + t)
                    value = value if isinstance(value, Tensor) else _as_tensor(value)
            except (IndexError, RuntimeError, TypeError) as error:
                raise TypeError(
                    f"{name} must map a time, given as a tensor with no axes, to a matrix, but{where} it "
                    f"raised {type(error).__name__}: {error}. {_LINEAR}"
                ) from error
        value = value.to_dense()
        if value.is_complex():
            raise TypeError(f"{name} must be real, but is {value.dtype}.")
        if value.ndim != 2 or value.numel() == 0 or value.shape != self.shapes.get(name, value.shape):
            advice = f"For a single input, pass {name}[:, None]." if name != "A" and value.ndim else ""
            advice = _LINEAR if where else advice or "For a single number a, pass [[a]]."
            raise ValueError(
                f"{name} must be a matrix of one shape, but{where} has shape {list(value.shape)}. {advice}"
            )
        if not value.isfinite().all():
            raise ValueError(f"{name} must be finite, but{where} contains NaN or infinity.")
        return value.cpu().double()

    def _generator(self, t: float) -> Tensor:
        """The rate of (x, u, d), a square matrix."""
        rates = torch.cat([self._matrix(name, t) for name in self.coefficients], 1)
        return pad(rates, (0, 0, 0, rates.shape[1] - self.dim))
