"""The cases of bench/sweep.py: each public function, and what a user would otherwise write."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

import hjtorch
from bench import autograd
from bench.optim import mlp
from bench.pde import HAMILTONIANS, kinetic, random_net
from bench.stable import plain_torch
from hjtorch import control, convex, mnist, nn, pde
from hjtorch.functional import lax_oleinik, log_sum_exp, max_plus
from hjtorch.optim import HessianFree

MARGIN = 1.15


class Case(NamedTuple):
    """`build(size)` returns our call, and the plain one if there is one. `own` is the job's own growth."""

    name: str
    axis: str
    small: int
    usual: int
    build: Callable[[int], list[Callable]]
    own: float = 10
    limit: float = MARGIN


def layer_job(job, op, axis, size, **shape):
    shape = {"points": 1000, "neurons": 128, "dim": 8} | shape | {axis: size}
    x = torch.randn(shape.pop("points"), shape["dim"], dtype=shape.get("dtype"))
    layer = autograd.LAYERS[op](**shape)
    return [partial(job, f, x) for f in (layer, autograd.Eager(layer))]


def method(name):
    job = torch.no_grad()(lambda f, x: getattr(f, name)(x, 0.5))
    job.__name__ = name
    return job


def batches(eps, count):
    x, p, gamma = torch.randn(count, 64, 8), torch.randn(count, 64, 8), torch.randn(count, 64)

    def plain():
        s = x @ p.mT - gamma[:, None]
        return eps * (s / eps).logsumexp(-1) if eps else s.amax(-1)

    return [partial(torch.vmap(partial(log_sum_exp, eps=eps) if eps else max_plus), x, p, gamma), plain]


def several_times(points):
    f, x, t = nn.MaxPlusHJ(8, 128, times=3), torch.randn(points, 8), torch.rand(points, 3)
    return [lambda: f(x, t), lambda: (x @ f.p.T - t @ f.theta.T - f.gamma).amax(-1)]


def viscous(points):
    f, x = nn.ViscousHJ(8, 128, eps=0.1), torch.randn(points, 8)
    return [lambda: f(x, 0.5), lambda: 0.1 * ((x @ f.p.T + 0.5 * kinetic(f.p) - f.gamma) / 0.1).logsumexp(-1)]


def soft_minimum(points):
    x, u, a = torch.randn(points, 8), torch.randn(128, 8), torch.randn(128)
    return [
        lambda: lax_oleinik(x, u, a, t=0.5, eps=0.1),
        lambda: -0.1 * (((x[:, None] - u).square().sum(-1) + a) / -0.1).logsumexp(-1),
    ]


def layers() -> Iterator[Case]:
    first, second = [autograd.value, autograd.gradient], [autograd.hessian_product]
    for op, own in ("max_plus", "active"), ("log_sum_exp", "laplacian"):
        rest = [
            autograd.forward_mode,
            autograd.momentum_loss,
            *map(method, ("momentum", "time_derivative", own)),
        ]
        for label, jobs, axis, small, usual, shape in [
            ("", first + second + rest, "points", 32, 1000, {}),
            (", float64", first, "points", 32, 1000, {"dtype": torch.float64}),
            ("", first, "neurons", 4, 256, {}),
            ("", first + second, "dim", 1, 32, {}),
            (", 4 neurons", first + second, "heads", 2, 32, {"points": 256, "neurons": 4, "dim": 32}),
        ]:
            for job in jobs:
                build = partial(layer_job, job, op, axis, **shape)
                yield Case(f"{op} {job.__name__}{label}", axis, small, usual, build)
        yield Case(f"{op} under vmap", "batches", 2, 64, partial(batches, 0.1 * (op != "max_plus")))
    yield Case("MaxPlusHJ, three times", "points", 32, 1000, without_autograd(several_times))
    yield Case("ViscousHJ", "points", 32, 1000, without_autograd(viscous))
    yield Case("lax_oleinik, soft", "points", 32, 1000, soft_minimum)


def without_autograd(build):
    return lambda size: [torch.no_grad()(call) for call in build(size)]


def at_points(module, dim, plain=None):
    """A module's value at t = 1, and `plain(module, x)`. Each call of ours sets the module up anew."""

    def build(points):
        x = torch.randn(points, dim) if dim else torch.randn(points)
        return [lambda: module()(x, 1.0), *([partial(plain, module(), x)] if plain else [])]

    return without_autograd(build)


