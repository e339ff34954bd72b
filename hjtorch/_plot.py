"""Drawing a plane through a function of many coordinates."""

from collections.abc import Callable, Sequence
from itertools import chain
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hjtorch._inputs.chunks import map_chunks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

# Chunks leave room for this many numbers a point, since a plain function may have wide temporaries.
_LEAST_WIDTH = 256


def plot(
    function: Callable[..., Tensor],
    point: Tensor | Sequence[float],
    *,
    axes: Sequence[int | str] = (0, 1),
    limits: Any,
    t: float | Tensor | None = None,
    resolution: int = 101,
    ax: "Axes | None" = None,
    colorbar: bool = True,
    **style: Any,
) -> "Axes":
    """Draw a plane through a solution, a layer or a set, with its zero level. Returns the matplotlib axes.

    `function` maps [B, n] to [B], and is called as function(x), or as function(x, t) if there is a time. The
    two coordinates in `axes` run over `limits`, which is (low, high) or one such pair for each, in
    `resolution` steps. The others keep their values in `point`, [n]. One of the axes may be "t".

    Values are drawn by `contourf`, and are blank where they are NaN or infinite. Integers, such as a layer's
    `active`, are drawn by `imshow` as cells with white borders, and get no colour bar. `style` goes to those
    two. Without `ax` the picture is a new pyplot figure. A module gets points in its own dtype and on its
    own device, and any other function in those of `point`.

    >>> from hjtorch import convex
    >>> ball = convex.Ball(torch.zeros(10), 1.0)
    >>> ax = plot(ball, torch.full((10,), 0.2), axes=(3, 7), limits=(-2, 2))
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('x[3]', 'x[7]')
    """
    point = _as_point(point, function)
    axes = _check_axes(axes, len(point), t)
    if not isinstance(resolution, Integral) or resolution < 2:
        raise ValueError(f"resolution must be a whole number of at least 2, got {resolution!r}.")
    ranges = _check_limits(limits)
    across, up = (torch.linspace(*ends, resolution, dtype=torch.float64, device="cpu") for ends in ranges)
    with torch.no_grad():
        values = _on_plane(function, point, {axes[0]: across, axes[1]: up}, t)

    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    if not values.is_floating_point():
        _draw_cells(ax, across, up, values, style)
    elif (filled := _draw_levels(ax, across, up, values.double(), style)) is not None and colorbar:
        ax.figure.colorbar(filled, ax=ax)
    labels = [axis if axis == "t" else f"x[{axis}]" for axis in axes]
    ax.set(xlim=ranges[0], ylim=ranges[1], xlabel=labels[0], ylabel=labels[1])
    if "t" not in axes and torch.isclose(across[-1] - across[0], up[-1] - up[0], atol=0):
        ax.set_aspect("equal")
    return ax


def _as_point(point: Tensor | Sequence[float], function: Callable) -> Tensor:
    """The point [n], in the dtype and on the device in which the function takes it."""
    if not callable(function):
        raise TypeError(f"function must be a function of a tensor, got {type(function).__name__}.")
    owner = getattr(function, "__self__", function)
    tensors = chain(owner.parameters(), owner.buffers()) if isinstance(owner, nn.Module) else ()
    candidates = chain(tensors, [torch.as_tensor(point), torch.empty(0)])
    like = next(tensor for tensor in candidates if tensor.is_floating_point())
    point = torch.as_tensor(point, dtype=like.dtype, device=like.device).detach()
    if point.ndim != 1:
        raise ValueError(
            f"point must have shape [n], got {list(point.shape)}. Pass one point that lies on the plane."
        )
    return point


def _check_axes(axes: Any, dim: int, t: float | Tensor | None) -> list[Any]:
    """The axes, with negative indices counted from the end."""
    given = axes.tolist() if hasattr(axes, "tolist") else axes
    given = list(given) if isinstance(given, Sequence) else []
    found = [k if k == "t" else int(k) % dim for k in given if k == "t" or k in range(-dim, dim)]
    if len(given) != 2 or len(set(found)) != 2:
        raise ValueError(
            f'axes must be two different coordinates from 0 to {dim - 1}, or one of them and "t", got '
            f'{axes!r}. In one dimension pass axes=(0, "t").'
        )
    if "t" in found and t is not None:
        raise ValueError(f't must be None if "t" is one of the axes, got {t}. Give its range in limits.')
    return found


