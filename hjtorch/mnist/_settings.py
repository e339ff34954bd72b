"""What defines a run. The command line is built from these fields, and a checkpoint records them."""

from dataclasses import Field, dataclass, field, fields
from typing import Any

from hjtorch.nn import StableClassifier

MODELS = (*StableClassifier.SCHEMES, "least-squares")
LARGEST = 1e30  # for a number with no limit of its own; float32 can still multiply by it


def _option(default: Any, help: str, **rules: Any) -> Any:
    """A field with its help text. The rules are `choices`, or the bounds `least`, `above` and `most`.

    A field whose default is None names its `type`.
    """
    return field(default=default, metadata={"help": help, **rules})


def _network_option(default: Any, help: str, **rules: Any) -> Any:
    return _option(default, help, only="network", **rules)


def _least_squares_option(default: Any, help: str, **rules: Any) -> Any:
    return _option(default, help, only="least-squares", **rules)


@dataclass(frozen=True)
class Settings:
    """The model, the optimiser and the schedule. `hjtorch mnist --help` describes each field."""

    model: str = _option("verlet", "a stable network, or the one-layer model", choices=MODELS)
    optimizer: str = _option("hessian-free", "the optimiser", choices=("hessian-free", "adam"))
    seed: int = _option(0, "seeds the weights, the batches and the distortions", least=0, most=2**64 - 1)
    validation: int = _option(0, "training examples to hold out and report on", least=0)

    head: str = _network_option("linear", "the classifier's last layer", choices=StableClassifier.HEADS)
    dense: bool = _network_option(False, "use dense layers in place of convolutions")
    width: int = _network_option(0, "channels or features; 0 picks 32, or 256 if dense", least=0, most=10**5)
    depth: int = _network_option(2, "layers of the stable network", least=1, most=10**5)
    tied: bool = _network_option(False, "use one set of weights for all its layers")
    save_memory: bool = _network_option(False, "recompute states in the backward pass")
    smoothness: float = _network_option(0.0, "weight of the smoothness-in-depth penalty", least=0)
    epochs: float = _network_option(7.0, "passes over the data; may be a fraction", above=0, most=10**6)
    batch_size: int = _network_option(192, "examples a step, over all processes", least=2)
    lr: float = _network_option(1.0, "factor on the optimiser's tuned peak step", above=0)
    distortion: float = _network_option(0.12, "size of the random affine distortions", least=0, most=10)
    curvature_every: int | None = _network_option(
        None, "steps between curvature products; 0 for none (default: a growing number)", least=0, type=int
    )

    alpha: float = _least_squares_option(0.0, "weight α of the regulariser α/2 |LX|²", least=0)
    regulariser: str = _least_squares_option("identity", "the matrix L", choices=("identity", "gradient"))
    tolerance: float = _least_squares_option(1e-2, "stop at this fraction of the first gradient", above=0)
    plain_cg: bool = _least_squares_option(False, "run conjugate gradients without a preconditioner")

    levels: int = _network_option(
        1, "train at this many depths, each twice the last, ending at --depth", least=1, most=17
    )

    def __post_init__(self) -> None:
        kind = "least-squares" if self.model == "least-squares" else "network"
        if self.curvature_every == 1 and (kind != "network" or self.optimizer == "adam"):
            object.__setattr__(self, "curvature_every", None)  # Version 0.1 saved this for every run.
        for option in fields(self):
            value = _checked_value(option, getattr(self, option.name))
            object.__setattr__(self, option.name, value)
            if option.metadata.get("only", kind) != kind and value != option.default:
                raise ValueError(
                    f"{self.flag(option.name)} does not apply to --model {self.model}. Leave it out."
                )
        if self.optimizer == "adam" and (kind != "network" or self.curvature_every is not None):
            raise ValueError("--model least-squares and --curvature-every need --optimizer hessian-free.")
        if self.depth % (factor := 2 ** (self.levels - 1)):
            raise ValueError(
                f"--levels {self.levels} doubles the depth {self.levels - 1} times, so --depth must be a "
                f"multiple of {factor}; got {self.depth}. "
                f"Try --depth {factor * max(2, round(self.depth / factor))}."
            )

    @property
    def first_depth(self) -> int:
        """The depth at which training starts."""
        return self.depth // 2 ** (self.levels - 1)

    @staticmethod
    def flag(name: str) -> str:
        """The command-line option for the field `name`."""
        return "--" + name.replace("_", "-")


def _checked_value(option: Field, value: Any) -> Any:
    """`value` in the option's own type. A NumPy scalar from a sweep would make checkpoints unreadable."""
    rules, flag = option.metadata, Settings.flag(option.name)
    if value is None and option.default is None:
        return None
    kind = rules.get("type", type(option.default))
    if value not in rules.get("choices", [value]):
        raise ValueError(f"{flag} must be one of {', '.join(rules['choices'])}; got {value!r}.")
    if kind in (int, float):
        most = rules.get("most", LARGEST)
        if "least" in rules and not rules["least"] <= value <= most:
            raise ValueError(f"{flag} must be at least {rules['least']} and at most {most}; got {value}.")
        if "above" in rules and not rules["above"] < value <= most:
            raise ValueError(f"{flag} must be above {rules['above']} and at most {most}; got {value}.")
    if kind(value) != value:
        raise ValueError(f"{flag} must be of type {kind.__name__}; got {value!r}.")
    return kind(value)
