"""The stable networks: their speed beside a loop in plain torch, and their growth over 1,000 layers.

Targets: at most 1.15x plain torch's time, and 1.5x with `save_memory=True`. With every activation, each
scheme but Euler's scales the features and the gradients by between 0.1 and 1,000.
"""

import argparse

import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from bench.measure import Table, peak_megabytes, time_call
from hjtorch.nn import AntisymmetricNet, EulerNet, HamiltonianNet, LeapfrogNet, VerletNet

# The network, its depth and the input's shape.
CASES = [
    *((VerletNet, depth, (32, 8)) for depth in (10, 100, 1000, 10000)),
    *((cls, 1000, (32, 8)) for cls in (EulerNet, AntisymmetricNet, LeapfrogNet, HamiltonianNet)),
    (VerletNet, 100, (1024, 64)),
    (VerletNet, 36, (16, 16, 200)),
    (VerletNet, 36, (16, 16, 14, 14)),
    (VerletNet, 36, (4, 8, 10, 10, 10)),
]
NETS = [EulerNet, AntisymmetricNet, VerletNet, LeapfrogNet, HamiltonianNet]
ACTIVATIONS = ["tanh", "elu", "silu", "gelu", "relu", "leaky_relu", "sigmoid", "softplus"]


def plain_torch(net):
    """The same function from one parameter a layer, and those parameters."""
    h, n, tanh = net.step, net.features // (2 if isinstance(net, HamiltonianNet) else 1), torch.tanh
    ks, bs = ([part.detach().clone().requires_grad_() for part in p.split(n)] for p in net.parameters())
    conv, adjoint = (getattr(functional, f"{name}{net.spatial_dims}d") for name in ("conv", "conv_transpose"))

    def euler(y):
        for k, b in zip(ks, bs, strict=True):
            y = y + h * tanh(y @ k + b)
        return y

    def antisymmetric(y):
        shift = net.gamma * torch.eye(n, device=y.device)
        for k, b in zip(ks, bs, strict=True):
            y = y + h * tanh(y @ (k - k.T - shift) / 2 + b)
        return y

    def verlet(y):
        z = torch.zeros_like(y)
        for k, b in zip(ks, bs, strict=True):
            z = z - h * tanh(adjoint(y, k, b, padding=1) if net.kernel_size else y @ k + b)
            y = y + h * tanh(conv(z, k, b, padding=1) if net.kernel_size else z @ k.T + b)
        return y

    def leapfrog(y):
        before = y
        for k, b in zip(ks, bs, strict=True):
            y, before = 2 * y - before - h**2 * tanh(y @ k.T + b) @ k, y
        return y

    def hamiltonian(x):
        y, z = x.chunk(2, 1)
        for k1, k2, b1, b2 in zip(ks[::2], ks[1::2], bs[::2], bs[1::2], strict=True):
            y = y + h * tanh(z @ k1.T + b1) @ k1
            z = z - h * tanh(y @ k2.T + b2) @ k2
        return torch.cat([y, z], 1)

    return locals()[type(net).__name__.removesuffix("Net").lower()], ks + bs


def tensor_megabytes(call, device):
    """The most tensor memory that `call` holds at once. Resident pages are too coarse for narrow nets."""
    if device.type == "cuda":
        return peak_megabytes(call, device)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item() / 1e6


def measure(table, cls, depth, shape, device):
    convolution = {"kernel_size": 3, "spatial_dims": len(shape) - 2} if len(shape) > 2 else {}
    net = cls(shape[1], depth, step=2 / depth, **convolution, device=device)
    x, (plain, parameters) = torch.randn(shape, device=device), plain_torch(net)

    def ours(save_memory):
        net.save_memory = save_memory
        torch.autograd.grad(net(x).sum(), list(net.parameters()))

    passes = {
        "plain": lambda: torch.autograd.grad(plain(x).sum(), parameters),
        "ours": lambda: ours(False),
        "saving": lambda: ours(True),
    }
    row = {"net": cls.__name__, "depth": depth, "input": "x".join(map(str, shape))}
    with torch.no_grad():
        row["difference"] = (net(x) - plain(x)).abs().max().item()
        row["forward_ratio"] = (
            time_call(lambda: net(x), device).median / time_call(lambda: plain(x), device).median
        )
    seconds = {name: time_call(call, device, budget=0.4).median for name, call in passes.items()}
    row |= {"plain_ms": 1e3 * seconds["plain"]}
    row |= {f"{name}_ratio": seconds[name] / seconds["plain"] for name in ("ours", "saving")}
    if cls is VerletNet and depth <= 1000:
        row |= {f"{name}_MB": tensor_megabytes(call, device) for name, call in passes.items()}
    table.add(**row)


def speed(table, args):
    for case in CASES[: 2 if args.quick else None]:
        measure(table, *case, args.device)


def growth_factors(cls, activation, seed, device):
    """By how much a new net of 1,000 layers scales the norm of the features, and that of a gradient."""
    torch.manual_seed(seed)
    net = cls(16, 1000, activation=activation, dtype=torch.float64).to(device).requires_grad_(False)
    x, gradient = torch.randn(2, 32, 16, dtype=torch.float64).to(device)
    y = net(x.requires_grad_())
    backward = torch.autograd.grad(y, x, gradient)[0]
    return [(y.norm() / x.norm()).item(), (backward.norm() / gradient.norm()).item()]


def growth(table, args):
    """The median over five seeds, for each activation and scheme."""
    for name in ACTIVATIONS[: 1 if args.quick else None]:
        for cls in NETS:
            factors = [growth_factors(cls, getattr(functional, name), seed, args.device) for seed in range(5)]
            features, gradient = torch.tensor(factors).median(0).values.tolist()
            table.add(activation=name, net=cls.__name__, features=features, gradient=gradient)


def main():
    parts = {"speed": speed, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--quick", action="store_true", help="the two smallest cases, and one activation")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](Table(f"stable-{name}", args.device), args)


if __name__ == "__main__":
    main()
