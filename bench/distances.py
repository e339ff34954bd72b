"""Time `lax_oleinik`, and the examples' k-means and Sinkhorn, beside the libraries made for each job.

At 20,000 points POT needs 8 GB of memory.
"""

import argparse
import math
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from bench.measure import RESULTS, Table, time_call
from hjtorch.functional import lax_oleinik, log_sum_exp

# Points, clusters, dimension.
KMEANS_SHAPES = [
    (200_000, 256, 3),
    (100_000, 100, 16),
    (100_000, 10, 32),
    (40_000, 1000, 128),
    (20_000, 100, 784),
]
KMEANS_STEPS = 20
TRANSPORTS = {"3-D": (3, 0.0025), "64-D": (64, 0.01)}  # Dimension and eps.
TOLERANCE = 1e-3


def example(name: str) -> Callable:
    """The function of that name in examples/<name>.py."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    return getattr(import_module(name), name)


def two_sets(count: int, dim: int) -> tuple[Tensor, Tensor]:
    """In 3-D a cube and a Gaussian. Otherwise unit vectors, of which the second set leans to one side."""
    if dim == 3:
        return torch.rand(count, 3) - 0.5, 0.18 * torch.randn(count, 3)
    normalize = torch.nn.functional.normalize
    return normalize(torch.randn(count, dim)), normalize(torch.randn(count, dim) + torch.linspace(0, 1, dim))


def reductions(x: Tensor, u: Tensor, eps: float) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Ways to the least of |x - u_i|^2 / 2, or to their soft minimum."""

    def chunked() -> Tensor:
        parts = (torch.cdist(part, u).square_() for part in x.split(64))
        return torch.cat([-eps * d.div_(-2 * eps).logsumexp(1) if eps else d.amin(1) / 2 for d in parts])

    yield "lax_oleinik", partial(lax_oleinik, x, u, torch.zeros(len(u)), t=1.0, eps=eps)
    if eps:
        yield "log_sum_exp", lambda: x.square().sum(1) / 2 - log_sum_exp(x, u, u.square().sum(1) / 2, eps=eps)
    yield "cdist", chunked
    with suppress(ImportError):
        if x.shape[1] == 3:  # KeOps is made for few dimensions.
            from pykeops.torch import LazyTensor

            d = LazyTensor(x[:, None]).sqdist(LazyTensor(u[None])) / 2
            yield "keops", lambda: (-eps * (d / -eps).logsumexp(1) if eps else d.min(1))[:, 0]
    with suppress(ImportError):
        if not eps:
            import faiss

            yield "faiss", lambda: torch.from_numpy(faiss.knn(x.numpy(), u.numpy(), 1)[0][:, 0] / 2)


def minima(args: argparse.Namespace) -> Iterator[dict]:
    for dim, smoothing in TRANSPORTS.values():
        x, u = two_sets(args.points, dim)
        branches = torch.cdist(x[:200].double(), u.double()).square() / 2
        for eps in 0.0, smoothing:
            expected = -eps * (branches / -eps).logsumexp(1) if eps else branches.amin(1)
            for _, call in reductions(x[:100], u[:100], eps):
                call()  # KeOps compiles here.
            for name, call in reductions(x, u, eps):
                seconds, found = timed(call)
                seconds = time_call(call).median if seconds < 0.2 else seconds
                error = ((found[:200] - expected).norm() / expected.norm()).item()
                yield {"case": f"{dim}-D, eps {eps}", "name": name, "seconds": seconds, "error": error}


def clusterings(x: Tensor, start: Tensor) -> Iterator[tuple[str, Callable]]:
    """Ways to take the same number of Lloyd's steps from the same centres."""
    yield "hjtorch", partial(example("kmeans"), x, start, KMEANS_STEPS)
    with suppress(ImportError):
        from sklearn.cluster import KMeans

        for method in "lloyd", "elkan":
            model = KMeans(len(start), init=start.numpy(), max_iter=KMEANS_STEPS, tol=0, algorithm=method)
            yield f"scikit-learn {method}", lambda model=model: model.fit(x.numpy()).cluster_centers_
    with suppress(ImportError):
        import faiss

        def train() -> object:
            model = faiss.Kmeans(x.shape[1], len(start), niter=KMEANS_STEPS, max_points_per_centroid=len(x))
            model.train(x.numpy(), init_centroids=start.numpy())
            return model.centroids

        yield "faiss", train


