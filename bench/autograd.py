"""What the layers cost around their kernels: call overhead, and the time and memory of higher derivatives.

python -m bench.autograd [--quick] [--device cuda] [--only latency|derivatives|shapes|memory]
"""

import argparse
import statistics
from functools import partial

import torch

import hjtorch
from bench.layers import QUICK_SHAPES, SHAPES, ours
from bench.measure import Table, peak_megabytes, time_call
from bench.peers import matmul_form
from hjtorch.functional import log_sum_exp, max_plus
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ

EPS = 0.1
MODULE_SHAPES = [(256, 64, 4), (4096, 256, 2), (8192, 1024, 16), (2048, 1024, 256)]
LAYERS = {"max_plus": MaxPlusHJ, "log_sum_exp": partial(LogSumExpHJ, eps=EPS)}


class Eager:
    """The expression that a user would write, on the same parameters held as plain attributes."""

    def __init__(self, layer):
        self.p, self.theta, self.gamma, self.eps = layer.p, layer.theta, layer.gamma, layer.eps

    def scores(self, x, t):
        if self.p.ndim == 3:
            return (x @ self.p.flatten(0, 1).T).unflatten(-1, self.gamma.shape) - t * self.theta - self.gamma
        return x @ self.p.T - t * self.theta - self.gamma

    def __call__(self, x, t):
        s = self.scores(x, t)
        return self.eps * (s / self.eps).logsumexp(-1) if self.eps else s.max(-1).values

    def momentum(self, x, t):
        s = self.scores(x, t)
        return (s / self.eps).softmax(-1) @ self.p if self.eps else self.p[s.argmax(-1)]

    def time_derivative(self, x, t):
        s = self.scores(x, t)
        return -((s / self.eps).softmax(-1) @ self.theta if self.eps else self.theta[s.argmax(-1)])

    def active(self, x, t):
        return self.scores(x, t).argmax(-1)

    def laplacian(self, x, t):
        """From distances to the mean. The shorter E|p|^2 - |E p|^2 loses its digits to cancellation."""
        w = (self.scores(x, t) / self.eps).softmax(-1)
        distances = torch.cdist(w @ self.p, self.p, compute_mode="donot_use_mm_for_euclid_dist")
        return (w * distances.square()).sum(-1) / self.eps


def value(f, x):
    with torch.no_grad():
        return [f(x, 0.5)]


def gradient(f, x):
    return torch.autograd.grad(f(x, 0.5).square().mean(), [f.p, f.theta, f.gamma])


def hessian_product(f, x):
    """Value, gradient and a Hessian-vector product, in x and every parameter."""
    inputs = [x.detach().requires_grad_(), f.p, f.theta, f.gamma]
    grads = torch.autograd.grad(f(inputs[0], 0.5).square().mean(), inputs, create_graph=True)
    return torch.autograd.grad(grads, inputs, [a.detach() for a in inputs])


def forward_mode(f, x):
    with torch.no_grad():
        return torch.func.jvp(lambda x: f(x, 0.5), (x,), (x,))


def momentum_loss(f, x):
    return torch.autograd.grad(f.momentum(x, 0.5).square().mean(), f.p)


def laplacian(f, x):
    with torch.no_grad():
        return [f.laplacian(x, 0.5)]


def compare(table, job, op, shape, device, budget):
    points, neurons, dim = shape
    torch.manual_seed(0)
    layer = LAYERS[op](dim, neurons, device=device)
    x = torch.randn(points, dim, device=device).squeeze(0)
    add_row(table, job.__name__, op, shape, [partial(job, f, x) for f in (layer, Eager(layer))], x, budget)


def on_normal_inputs(table, op, shape, device, budget, eps):
    """The functions on the inputs of bench.layers: the gradient in all three, and then a product as well."""
    torch.manual_seed(0)
    (points, neurons, dim), eps = shape, eps if op == "log_sum_exp" else None
    sizes = (points, dim), (neurons, dim), (neurons,)
    leaves = [torch.randn(size, device=device, requires_grad=True) for size in sizes]
    direction = [torch.randn_like(a) for a in leaves]

    def job(f, second):
        grads = torch.autograd.grad(f(*leaves, eps).square().mean(), leaves, create_graph=second)
        return torch.autograd.grad(grads, leaves, direction) if second else grads

    for name, second in ("normal gradient", False), ("normal hessian_product", True):
        add_row(
            table, name, op, shape, [partial(job, f, second) for f in (ours, matmul_form)], leaves[0], budget
        )