def on_layer(function):
    return lambda neurons: [partial(function, random_net(4, neurons, torch.get_default_device()))]


def equations() -> Iterator[Case]:
    net, line = (random_net(dim, 32, torch.get_default_device()).float() for dim in (4, 1))
    norm, concave = HAMILTONIANS["two-norm"], lambda p: -kinetic(p)
    lax, general = nn.LaxOleinikHJ(4, 128), nn.LaxOleinikHJ(4, 128, lagrangian=norm)
    shifted = nn.ConcaveLaxOleinikHJ(4, 128, initial=concave)
    riccati = nn.RiccatiHJ(4, 4, horizon=2.0, B=torch.eye(4), C=torch.eye(4))
    exact = pde.solve(net, concave, convexity="concave")
    system = {"A": torch.ones(2).diag(2), "B": torch.eye(4)[:, 2:], "controls": convex.Box(-1, 1)}
    steer = partial(control.reach, **system, target=convex.Ball(0.0, 0.1), horizon=2.0)
    calm, game = steer(), steer(E=system["B"], disturbances=convex.Box(-0.1, 0.1))
    for name, usual, *arguments in [
        (
            "solve, concave",
            10_000,
            lambda: exact,
            4,
            lambda _, x: (x @ net.p.T - concave(net.p) - net.gamma).amax(-1),
        ),
        ("solve, convex", 200, lambda: pde.solve(net, kinetic, convexity="convex"), 4),
        ("solve, convex with a kink", 50, lambda: pde.solve(net, norm, convexity="convex"), 4),
        (
            "solve, neither",
            10_000,
            lambda: pde.solve(line, lambda p: p.sin().sum(-1), convexity="neither"),
            1,
        ),
        ("chain", 200, lambda: pde.chain(net, [concave, kinetic], [0.5], convexity=["concave", "convex"]), 4),
        ("riemann", 10_000, lambda: pde.riemann(lambda u: u**3, 1, -1), 0),
        ("entropy_solution", 10_000, lambda: pde.entropy_solution(torch.square, [0, 1, 0], [0, 1]), 0),
        ("cole_hopf", 1000, lambda: pde.cole_hopf(lambda x: x[..., 0].cos(), eps=0.1), 1),
        (
            "LaxOleinikHJ",
            1000,
            lambda: lax,
            4,
            lambda f, x: (torch.cdist(x, f.u).square() / 2 + f.a).amin(-1),
        ),
        (
            "LaxOleinikHJ, given L",
            1000,
            lambda: general,
            4,
            lambda f, x: (norm(x[:, None] - f.u) + f.a).amin(-1),
        ),
        (
            "ConcaveLaxOleinikHJ",
            1000,
            lambda: shifted,
            4,
            lambda f, x: (concave(x[:, None] - f.v) + f.b).amin(-1),
        ),
        ("RiccatiHJ", 1000, lambda: riccati, 4),
        ("RiccatiHJ.control", 1000, lambda: riccati.control, 4),
        ("IntegratedRiccatiHJ", 1000, riccati.integrated, 4),
        ("RiccatiHJ.trajectory", 100, lambda: riccati.trajectory, 4),
        ("reach", 1000, steer, 4),
        ("Reach.trajectory", 1000, lambda: calm.trajectory, 4),
        ("Reach.time_to_reach", 1000, lambda: calm.time_to_reach, 4),
        ("Reach.as_layer", 100, lambda: calm.as_layer, 4),
        ("Reach.bounds, game", 100, lambda: game.bounds, 4),
        ("conjugate", 100, lambda: lambda p, _: pde.conjugate(net, p / 4), 4),
        ("hamiltonian", 100, lambda: lambda p, _: pde.hamiltonian(net, p / 4), 4),
        ("tangent_planes", 1000, lambda: lambda x, _: pde.tangent_planes(kinetic, x), 4),
    ]:
        yield Case(name, "points", 10, usual, at_points(*arguments))
    # Each neuron is compared with every other.
    for name, function in [
        ("check", pde.check),
        ("prune", pde.prune),
        ("solves", lambda f: pde.solves(pde.solve(f, concave, convexity="concave").as_layer(), concave)),
        ("commute", lambda f: pde.commute(f, [kinetic, norm], convexity="convex")),
    ]:
        yield Case(name, "neurons", 8, 30, on_layer(function), own=100)
    yield Case(
        "inviscid_limit",
        "neurons",
        8,
        1000,
        lambda m: [partial(pde.inviscid_limit, nn.ViscousHJ(4, m, eps=1))],
    )