def kmeans(args: argparse.Namespace) -> Iterator[dict]:
    """The points are 50 Gaussians that overlap."""
    for points, clusters, dim in [(2000, 10, 4)] if args.quick else KMEANS_SHAPES:
        x = torch.randn(points, dim) + torch.randn(50, dim)[torch.randint(50, (points,))] * 2 / dim**0.25
        for name, call in clusterings(x, x[:clusters]):
            seconds, centres = timed(call)
            seconds = min(seconds, timed(call)[0]) if seconds < 1 else seconds
            inertia = lax_oleinik(x, torch.as_tensor(centres), torch.zeros(clusters), t=0.5).mean().item()
            yield {
                "case": f"{points} x {clusters} x {dim}",
                "name": name,
                "seconds": seconds,
                "inertia": inertia,
            }


def pot(x: Tensor, y: Tensor, eps: float) -> Iterator[Callable[[], Tensor]]:
    """POT's fastest solver, which stores the matrix. Subtracting the least costs lets it stay in float32."""
    import ot

    def solve() -> Tensor:
        cost = torch.addmm(y.square().sum(1) / 2, x, y.T, alpha=-1)
        cost -= cost.amin(1, keepdim=True)
        cost -= (least := cost.amin(0))
        mass, threshold = torch.ones(len(x)) / len(x), TOLERANCE / math.sqrt(len(x))
        log = ot.sinkhorn(mass, mass, cost, eps, numItermax=10**4, stopThr=threshold, log=True)[1]
        return y.square().sum(1) / 2 - least - eps * log["v"].log()

    yield solve


def geomloss(x: Tensor, y: Tensor, eps: float) -> Iterator[Callable[[], Tensor]]:
    """geomloss takes no tolerance, so its annealing is slowed until the result is accurate enough."""
    from geomloss import SamplesLoss

    def solve(x: Tensor, y: Tensor, scaling: float) -> Tensor:
        backend = "multiscale" if x.shape[1] <= 3 else "tensorized"
        loss = SamplesLoss(blur=eps**0.5, scaling=scaling, debias=False, potentials=True, backend=backend)
        return y.square().sum(1) / 2 - loss(x, y)[1].flatten()

    solve(x[:500], y[:500], 0.5)  # KeOps compiles here.
    for k in range(1, 12, 2):
        yield partial(solve, x, y, 1 - 2**-k)


def marginal_error(x: Tensor, y: Tensor, g: Tensor, eps: float) -> float:
    """With the plan's rows balanced, the relative error of its columns' sums, in root mean square."""
    f = log_sum_exp(x, y, g, eps=eps)
    return ((log_sum_exp(y, x, f, eps=eps) - g) / eps).expm1().square().mean().sqrt().item()


def sinkhorn(args: argparse.Namespace) -> Iterator[dict]:
    for case, (dim, eps) in TRANSPORTS.items():
        if not re.search(args.case, case):
            continue
        torch.manual_seed(0)
        x, y = two_sets(args.points, dim)
        own, (_, g) = timed(partial(example("sinkhorn"), x, y, eps, TOLERANCE))
        yield {"case": case, "name": "hjtorch", "seconds": own, "error": marginal_error(x, y, g, eps)}
        for peer in (peer for peer in (pot, geomloss) if re.search(args.peers, peer.__name__)):
            with suppress(ImportError):
                for call in peer(x, y, eps):
                    seconds, g = timed(call, args.patience * own)
                    row = {
                        "case": case,
                        "name": peer.__name__,
                        "seconds": seconds,
                        "over_ours": seconds / own,
                    }
                    if g is None:
                        yield row | {"stopped": True}
                        break
                    yield row | {"error": (error := marginal_error(x, y, g, eps))}
                    if error < 1.1 * TOLERANCE:
                        break


def timed(call: Callable, limit: float = 0) -> tuple:
    """Seconds and the result, which is None if the call was stopped after `limit` seconds."""

    def stop(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    start, result = time.perf_counter(), None
    with suppress(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, limit)
        result = call()
        signal.setitimer(signal.ITIMER_REAL, 0)
    return time.perf_counter() - start, result


def main() -> None:
    suites = {suite.__name__: suite for suite in (minima, kmeans, sinkhorn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=suites, action="append", help="default: all")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the script")
    parser.add_argument("--device", choices=["cpu"], default="cpu")
    parser.add_argument("--points", type=int, help="in each set, for minima and Sinkhorn (default: 20,000)")
    parser.add_argument("--case", default="", help="a regular expression for Sinkhorn's cases")
    parser.add_argument("--peers", default="", help="a regular expression for Sinkhorn's peers")
    parser.add_argument("--patience", type=float, default=10, help="stop those at this multiple of our time")
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()
    args.points = args.points or (600 if args.quick else 20_000)
    warnings.simplefilter("ignore")
    table = Table("distances", folder=args.output)
    for name in args.suite or suites:
        torch.manual_seed(0)
        for row in suites[name](args):
            table.add(suite=name, **row)


if __name__ == "__main__":
    main()