def add_row(table, job, op, shape, calls, x, budget):
    """`calls` are ours and eager torch's."""
    error = max(((a - b).norm() / b.norm()).item() for a, b in zip(*(call() for call in calls), strict=True))
    times = [time_call(call, x.device, budget).median for call in calls]
    row = {"job": job, "op": op} | dict(zip(("points", "neurons", "dim"), shape, strict=True))
    row |= {"us": times[0] * 1e6, "eager_us": times[1] * 1e6, "speedup": times[1] / times[0]}
    table.add(**row, error=error, backend=hjtorch.backend_for(x))


def host_time(table, op, device, budget):
    """Forward and backward on one point, so that the time is all Python's and autograd's."""
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((1, 8), (64, 8), (64,))]
    grad = torch.ones(1, device=device)

    def eager(x, p, gamma):
        s = torch.addmm(gamma, x, p.T, beta=-1)
        return s.max(-1).values if op == "max_plus" else s.logsumexp(-1)

    own = max_plus if op == "max_plus" else partial(log_sum_exp, eps=1.0)
    calls = [lambda f=f: torch.autograd.grad(f(*leaves), leaves, grad) for f in (own, eager)]
    us, eager_us = (1e6 * time_call(call, device, budget).median for call in calls)
    table.add(
        job="host_time", op=op, points=1, neurons=64, dim=8, us=us, eager_us=eager_us, speedup=eager_us / us
    )


def memory(op, shape, device):
    """Megabytes beyond the inputs, once the code paths are loaded."""
    points, neurons, dim = shape
    layer, x = LAYERS[op](dim, neurons, device=device), torch.randn(points, dim, device=device)
    hessian_product(layer, x[:100])
    return peak_megabytes(partial(hessian_product, layer, x), device)


def summarise(rows):
    groups = {}
    for row in rows:
        if row["job"].startswith("normal") or (row["points"], row["neurons"], row["dim"]) in MODULE_SHAPES:
            groups.setdefault((row["op"], row["job"]), []).append(row)
    for (op, job), group in groups.items():
        mean = statistics.geometric_mean(row["speedup"] for row in group)
        least = min((row["speedup"] for row in group if row["eager_us"] >= 1000), default=float("nan"))
        print(f"{op} {job}: geometric mean {mean:.2f}x; least {least:.2f}x where eager takes 1 ms or more")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="small shapes and short timings")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", choices=["latency", "derivatives", "shapes", "memory"])
    parser.add_argument("--op", choices=LAYERS)
    parser.add_argument("--eps", type=float, default=1.0, help="for the shapes of bench.layers")
    options = parser.parse_args()
    table, budget = Table("autograd", options.device), 0.02 if options.quick else 0.1

    for op in [options.op] if options.op else LAYERS:
        if options.only in (None, "memory"):
            shape = (2000, 500, 16) if options.quick else (50_000, 8000, 16)
            megabytes = memory(op, shape, options.device)
            table.add(job="memory", op=op, points=shape[0], neurons=shape[1], dim=shape[2], mb=megabytes)
        if options.only in (None, "latency"):
            host_time(table, op, options.device, budget)
            for job, shape in (value, (1, 16, 2)), (value, (1, 64, 8)), (gradient, (64, 32, 4)):
                compare(table, job, op, shape, options.device, budget)
        if options.only in (None, "derivatives"):
            for shape in MODULE_SHAPES[: 1 if options.quick else None]:
                for job in gradient, hessian_product, forward_mode, momentum_loss, laplacian:
                    if job is not laplacian or op == "log_sum_exp":
                        compare(table, job, op, shape, options.device, budget)
        if options.only in (None, "shapes"):
            for shape in QUICK_SHAPES if options.quick else SHAPES["cpu"]:
                on_normal_inputs(table, op, shape, options.device, budget, options.eps)
    summarise(table.rows)


if __name__ == "__main__":
    main()
