"""Proving a function convex or concave from the torch operations that it is made of.

The function runs once, and each tensor that depends on its argument is given the facts that follow from the
composition rules of convex analysis: a sum of convex functions is convex, so is the square of an affine one,
and so on. An operation that has no rule here ends the proof, so a failure says nothing about the function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hjtorch._inputs.functions import Function, call
from hjtorch._inputs.gradients import recording, variable


class Facts(NamedTuple):
    """What is known of every element of a tensor, as a function of the argument."""

    convex: bool = False
    concave: bool = False
    nonnegative: bool = False
    nonpositive: bool = False
    convex_root: bool = False  # It is not negative, and its square root is convex.

    def negated(self) -> "Facts":
        return Facts(self.concave, self.convex, self.nonpositive, self.nonnegative)


_AFFINE = Facts(convex=True, concave=True)
METADATA = {"shape", "size", "ndim", "dim", "len", "numel", "dtype", "device"}
_SELECTIONS = {"getitem", "unbind", "split", "chunk", "view", "reshape", "flatten", "squeeze", "unsqueeze"}
_SELECTIONS |= {"T", "mT", "transpose", "expand", "contiguous", "clone", "double"}
# Any other keyword argument that is set, such as `alpha` or `inplace`, changes what an operation does.
_KEYWORDS = {"dim", "axis", "keepdim", "keepdims", "p", "ord"}


def prove_convexity(function: Function, points: Tensor, name: str) -> Facts:
    """What the rules prove of a function that maps points [B, n] to [B]."""
    proof = _Proof()

    def traced(points: Tensor) -> Tensor:
        proof.variables[id(points)] = points, _AFFINE
        with proof:
            values = function(points)
        proof.result = proof.facts(values)
        return values

    with recording():
        call(traced, variable(points.detach()), name)
    return proof.result if proof.complete else Facts()


class _Proof(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # Both hold the tensors themselves too, so that no id is used again.
        self.variables: dict[int, tuple[Tensor, Facts]] = {}
        self.constants: dict[int, Tensor] = {}
        self.complete, self.result = True, Facts()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self.complete:
            return result
        name, outputs = operation_name(func), tensors_in(result)
        if not [tensor for tensor in tensors_in((args, tuple(kwargs.values()))) if self._varies(tensor)]:
            self.constants.update((id(tensor), tensor) for tensor in outputs)
        elif name not in METADATA:
            plain = all(key in _KEYWORDS or value is None or value is False for key, value in kwargs.items())
            facts = self._rule(name, args, kwargs) if plain and args else None
            self.complete &= facts is not None and bool(outputs) and outputs[0].requires_grad
            for tensor in outputs:  # The indices that `max` returns have no facts.
                self.variables[id(tensor)] = tensor, facts if facts and tensor.requires_grad else Facts()
        return result

    def _varies(self, value: Any) -> bool:
        """Whether a value depends on the argument. TorchScript and C++ can make such tensors unseen."""
        if id(value) in self.variables:
            return True
        known = id(value) in self.constants or isinstance(value, nn.Parameter)
        if isinstance(value, Tensor) and not known and value.grad_fn is not None:
            self.complete = False
        return False

    def facts(self, value: Any) -> Facts:
        if self._varies(value):
            return self.variables[id(value)][1]
        if not (
            isinstance(value, int | float)
            or (isinstance(value, Tensor) and value.numel() and not value.is_complex())
        ):
            return Facts()
        least, most = (value.min(), value.max()) if isinstance(value, Tensor) else (value, value)
        return Facts(True, True, bool(least >= 0), bool(most <= 0), bool(least >= 0))

    def _rule(self, name: str, args: Any, kwargs: dict[str, Any]) -> Facts | None:
        """The facts about an operation's result, or None if there is no rule for it."""
        if name in ("cat", "stack"):
            return _sum(*map(self.facts, args[0]))
        first, rest = self.facts(args[0]), args[1:]
        if name in ("add", "radd", "sub", "rsub", "maximum", "minimum", "clamp_min") and len(rest) == 1:
            return _pair(name, first, self.facts(rest[0]))
        if name in ("mul", "rmul", "matmul") and len(rest) == 1:
            if rest[0] is args[0] and name == "mul":
                return _power(first, 2)
            if not self._varies(args[0]):
                return _scaled(self.facts(rest[0]), first)
        if any(self._varies(tensor) for tensor in tensors_in((rest, tuple(kwargs.values())))):
            return None
        if name in ("mul", "rmul", "matmul", "div", "truediv", "linear") and rest:
            product = _scaled(first, self.facts(rest[0]))
            return product if len(rest) == 1 or rest[1] is None else _sum(product, self.facts(rest[1]))
        if name in ("norm", "vector_norm"):
            order = rest[0] if rest else kwargs.get("p", kwargs.get("ord"))
            is_norm = order in (None, "fro") or (isinstance(order, int | float) and order >= 1)
            return Facts(first.convex and first.concave and is_norm, nonnegative=True)
        if name in ("pow", "square", "sqrt"):
            exponent = {"square": 2, "sqrt": 0.5}.get(name, rest[0] if rest else None)
            return _power(first, exponent) if isinstance(exponent, int | float) else None
        if name == "softplus" and (not rest or (len(rest) == 2 and rest[0] > 0 and rest[1] >= 20)):
            return Facts(first.convex, nonnegative=True)
        if tensors_in(rest) and name != "getitem":
            return None
        return first if name in _SELECTIONS or name in ("sum", "mean") else _single(name, first)


def operation_name(func: Any) -> str:
    """One name for a function, its method and its operator, such as "add". A property has its own."""
    name = getattr(func, "__name__", "")
    name = func.__self__.__name__ if name == "__get__" else name
    return name.removeprefix("__").removesuffix("__").removeprefix("linalg_")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


def _sum(*terms: Facts) -> Facts:
    return Facts(*map(all, zip(*terms, strict=True)))


def _scaled(facts: Facts, constant: Facts) -> Facts:
    if constant.nonnegative:
        return facts
    if constant.nonpositive:
        return facts.negated()
    return _AFFINE if facts.convex and facts.concave else Facts()


def _pair(name: str, a: Facts, b: Facts) -> Facts:
    if name in ("maximum", "clamp_min"):
        return Facts(a.convex and b.convex, nonnegative=a.nonnegative or b.nonnegative)
    if name == "minimum":
        return _pair("maximum", a.negated(), b.negated()).negated()
    return _sum(a.negated() if name == "rsub" else a, b.negated() if name == "sub" else b)


def _single(name: str, facts: Facts) -> Facts | None:
    if name == "neg":
        return facts.negated()
    if name == "abs":
        return _absolute(facts)
    if name in ("relu", "exp"):
        return Facts(facts.convex, nonnegative=True)
    if name in ("amax", "max", "logsumexp"):
        return Facts(facts.convex, nonnegative=facts.nonnegative)
    if name in ("amin", "min"):
        return Facts(concave=facts.concave, nonpositive=facts.nonpositive)
    return None


def _absolute(facts: Facts) -> Facts:
    convex = facts.convex and (facts.concave or facts.nonnegative)
    return Facts(convex or (facts.concave and facts.nonpositive), nonnegative=True)


def _power(facts: Facts, exponent: float) -> Facts:
    if exponent % 2 == 0 and not facts.nonnegative:
        facts = _absolute(facts)
    if not facts.nonnegative:
        return Facts()
    # The result is a power of a convex function that is not negative: of the tensor, or of its square root.
    power = 2 * exponent if facts.convex_root else exponent if facts.convex else 0
    return Facts(power >= 1, nonnegative=True, convex_root=power >= 2)