def _check_limits(limits: Any) -> list[list[float]]:
    """The least and the greatest value along each of the two axes."""
    try:
        ranges = torch.as_tensor(limits, dtype=torch.float64, device="cpu").expand(2, 2)
    except (TypeError, ValueError, RuntimeError):
        ranges = torch.zeros(2, 2, device="cpu")
    if not (ranges.isfinite().all() and (ranges[:, 0] < ranges[:, 1]).all()):
        raise ValueError(
            f"limits must be finite (low, high) with low < high, or such a pair for each axis, got {limits}."
        )
    return ranges.tolist()


def _on_plane(
    function: Callable, point: Tensor, ticks: dict[Any, Tensor], t: float | Tensor | None
) -> Tensor:
    """The values on the CPU, with a row for each tick of the second axis. Each call has a single time."""
    coordinates = [axis for axis in ticks if axis != "t"]
    grid = torch.cartesian_prod(*(ticks[axis] for axis in coordinates)).view(-1, len(coordinates))
    grid = grid.to(point.dtype).to(point.device)

    def at_time(t: float | Tensor | None) -> Tensor:
        def at_chunk(varying: Tensor) -> Tensor:
            x = point.repeat(len(varying), 1)
            x[:, coordinates] = varying
            values = function(x) if t is None else function(x, t)
            if not isinstance(values, Tensor) or values.shape not in ((len(x),), (len(x), 1)):
                received = list(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
                raise ValueError(
                    f"function must give a tensor with one number for each point, but gave {received} for "
                    f"{list(x.shape)}. Select one, as in lambda x, t: solution.momentum(x, t)[:, 0]."
                )
            return values.reshape(-1).cpu()

        return map_chunks(at_chunk, grid, width=max(len(point), _LEAST_WIDTH), iterative=True)

    if "t" not in ticks:
        return at_time(t).view(len(ticks[coordinates[0]]), -1).T
    return torch.stack([at_time(time) for time in ticks["t"].tolist()], 1 - list(ticks).index("t"))


def _draw_levels(
    ax: "Axes", across: Tensor, up: Tensor, values: Tensor, style: dict[str, Any]
) -> "ScalarMappable | None":
    """Filled contours and the zero level. Returns the former, unless no value is finite."""
    from matplotlib.colors import TwoSlopeNorm

    finite, filled = values[values.isfinite()], None
    if len(finite):
        defaults: dict[str, Any] = {"levels": 14}
        if finite.min() < 0 < finite.max() and not style.keys() & {"cmap", "colors", "norm", "vmin", "vmax"}:
            defaults |= {"cmap": "RdBu_r", "norm": TwoSlopeNorm(0)}
        filled = ax.contourf(across.numpy(), up.numpy(), values.numpy(), **defaults | style)
    if (values <= 0).any() and (values > 0).any():
        # An infinite value still has a sign, so the zero level passes between it and its neighbours.
        size = float(finite.abs().max()) if finite.any() else 1.0
        signed = values.clamp(-size, size).numpy()
        ax.contour(across.numpy(), up.numpy(), signed, levels=[0], colors="black", linewidths=1.5)
    return filled


def _draw_cells(ax: "Axes", across: Tensor, up: Tensor, labels: Tensor, style: dict[str, Any]) -> None:
    """An image with a colour for each label, which is blank where the label changes."""
    border = torch.zeros_like(labels, dtype=torch.bool)
    border[1:] |= labels[1:] != labels[:-1]
    border[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    right, top = (float(ticks[-1] + (ticks[1] - ticks[0]) / 2) for ticks in (across, up))
    left, bottom = (float(ticks[0] - (ticks[1] - ticks[0]) / 2) for ticks in (across, up))
    image = labels.double().masked_fill(border, torch.nan).numpy()
    defaults: dict[str, Any] = {"cmap": "turbo", "aspect": "auto", "interpolation_stage": "rgba"}
    ax.imshow(image, origin="lower", extent=(left, right, bottom, top), **defaults | style)
