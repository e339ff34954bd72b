"""What a backend provides: four reductions over the scores, none of which stores them.

With C clouds, B points, H heads, m neurons, dimension n and N times, the scores are

    s[c, b, h, i] = <p[c, h, i], x[c, b]> - <theta[c, h, i], t[c, b]> - gamma[c, h, i]

    x [C, B, n]     t [C, B, N]     p [C, H, m, n]     theta [C, H, m, N]     gamma [C, H, m]

A backend may rely on the following, and on nothing else:

- `t` and `theta` are both None (a single time is folded into `gamma`), or both tensors.
- Every size is at least 1. Any stride may occur, 0 included; a contiguous `x` or `p` is never copied,
  nor is one that is only expanded over clouds.
- `x` and `p` share a dtype. The others have that dtype or, beside a 16-bit `x`, float32.
- `eps` is a positive float, or a tensor [C] whose entries give NaN where they are not positive.
- The tensors are plain: autograd, `torch.func` and tracing have been dealt with above.

Values have the dtype of `x`, and each gradient the dtype and shape of its input. Results are new and
contiguous. Sums accumulate in float32 or better. Of equal scores the lowest index wins. A neuron whose
score is -inf is ignored; if all are, the value is -inf, the index is 0 and, for log-sum-exp, the point
adds nothing to any gradient. A NaN score makes its point's value NaN, with an index in range.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

Gradients = tuple[Tensor | None, ...]


class Backend(Protocol):
    """A module with these functions. `needs` says which gradients to compute; the rest are None."""

    def max_plus(
        self,
        x: Tensor,
        t: Tensor | None,
        p: Tensor,
        theta: Tensor | None,
        gamma: Tensor,
        indexed: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """The largest score and its int64 index, each [C, B, H]. The index holds only if `indexed`."""

    def max_plus_backward(
        self,
        grad: Tensor,
        index: Tensor,
        x: Tensor,
        t: Tensor | None,
        p: Tensor,
        theta: Tensor | None,
        gamma: Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        """Gradients of x, t, p, theta and gamma, from that of the value, `grad` [C, B, H]."""

    def log_sum_exp(
        self, x: Tensor, t: Tensor | None, p: Tensor, theta: Tensor | None, gamma: Tensor, eps: float | Tensor
    ) -> tuple[Tensor, Tensor]:
        """The value [C, B, H], and a state [C, B, H, 2] that only this backend's backward can read.

        The state is float64 for float64 inputs and float32 otherwise. It holds a shift (the largest score)
        and the sum of exp((s - shift) / eps) apart, since weights rebuilt from the value fail at small eps.
        """

    def log_sum_exp_backward(
        self,
        grad: Tensor,
        state: Tensor,
        x: Tensor,
        t: Tensor | None,
        p: Tensor,
        theta: Tensor | None,
        gamma: Tensor,
        eps: float | Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        """Gradients of x, t, p, theta, gamma and eps."""
