"""Hamilton-Jacobi layers as functions. None stores the points x neurons matrix of scores

    s_i = <p_i, x> - t * theta_i - gamma_i

in its value or in any derivative. The shapes are the same for `max_plus` and `log_sum_exp`:

    x [..., n]    t: a number, or a tensor that broadcasts with the leading shape of x
    p [m, n], theta and gamma [m]                  ->  [...]
    p [heads, m, n], theta and gamma [heads, m]    ->  [..., heads]

With several times, theta has one more axis, of length N, and t ends in N. With neither t nor theta there is
no time. For batches of points that each have their own neurons, use `torch.vmap`. One time for each of B
points has shape [B]; a column [B, 1] is refused, as it would broadcast to [B, B].
"""

import math
from numbers import Real
from typing import Literal, overload

import torch
from torch import Tensor

from hjtorch._distances import lowest_site, minimum, soft_minimum
from hjtorch._inputs.points import check_floating, flatten_points, in_float64
from hjtorch._ops.inputs import accumulator, check_eps
from hjtorch._ops.layer import evaluate

__all__ = ["lax_oleinik", "log_sum_exp", "max_plus"]


@overload
def max_plus(
    x: Tensor,
    p: Tensor,
    gamma: Tensor,
    *,
    t: float | Tensor | None = None,
    theta: Tensor | None = None,
    return_indices: Literal[False] = False,
) -> Tensor: ...


@overload
def max_plus(
    x: Tensor,
    p: Tensor,
    gamma: Tensor,
    *,
    t: float | Tensor | None = None,
    theta: Tensor | None = None,
    return_indices: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def max_plus(
    x: Tensor,
    p: Tensor,
    gamma: Tensor,
    *,
    t: float | Tensor | None = None,
    theta: Tensor | None = None,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """max_i (<p_i, x> - t * theta_i - gamma_i), and with `return_indices` the winning i.

    x [..., n], p [m, n], and theta and gamma [m] give [...]; the module's docstring has heads and several
    times. Of equal scores the lowest index wins, and it alone gets gradient. gamma_i = inf turns i off.

    >>> import torch
    >>> x, p = torch.tensor([[-2.0], [3.0]]), torch.tensor([[-1.0], [1.0]])
    >>> max_plus(x, p, torch.zeros(2), t=0.5, theta=-torch.ones(2))  # |x| + t
    tensor([2.5000, 3.5000])
    """
    return evaluate("winners" if return_indices else "value", x, p, gamma, t, theta, None)


def log_sum_exp(
    x: Tensor,
    p: Tensor,
    gamma: Tensor,
    *,
    eps: float | Tensor,
    t: float | Tensor | None = None,
    theta: Tensor | None = None,
) -> Tensor:
    """eps * log sum_i exp((<p_i, x> - t * theta_i - gamma_i) / eps), at most eps * log m above `max_plus`.

    x [..., n], p [m, n], and theta and gamma [m] give [...]; the module's docstring has heads and several
    times. `eps` is a positive number, or a tensor with one element that can be learned. A tensor that is not
    positive raises an error on the CPU. On a GPU, under a transform or in a compiled graph it gives NaN.

    >>> import torch
    >>> x, p = torch.tensor([[0.0], [3.0]]), torch.tensor([[0.0], [1.0]])
    >>> log_sum_exp(x, p, torch.zeros(2), eps=1.0)  # softplus
    tensor([0.6931, 3.0486])
    """
    if eps is None:
        check_eps(eps)  # Below, None would mean max-plus.
    return evaluate("value", x, p, gamma, t, theta, eps)


@overload
def lax_oleinik(
    x: Tensor,
    u: Tensor,
    a: Tensor,
    *,
    t: float | Tensor,
    eps: float | Tensor = 0.0,
    return_indices: Literal[False] = False,
) -> Tensor: ...


@overload
def lax_oleinik(
    x: Tensor,
    u: Tensor,
    a: Tensor,
    *,
    t: float | Tensor,
    eps: float | Tensor = 0.0,
    return_indices: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def lax_oleinik(
    x: Tensor,
    u: Tensor,
    a: Tensor,
    *,
    t: float | Tensor,
    eps: float | Tensor = 0.0,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """min_i b_i with b_i = |x - u_i|^2 / (2 t) + a_i; or for eps > 0, -eps log sum_i exp(-b_i / eps).

    x [..., n], the sites u [m, n] and a [m] give [...]. t is positive: a number, or a tensor that broadcasts
    with the leading shape of x. `return_indices` adds the i of the lowest b_i, and a_i = inf turns i off. In
    float32 the result is as accurate as from the differences x - u_i, wherever the points and sites lie.

    >>> import torch
    >>> x, u = torch.tensor([[10_000.0], [10_003.0]]), torch.tensor([[10_001.0], [10_002.5]])
    >>> lax_oleinik(x, u, torch.zeros(2), t=0.5, return_indices=True)  # nearest sites, at squared distances
    (tensor([1.0000, 0.2500]), tensor([0, 1]))
    """
    _check_sites(x, u, a)
    if not (eps.numel() == 1 if isinstance(eps, Tensor) else isinstance(eps, Real) and 0 <= eps < math.inf):
        raise ValueError(
            f"eps must be 0, a positive number or a tensor with one element, but is {eps!r}. Try eps=0.1."
        )
    rule = "t must be positive, got {:.6g}. For plain squared distances pass t=0.5."
    x, t, shape = flatten_points(x, t, u.shape[1], None, lambda t: t > 0, rule)
    dtype = torch.promote_types(torch.promote_types(x.dtype, u.dtype), a.dtype)
    smooth, wide, device = isinstance(eps, Tensor) or eps > 0, accumulator(dtype), x.device
    x, t, u, a = (in_float64(b) if smooth else b if b.dtype is wide else b.to(wide) for b in (x, t, u, a))
    if smooth:
        eps = in_float64(eps).reshape(()) if isinstance(eps, Tensor) else eps
        value = soft_minimum("minimum", x, t, u, a, eps)
        index = lowest_site(x, t, u, a).to(device) if return_indices else value
    else:
        value, index = minimum(x, t, u, a)
    value = value.to(dtype).to(device).reshape(shape)
    return (value, index.reshape(shape)) if return_indices else value


def _check_sites(x: Tensor, u: Tensor, a: Tensor) -> None:
    for name, tensor in ("x", x), ("u", u), ("a", a):
        check_floating(tensor, name)
        if tensor.device != x.device:
            raise ValueError(
                f"{name} must be on the device of x, {x.device}, but is on {tensor.device}. "
                "Move one with .to(device)."
            )
    if u.ndim != 2 or 0 in u.shape:
        raise ValueError(
            f"u must have shape [sites, dim], each at least 1, but has shape {list(u.shape)}. In one "
            "dimension pass u[:, None]; for batches with sites of their own use torch.vmap."
        )
    if a.shape != u.shape[:1]:
        raise ValueError(
            f"a must have shape {list(u.shape[:1])}, one entry for each row of u, but has shape "
            f"{list(a.shape)}. For plain distances pass zeros."
        )
