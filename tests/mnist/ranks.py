"""What each rank runs under torchrun: DistributedDataParallel, then `hjtorch mnist`'s training loops."""

import sys
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from hjtorch.mnist import Processes, Settings, load, train
from hjtorch.nn import StableClassifier

RUNS = {
    "hessian-free": Settings(width=4, batch_size=32, epochs=2),
    "adam": Settings(width=4, batch_size=32, epochs=2, optimizer="adam"),
    "multilevel": Settings(width=4, batch_size=32, epochs=2, optimizer="adam", depth=4, levels=2),
    "least-squares": Settings("least-squares", alpha=1),
}


def gradients(wrap=lambda model: model, share=slice(None)):
    """Of two passes through each scheme; the second fails under DDP if a parameter went unused."""
    torch.manual_seed(0)
    x, result = torch.randn(4, 1, 8, 8), {}
    for scheme, head in zip(StableClassifier.SCHEMES, 2 * StableClassifier.HEADS, strict=False):
        model = StableClassifier((1, 8, 8), 3, scheme=scheme, head=head, width=4, depth=4, save_memory=True)
        wrapped = wrap(model)
        for _ in range(2):
            wrapped(x[share]).square().mean().backward()
        result[scheme] = [p.grad for p in model.parameters()]
    return result


if __name__ == "__main__":
    folder, output = map(Path, sys.argv[1:])
    torch.set_default_dtype(torch.float64)  # Training amplifies float32's rounding within a few steps.
    with Processes.join("cpu") as processes:
        results = {"gradients": gradients(DistributedDataParallel, processes.share)}
        for name, settings in RUNS.items():
            model, report = train(
                load(folder), settings, processes=processes, checkpoint=output / f"{name}.pt"
            )
            results[name] = model.state_dict(), report
        torch.save(results, output / f"rank{processes.rank}.pt")
