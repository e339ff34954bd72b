"""Run every kernel route on this machine's device, forward and backward, and compare it with float64.

On a GPU the first run takes about a minute, most of which goes to compiling the kernels.
"""

import argparse
import time
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32, float64

from hjtorch import backend_for
from hjtorch._ops.backends import cpp
from hjtorch.functional import log_sum_exp, max_plus

# Of the largest magnitude in a result.
TOLERANCE = {float64: 1e-11, float32: 2e-5, float16: 2e-3, bfloat16: 1.6e-2}
SCORES = 2**23  # The float64 reference holds this many at once.


class Route(NamedTuple):
    """A problem whose sizes lead to one route. None of them fills a tile."""

    name: str
    dtype: torch.dtype
    points: int
    neurons: int
    dim: int
    eps: float = 0.3


GPU_ROUTES = [
    Route("fma", float32, 3001, 515, 3),
    Route("fma64", float64, 1001, 131, 5),
    Route("halves", float32, 8195, 8197, 12),
    Route("halves, screened, wide", float32, 4099, 8195, 300),
    Route("tf32", float32, 301, 203, 40),
    Route("tf32, shared coordinates", float32, 35, 37, 9000),
    Route("few", float32, 5, 30001, 24),
    Route("16bit", bfloat16, 1001, 515, 64),
    Route("16bit, wide", float16, 1001, 515, 200),
    Route("double", float64, 301, 203, 40),
]
CPU_ROUTES = [
    *(Route("tiles", dtype, 1001, 131, 5) for dtype in TOLERANCE),
    *(Route("columns", dtype, 3, 5001, 7) for dtype in (float64, float32)),
    *(Route("rows", dtype, 3, 501, 100) for dtype in (float64, float32)),
    *(Route("wide", dtype, 3, 5, 200_003) for dtype in (float64, float32)),
    *(Route("prune", dtype, 20_001, 1001, 1, 0.01) for dtype in (float64, float32)),
    Route("screen", float32, 2001, 4001, 60, 0.01),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=default, help=f"cpu, cuda, cuda:1, ... (default: {default})")


def _operands(route: Route, device: torch.device) -> list[Tensor]:
    """x, t, p, theta and gamma, with scores of order 1, and a gradient for the value."""
    generator = torch.Generator().manual_seed(0)
    points, neurons, dim = route.points, route.neurons, route.dim
    shapes = (points, dim), (points,), (neurons, dim), (neurons,), (neurons,), (points,)
    scales = 1, 0.5, dim**-0.5, 0.5, 0.5, 1
    return [
        (scale * torch.randn(shape, generator=generator)).to(device, route.dtype)
        for shape, scale in zip(shapes, scales, strict=True)
    ]


def _reference(operands: list[Tensor], eps: float | None, index: Tensor | None) -> list[Tensor]:
    """The value and the five gradients in float64. Max-plus's gradients are those of the winners `index`."""
    *inputs, grad = (a.detach().to(a.device if a.is_cuda else "cpu").double() for a in operands)
    x, t, p, theta, gamma = (a.requires_grad_() for a in inputs)
    values = []
    for rows in torch.arange(len(x), device=x.device).split(max(1, SCORES // len(p))):
        scores = x[rows] @ p.T - t[rows, None] * theta - gamma
        if eps is not None:
            value = followed = eps * (scores / eps).logsumexp(1)
        elif index is not None:
            value, followed = scores.amax(1), scores.gather(1, index.to(x.device)[rows, None])[:, 0]
        followed.backward(grad[rows])
        values.append(torch.stack([value, value, followed]).detach())
    return [*torch.cat(values, 1), x.grad, t.grad, p.grad, theta.grad, gamma.grad]  # type: ignore[list-item]


def _errors(route: Route, device: torch.device, eps: float | None) -> tuple[float, float]:
    """The largest relative error among the values, and among the gradients."""
    *inputs, grad = operands = _operands(route, device)
    x, t, p, theta, gamma = inputs
    if eps is None:
        plain = max_plus(x, p, gamma, t=t, theta=theta)
    else:
        plain = log_sum_exp(x, p, gamma, t=t, theta=theta, eps=eps)
    for a in inputs:
        a.requires_grad_()
    if eps is None:
        value, index = max_plus(x, p, gamma, t=t, theta=theta, return_indices=True)
    else:
        value, index = log_sum_exp(x, p, gamma, t=t, theta=theta, eps=eps), None
    found = plain, value.detach(), value.detach(), *torch.autograd.grad(value, inputs, grad)
    expected = _reference(operands, eps, index)
    errors = torch.stack(
        [
            (a.to(b.device).double() - b).abs().max() / b.abs().max()
            for a, b in zip(found, expected, strict=True)
        ]
    )
    return errors[:3].max().item(), errors[3:].max().item()


def run(args: argparse.Namespace) -> int:
    try:
        device = torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {args.device} cannot be used: {error}") from None
    backend = backend_for(torch.empty(0, device=device))
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"The {backend} backend on {hardware}, with torch {torch.__version__}. Errors against float64:\n")
    print(f"{'route':<26}{'dtype':<10}{'max-plus':<10}{'gradients':<11}{'log-sum-exp':<13}{'gradients':<11}")
    routes = GPU_ROUTES if device.type == "cuda" else CPU_ROUTES
    routes = [route for route in routes if not (device.type == "mps" and route.dtype is float64)]
    failures, start = 0, time.perf_counter()
    for route in routes:
        print(f"{route.name:<26}{str(route.dtype).removeprefix('torch.'):<10}", end="", flush=True)
        try:
            with cpp.using(methods=[route.name]) if backend == "cpp" else nullcontext() as settings:
                errors = *_errors(route, device, None), *_errors(route, device, route.eps)
            # A weight's relative error is the error of its score over eps.
            limits = [TOLERANCE[route.dtype]] * 3 + [TOLERANCE[route.dtype] * max(1, 0.1 / route.eps)]
            passed = all(error <= limit for error, limit in zip(errors, limits, strict=True))
            verdict = "{:<10.0e}{:<11.0e}{:<13.0e}{:<11.0e}".format(*errors) + ("ok" if passed else "FAILED")
            if settings is not None and route.name not in settings.methods_used:
                verdict += f" (this processor took {' and '.join(sorted(settings.methods_used))})"
        except Exception as error:  # The other routes still tell where the fault lies.
            passed, verdict = False, f"FAILED: {type(error).__name__}: {error}"
        print(verdict, flush=True)
        failures += not passed
    print(f"\n{len(routes) - failures} of {len(routes)} passed, in {time.perf_counter() - start:.0f} s.")
    return int(failures > 0)