def on_points(function, dim=8):
    return without_autograd(lambda points: [partial(function, torch.randn(points, dim))])


def convex_sets() -> Iterator[Case]:
    center, matrix, rows = torch.randn(8), torch.randn(8, 8), torch.randn(32, 8)
    ball, ellipsoid, box = convex.Ball(center, 1.0), convex.Ellipsoid(center, matrix), convex.Box(-1, 1)
    polytope, union = convex.Polytope(rows, torch.ones(32)), convex.Union(ball, ellipsoid, box)
    one_norm, squared = convex.Norm(1), convex.SquaredNorm(math.inf)
    for name, function in [
        *((type(f).__name__, f) for f in (ball, ellipsoid, box, polytope, union, one_norm, squared)),
        *((f"{type(f).__name__}.project", f.project) for f in (ball, ellipsoid, box)),
        *((f"{type(f).__name__}.support", f.support) for f in (ball, ellipsoid, box)),
        *((f"{type(f).__name__}.prox", f.prox) for f in (ellipsoid, box, one_norm, squared)),
        ("SquaredNorm.conjugate", squared.conjugate),
        ("Polytope.subgradient", polytope.subgradient),
    ]:
        yield Case(f"convex.{name}", "points", 10, 1000, on_points(function))
    solve = partial(pde.solve, convexity="convex")
    for name, usual, module in [
        *((type(f).__name__, 1000, partial(solve, f, one_norm)) for f in (ball, ellipsoid, polytope, union)),
        ("a smooth function", 100, partial(solve, lambda x: x.logsumexp(-1), kinetic)),
        ("Ball, concave", 1000, partial(solve, ball, lambda p: -p.norm(dim=-1), convexity="concave")),
    ]:
        yield Case(f"solve from {name}", "points", 10, usual, at_points(module, 8))
    front = solve(convex.Ball(0.0, 1.0), one_norm)
    yield Case("solve from Ball", "dim", 2, 1000, lambda n: on_points(lambda x: front(x, 1.0), n)(100))

    def draw(resolution):
        ax = Figure().subplots()
        hjtorch.plot(front, torch.zeros(8), limits=(-3, 3), t=1.0, resolution=resolution, ax=ax)

    yield Case("plot", "resolution", 10, 50, lambda size: [partial(draw, size)], own=100)


def fit(eps, samples):
    x = torch.randn(samples, 3)
    values = (nn.LogSumExpHJ(3, 6, eps=eps) if eps else nn.MaxPlusHJ(3, 6))(x).detach()
    return [partial(hjtorch.fit, x, values, 6, eps=eps, progress=False)]


def stable(cls, depth, shape=(32, 8), backward=True, **options):
    net, x = cls(shape[1], depth, step=2 / depth, **options), torch.randn(shape)
    pairs = (net, list(net.parameters())), plain_torch(net)
    if not backward:
        return [torch.no_grad()(lambda f=f: f(x)) for f, _ in pairs]
    return [lambda f=f, weights=weights: torch.autograd.grad(f(x).sum(), weights) for f, weights in pairs]


def networks() -> Iterator[Case]:
    for cls in nn.EulerNet, nn.AntisymmetricNet, nn.VerletNet, nn.LeapfrogNet, nn.HamiltonianNet:
        yield Case(f"{cls.__name__} gradient", "depth", 10, 100, partial(stable, cls))
    verlet = partial(stable, nn.VerletNet)
    yield Case("VerletNet value", "depth", 10, 100, partial(verlet, backward=False))
    yield Case("VerletNet, save_memory", "depth", 10, 100, partial(verlet, save_memory=True), limit=1.5)
    yield Case(
        "VerletNet, convolutional", "depth", 1, 3, partial(verlet, shape=(8, 16, 14, 14), kernel_size=3)
    )
    for name, *x in ("states", torch.randn(32, 8)), ("refined",), ("smoothness_penalty",):
        yield Case(
            name, "depth", 10, 100, lambda d, name=name, x=x: [partial(getattr(nn.VerletNet(8, d), name), *x)]
        )
    yield Case(
        "VerletNet.inverse",
        "depth",
        10,
        100,
        lambda d: [partial(nn.VerletNet(8, d).inverse, *torch.randn(2, 32, 8))],
    )
    model = nn.StableClassifier((1, 28, 28), 10)
    yield Case("StableClassifier", "images", 1, 32, lambda n: [partial(model, torch.rand(n, 1, 28, 28))])


