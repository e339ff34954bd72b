"""Saves the stable networks of hjtorch 0.1 with their outputs. Run it with that version installed."""

from pathlib import Path

import torch

from hjtorch import nn

MODELS = {
    "euler": (lambda: nn.EulerNet(3, 4, step=0.3, activation=torch.relu), (3,)),
    "antisymmetric": (lambda: nn.AntisymmetricNet(3, 4), (3,)),
    "antisymmetric-refined": (lambda: nn.AntisymmetricNet(2, 2, kernel_size=3).refined(), (2, 3, 4)),
    "verlet": (lambda: nn.VerletNet(2, 5, activation=torch.nn.PReLU(), save_memory=True), (2,)),
    "leapfrog": (lambda: nn.LeapfrogNet(2, 6, kernel_size=3, tied=True), (2, 3, 4)),
    "hamiltonian": (lambda: nn.HamiltonianNet(4, 3, step=0.5), (4,)),
    "images": (lambda: nn.StableClassifier((1, 9, 12), 3, width=2), (1, 9, 12)),
    "vectors": (lambda: nn.StableClassifier(5, 3, width=4, scheme="antisymmetric", head="log-sum-exp"), (5,)),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    whole, plain = {}, {}
    for name, (build, shape) in MODELS.items():
        model, x = build(), torch.randn(2, *shape)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        whole[name], plain[name] = model, {"state": model.state_dict(), "x": x, "y": model(x).detach()}
    torch.save(whole, Path(__file__).with_name("models.pt"))
    torch.save(plain, Path(__file__).with_name("state_dicts.pt"))
