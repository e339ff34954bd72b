"""What defines a run. The command line is built from these fields, and a checkpoint records them."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from hjtorch.nn import StableClassifier

HEADS, SCHEMES = StableClassifier.HEADS, StableClassifier.SCHEMES


def _option(default: Any, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Settings:
    """The model, the optimiser and the schedule. `hjtorch mnist --help` describes each field."""

    model: str = _option(
        "verlet", "a stable network, or the one-layer model", choices=(*SCHEMES, "least-squares")
    )
    optimizer: str = _option("hessian-free", "the optimiser", choices=("hessian-free", "adam"))
    seed: int = _option(0, "seeds the weights, the batches and the distortions", least=0)
    validation: int = _option(0, "training examples to hold out and report on", least=0)

    head: str = _option("linear", "the classifier's last layer", choices=HEADS, only="network")
    dense: bool = _option(False, "dense layers in place of convolutions", only="network")
    width: int = _option(0, "its channels or features; 0 picks 32, or 256 if dense", least=0, only="network")
    depth: int = _option(2, "layers of the stable network", least=1, only="network")
    tied: bool = _option(False, "one set of weights for all its layers", only="network")
    save_memory: bool = _option(False, "recompute states in the backward pass", only="network")
    smoothness: float = _option(0.0, "weight of the smoothness-in-depth penalty", least=0, only="network")
    epochs: float = _option(7.0, "passes over the data; may be a fraction", above=0, only="network")
    batch_size: int = _option(192, "examples a step, over all processes", least=2, only="network")
    lr: float = _option(1.0, "factor on the optimiser's tuned peak step", above=0, only="network")
    distortion: float = _option(0.12, "size of the random affine distortions", least=0, only="network")
    curvature_every: int = _option(1, "steps between curvature products; 0 for none", least=0, only="network")

    alpha: float = _option(0.0, "weight α of the regulariser α/2 |LX|²", least=0, only="least-squares")
    regulariser: str = _option(
        "identity", "the matrix L", choices=("identity", "gradient"), only="least-squares"
    )
    tolerance: float = _option(
        1e-2, "stop at this fraction of the first gradient", above=0, only="least-squares"
    )
    plain_cg: bool = _option(False, "conjugate gradients without a preconditioner", only="least-squares")

    def __post_init__(self) -> None:
        kind = "least-squares" if self.model == "least-squares" else "network"
        for option in fields(self):
            value, rules, flag = getattr(self, option.name), option.metadata, flag_of(option.name)
            if value not in rules.get("choices", [value]):
                raise ValueError(f"{flag} must be one of {', '.join(rules['choices'])}; got {value!r}.")
            if "least" in rules and not rules["least"] <= value < math.inf:
                raise ValueError(f"{flag} must be finite and at least {rules['least']}; got {value}.")
            if "above" in rules and not rules["above"] < value < math.inf:
                raise ValueError(f"{flag} must be finite and above {rules['above']}; got {value}.")
            # A NumPy scalar, as from a sweep over np.logspace, would make the checkpoint unreadable.
            plain = type(getattr(Settings, option.name))(value)
            if plain != value:
                raise ValueError(f"{flag} must be of type {type(plain).__name__}; got {value!r}.")
            object.__setattr__(self, option.name, plain)
            if rules.get("only", kind) != kind and value != option.default:
                raise ValueError(f"{flag} does not apply to --model {self.model}. Leave it out.")
        if self.optimizer == "adam" and (kind != "network" or self.curvature_every != 1):
            raise ValueError("--model least-squares and --curvature-every need --optimizer hessian-free.")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