def newton_cg(loss, weights, steps):
    """The poster's method as a user would write it."""
    flat, first = torch.nn.utils.parameters_to_vector, None
    for _ in range(steps):
        value = loss()
        g = flat(torch.autograd.grad(value, weights, create_graph=True))
        r = d = -g.detach()
        step, norm = torch.zeros_like(r), r.norm()
        first = first or norm
        while r.norm() > min(0.5, (norm / first).sqrt()) * norm:
            product = flat(torch.autograd.grad(g, weights, d, retain_graph=True))
            if (curvature := d @ product) <= 0:
                step = step if step.any() else d
                break
            alpha, before = r @ r / curvature, r @ r
            step, r = step + alpha * d, r - alpha * product
            d = r + r @ r / before * d
        with torch.no_grad():
            start = flat(weights)
            for k in range(30):
                torch.nn.utils.vector_to_parameters(start + step / 2**k, weights)
                if loss() <= value + 1e-4 * g @ step / 2**k:
                    break


def optimiser(samples, plain=False, **options):
    """Eight steps from the same weights."""
    net, x = mlp(4, 32, 1), torch.randn(samples, 4)
    y, start = x.prod(-1, keepdim=True).sin(), torch.nn.utils.parameters_to_vector(net.parameters()).detach()

    def weights():
        torch.nn.utils.vector_to_parameters(start.clone(), net.parameters())
        return list(net.parameters())

    def loss():
        return (net(x) - y).square().mean()

    def ours():
        optimizer = HessianFree(weights(), **options)
        for _ in range(8):
            optimizer.step(loss)

    return [ours, lambda: newton_cg(loss, weights(), 8)][: 1 + plain]


def digits(folder, count):
    """A folder of IDX files: noisy images whose class is their bright row."""
    labels = torch.arange(count, device="cpu", dtype=torch.int64) % 10
    images = torch.randint(100, (count, 28, 28), dtype=torch.uint8, device="cpu")
    images[range(count), 2 * labels] = 255
    (folder := Path(folder, str(count))).mkdir(exist_ok=True)
    for split in "train", "t10k":
        for name, a in ("images-idx3", images), ("labels-idx1", labels.byte()):
            header = b"".join(n.to_bytes(4) for n in (0x800 + a.ndim, *a.shape))
            (folder / f"{split}-{name}-ubyte").write_bytes(header + a.numpy().tobytes())
    return folder


def training(folder) -> Iterator[Case]:
    def train(settings, count):
        return [partial(mnist.train, mnist.load(digits(folder, count)), settings, progress=False)]

    def load_model(width):
        path = Path(folder, f"{width}.pt")
        train(mnist.Settings(epochs=1, dense=True, width=width, optimizer="adam"), 16)[0](checkpoint=path)
        return [partial(mnist.load_model, path)]

    yield Case("fit", "samples", 200, 2000, partial(fit, None))
    yield Case("fit, smooth", "samples", 200, 2000, partial(fit, 0.3))
    poster = {"damping": 0, "preconditioner": None, "convexify": False}
    yield Case("HessianFree, plain Newton-CG", "samples", 32, 1000, partial(optimiser, plain=True, **poster))
    yield Case("HessianFree", "samples", 32, 1000, partial(optimiser, max_cg=10))
    yield Case("HessianFree, stochastic", "samples", 32, 256, partial(optimiser, stochastic=True))
    yield Case("mnist.load", "images", 100, 2000, lambda n: [partial(mnist.load, digits(folder, n))])
    yield Case("mnist.train", "images", 16, 64, partial(train, mnist.Settings(epochs=1, batch_size=16)))
    yield Case(
        "mnist.train, least squares", "images", 100, 1000, partial(train, mnist.Settings("least-squares"))
    )
    yield Case("mnist.load_model", "width", 8, 64, load_model, own=100)
