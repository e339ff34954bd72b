"""HessianFree(stochastic=True) on its defaults beside AdamW, for the same time.

The figure is the held-out loss. AdamW has a warm-up, a linear decay to zero, and the best of three rates.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.measure import Table, time_call
from bench.optim import mlp
from hjtorch.mnist import Settings
from hjtorch.mnist._network import build_network
from hjtorch.optim import HessianFree, _soap
from hjtorch.optim._objective import Objective

BATCH = 64


class Stream(NamedTuple):
    model: nn.Module
    sample: Callable[[int], tuple[Tensor, Tensor]]
    loss: Callable[[Tensor, Tensor], Tensor]


def noisy_regression() -> Stream:
    """The held-out loss cannot fall below the noise, 0.01."""

    def sample(n: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(n, 8)
        y = torch.sin(2 * x[:, :1]) * x[:, 1:2] + torch.cos(x[:, 2:3] + x[:, 3:4])
        return x, y + 0.1 * torch.randn(n, 1)

    return Stream(mlp(8, 64, 64, 1), sample, F.mse_loss)


def teacher_labels() -> Stream:
    """A batch-normalised ReLU net learns the classes that a random net assigns."""
    teacher, student = mlp(20, 32, 10).requires_grad_(False), mlp(20, 96, 96, 10, activation=nn.ReLU)
    student.insert(3, nn.BatchNorm1d(96))
    student.insert(1, nn.BatchNorm1d(96))

    def sample(n: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(n, 20)
        return x, teacher(3 * x).argmax(1)

    return Stream(student, sample, F.cross_entropy)


def wide(width: int = 384) -> Stream:
    """The same classes, and a net whose updates are costly beside its gradients."""
    return teacher_labels()._replace(model=mlp(20, width, width, 10, activation=nn.ReLU))


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places, self.head = nn.Embedding(16, 32), nn.Embedding(6, 32), nn.Linear(32, 16)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(self.tokens(x) + self.places.weight)).mT


def sorting() -> Stream:
    """A transformer sorts six tokens."""

    def sample(n: int) -> tuple[Tensor, Tensor]:
        x = torch.randint(16, (n, 6))
        return x, x.sort().values

    return Stream(Sorter(), sample, F.cross_entropy)


def patterns() -> Stream:
    """A batch-normalised CNN tells ten smooth patterns apart, each at a random place and under noise."""
    templates = F.interpolate(torch.randn(10, 1, 6, 6), 20, mode="bicubic")[:, 0]
    crops = templates.unfold(1, 16, 1).unfold(2, 16, 1)
    layers = [
        layer
        for a, b, stride in ((1, 16, 2), (16, 32, 2), (32, 32, 1))
        for layer in (nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU())
    ]

    def sample(n: int) -> tuple[Tensor, Tensor]:
        labels, (i, j) = torch.randint(10, (n,)), torch.randint(5, (2, n))
        return (crops[labels, i, j] + 3 * torch.randn(n, 16, 16))[:, None] / 3, labels

    return Stream(nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10)), sample, F.cross_entropy)


class Writer(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens, self.places, self.head = (
            nn.Embedding(128, 48),
            nn.Embedding(length, 48),
            nn.Linear(48, 128),
        )
        layer = nn.TransformerEncoderLayer(48, 4, 128, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(48), enable_nested_tensor=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(x) + self.places.weight, self.mask, is_causal=True)).mT


def characters() -> Stream:
    """A transformer predicts the next character of Python's reference manual."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, 13, 1)

    def sample(n: int) -> tuple[Tensor, Tensor]:
        chosen = windows[torch.randint(len(windows), (n,))]
        return chosen[:, :-1], chosen[:, 1:]

    return Stream(Writer(12), sample, F.cross_entropy)


STREAMS = {
    make.__name__.replace("_", "-"): make
    for make in (noisy_regression, teacher_labels, sorting, patterns, characters)
}
PROBLEMS = STREAMS | {"wide": wide, "wider": partial(wide, 768)}


def train(
    make: Callable[[], Stream], seed: int, seconds: float, adam_lr: float | None = None, **options: object
) -> tuple[float, int]:
    """The held-out loss and the number of steps, of AdamW if it has a rate and otherwise of HessianFree."""
    torch.manual_seed(seed)
    model, sample, loss = make()
    held_out, steps = sample(4000), 0

    def closure(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        outputs = model(x)
        return loss(outputs, y), outputs

    adam = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer, start = HessianFree(model.parameters(), stochastic=True, **options), time.perf_counter()
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        steps += 1
        if adam_lr is None:
            optimizer.step(partial(closure, *sample(BATCH)))
        else:
            adam.param_groups[0]["lr"] = adam_lr * min(20 * progress, 1 - progress)
            adam.zero_grad()
            closure(*sample(BATCH))[0].backward()
            adam.step()
    model.eval()
    with torch.no_grad():
        return closure(*held_out)[0].item(), steps


def forward_mode(table: Table) -> None:
    """What measuring the curvature by forward mode saves on the network of `hjtorch mnist`."""
    model, x, y = (
        build_network(Settings(), (1, 28, 28), 10),
        torch.rand(96, 1, 28, 28),
        torch.randint(10, (96,)),
    )

    def closure(n: int) -> tuple[Tensor, Tensor]:
        outputs = model(x[:n])
        return F.cross_entropy(outputs, y[:n]), outputs

    for mode in "forward", "reverse":
        optimizer = HessianFree(model.parameters(), stochastic=True, curvature_every=1, average=False)
        step = partial(optimizer.step, partial(closure, 96), lambda: closure(16))
        with patch.object(Objective, "_suits_forward_mode", return_value=mode == "forward"):
            for _ in range(10):
                step()
            table.add(problem="verlet", method=f"{mode} mode", ms=1e3 * time_call(step, x.device, 1).median)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=10, help="for each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=[*STREAMS])
    args = parser.parse_args()
    if args.quick:
        args.seconds, args.seeds, args.problems = 0.2, args.seeds[:1], args.problems[:1]
    if args.device != "cpu":
        torch.set_default_device(args.device)
    table = Table("minibatch", args.device)

    def compare(name: str, method: str, lr: float | None = None) -> None:
        results = [train(PROBLEMS[name], seed, args.seconds, lr) for seed in args.seeds]
        loss, steps = (statistics.median(column) for column in zip(*results, strict=True))
        table.add(problem=name, method=method, loss=loss, steps=steps)

    for name in args.problems:
        train(PROBLEMS[name], 0, 0.05)  # first calls
        if name == "wider":
            with patch.object(_soap, "MAX_PARTIAL_SIDE", _soap.MAX_SIDE):
                compare(name, "no partial bases")
        for lr in None, 0.003, 0.01, 0.03:
            compare(name, f"AdamW({lr})" if lr else "HessianFree", lr)
    forward_mode(table)


if __name__ == "__main__":
    main()
