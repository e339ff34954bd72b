"""Hamilton-Jacobi layers as functions. Neither stores the points x neurons matrix of scores

    s_i = <p_i, x> - t * theta_i - gamma_i

in its value or in any derivative. The shapes are the same for both:

    x [..., n]    t: a number, or a tensor that broadcasts with the leading shape of x
    p [m, n], theta and gamma [m]                  ->  [...]
    p [heads, m, n], theta and gamma [heads, m]    ->  [..., heads]

With several times, theta has one more axis, of length N, and t ends in N. With neither t nor theta there is
no time. For batches of points that each have their own neurons, use `torch.vmap`. One time for each of B
points has shape [B]; a column [B, 1] is refused, as it would broadcast to [B, B].
"""

from typing import Literal, overload

from torch import Tensor

from hjtorch._ops.inputs import check_eps
from hjtorch._ops.layer import evaluate

__all__ = ["log_sum_exp", "max_plus"]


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
