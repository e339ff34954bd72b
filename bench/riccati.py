"""Time of the Riccati net."""

import argparse

import torch

from bench.measure import Table, time_call
from hjtorch.nn import RiccatiHJ


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    table = Table("riccati", device)
    eye = torch.eye(16, device=device)
    net = RiccatiHJ(16, 4, M=lambda t: t.exp() * eye / 4, A=eye / 4, C=eye / 4, horizon=1.0, device=device)
    for count in 1, 10_000:
        x = torch.randn(count, 16, device=device)
        table.add(
            case="Riccati",
            n=16,
            neurons=4,
            points=count,
            seconds=time_call(lambda x=x: net(x), device).median,
        )


if __name__ == "__main__":
    main()
