"""Other ways to compute the layers, each in its best form.

A peer takes x [B, n], p [m, n], gamma [m] and eps (None for max-plus), and returns calls by name. What it
does before returning them is off the clock. A call returns the values [B], or only the winners.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Calls = dict[str, Callable[[], Tensor]]
Peer = Callable[[Tensor, Tensor, Tensor, float | None], Calls]


class Unsuited(Exception):
    """The peer does not serve this problem, or would take far too long."""


def require(condition: bool) -> None:
    if not condition:
        raise Unsuited


def matmul_form(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Tensor:
    if eps is None:
        s = torch.addmm(gamma, x, p.T, beta=-1)
        return s.max(-1).values if s.requires_grad else s.amax(-1)
    return eps * torch.addmm(gamma, x, p.T, beta=-1 / eps, alpha=1 / eps).logsumexp(-1)


def broadcast_form(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Tensor:
    s = (x[:, None] * p).sum(-1) - gamma
    return s.amax(-1) if eps is None else eps * (s / eps).logsumexp(-1)


def with_tf32(calls: Calls, x: Tensor) -> Calls:
    """On a GPU in float32, each call also with products rounded to TF32."""

    def rounded(call: Callable[[], Tensor]) -> Tensor:
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            return call()
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    if not x.is_cuda or x.dtype != torch.float32:
        return calls
    return calls | {f"{name} tf32": partial(rounded, call) for name, call in calls.items()}


def eager(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Calls:
    return with_tf32({"eager": lambda: matmul_form(x, p, gamma, eps)}, x)


def chunked(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Calls:
    rows = max(2**23 // len(p), 1024) if x.is_cuda else max(2**18 // len(p), 128)
    require(rows < len(x))
    return {"chunked": lambda: torch.cat([matmul_form(part, p, gamma, eps) for part in x.split(rows)])}


def compiled(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Calls:
    torch._dynamo.config.recompile_limit = 1000
    calls = with_tf32({"compile": partial(torch.compile(matmul_form, dynamic=False), x, p, gamma, eps)}, x)
    if x.shape[1] <= 16 or len(x) <= 16:
        calls["compile broadcast"] = partial(torch.compile(broadcast_form, dynamic=False), x, p, gamma, eps)
    return calls


def keops(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Calls:
    from pykeops.torch import LazyTensor

    require(x.shape[1] <= 128 and x.dtype == torch.float32)
    s = (LazyTensor(x[:, None]) | LazyTensor(p[None] / (eps or 1))) - LazyTensor(
        gamma[None, :, None] / (eps or 1)
    )
    reduce = (s.max if eps is None else s.logsumexp)(dim=1, call=False)
    return {"keops": lambda: reduce()[:, 0] * eps if eps else reduce()[:, 0]}


def attention(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Calls:
    """Attention returns the log-sum-exp of its scores. One more coordinate carries gamma."""
    require(eps is not None and x.shape[1] <= 1024)
    pad = partial(torch.nn.functional.pad, pad=(0, -(x.shape[1] + 1) % 8 if x.is_cuda else 0))
    query = pad(torch.cat([x, torch.ones_like(x[:, :1])], 1))[None, None]
    key = pad(torch.cat([p, -gamma[:, None]], 1))[None, None]
    if x.is_cuda:
        kernel = partial(
            torch.ops.aten._scaled_dot_product_efficient_attention, query, key, key[..., :8], None, True
        )
    else:
        kernel = partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, query, key, key)
    return {"attention": lambda: eps * kernel(scale=1 / eps)[1][0, 0, : len(x)]}


def faiss(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Calls:
    require(eps is None and x.is_cpu and x.dtype == torch.float32)
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    query, base = torch.cat([x, torch.ones_like(x[:, :1])], 1), torch.cat([p, -gamma[:, None]], 1)
    # One more coordinate gives all neurons the same length, so that the nearest has the largest product.
    squares = base.square().sum(1, keepdim=True)
    lifted = (
        torch.cat([query, torch.zeros_like(x[:, :1])], 1),
        torch.cat([base, (squares.max() - squares).sqrt()], 1),
    )

    def search(query: Tensor, base: Tensor, metric: int, part: int) -> Tensor:
        return torch.from_numpy(faiss.knn(query.numpy(), base.numpy(), 1, metric)[part][:, 0])

    return {
        "faiss": partial(search, query, base, faiss.METRIC_INNER_PRODUCT, 0),
        "faiss L2": partial(search, *lifted, faiss.METRIC_L2, 1),
    }


def flash_sinkhorn(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Calls:
    """Its autotuner compiles for a minute at each shape, so three of its tiles are timed instead."""
    require(x.is_cuda and x.dtype == torch.float32 and x.shape[1] <= 4096 and len(p) <= 2**17)
    from flash_sinkhorn.kernels.c_transform_sqeuclid import c_transform_kernel
    from flash_sinkhorn.kernels.sinkhorn_flashstyle_sqeuclid import flashsinkhorn_lse

    bias = -gamma / eps if eps else gamma

    def call(**options: object) -> Tensor:
        if eps is None:
            return -c_transform_kernel(x, p, bias, cost_scale=0.5, num_stages=3, **options)[0]
        return -flashsinkhorn_lse(x, p, bias, eps, cost_scale=0.5, num_stages=3, **options)

    depth = 16 if x.shape[1] <= 32 else 32
    return {
        f"flash-sinkhorn {rows}x{columns}{' tf32' * tf32}": partial(
            call, allow_tf32=tf32, block_m=rows, block_n=columns, block_k=depth, num_warps=warps
        )
        for tf32 in (False, True)
        for rows, columns, warps in ((128, 128, 8), (128, 64, 4), (64, 64, 4))
    }


def _assignment(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> tuple[str, Tensor]:
    """K-means assignment minimises c - 2 <p, x>, so c = 2 gamma. In float32 it rounds to TF32."""
    require(eps is None and x.is_cuda and 16 <= x.shape[1] <= 4096 and len(p) <= 2**17)
    return " tf32" * (x.dtype == torch.float32), 2 * gamma[None].float()


def flashlib(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Calls:
    suffix, offsets = _assignment(x, p, gamma, eps)
    from flashlib.primitives.kmeans.triton.assign import euclid_assign_triton

    return {"flashlib" + suffix: partial(euclid_assign_triton, x[None], p[None], c_sq=offsets)}


def flash_kmeans(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Calls:
    suffix, offsets = _assignment(x, p, gamma, eps)
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    # It clamps distances at 0, so the points' squares must keep them all positive.
    squares = torch.full(
        (1, len(x)), 2 * math.ceil(matmul_form(x, p, gamma, None).max()) + 8.0, device=x.device
    )
    return {"flash-kmeans" + suffix: partial(euclid_assign_triton, x[None], p[None], squares, c_sq=offsets)}


PEERS: list[Peer] = [
    eager,
    chunked,
    compiled,
    keops,
    attention,
    faiss,
    flash_sinkhorn,
    flashlib,
    flash_kmeans,
]
