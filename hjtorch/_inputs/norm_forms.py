"""Reading a norm or a squared norm out of the torch operations of a plain function.

The function runs once, and each tensor that depends on its argument is kept as a formula. So the result is a
proof, and its tensors have the derivatives of those that the function uses. An operation that has no rule
here ends the attempt.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hjtorch._inputs.composition import METADATA, operation_name, tensors_in
from hjtorch._inputs.functions import Function, call

# Selecting coordinates writes out their rows of the identity, if these have no more entries than this.
_MOST_ENTRIES = 2**22
# These take only the dtype and the device of a tensor: that of their second argument, or of their first.
_CONVERSIONS, _FACTORIES = {"to", "type_as"}, {"new_tensor", "new_ones", "new_zeros", "new_full"}


class NormForm(NamedTuple):
    """f(x) = sign phi(level) - radius + <slope, x>, where phi is the identity, or half the square.

    With y = matrix (x - center), the level is the 1- or 2-norm of y - upper, and lower equals upper. For
    order infinity it is the largest of y - upper and lower - y, and so may be a box or a polytope. The matrix
    is [m, n], or a diagonal as [n] or a number. None is the identity there, and 0 elsewhere.
    """

    order: float
    squared: bool = False
    sign: int = 1
    matrix: Any = None
    center: Any = None
    lower: Any = None
    upper: Any = None
    radius: Any = None
    slope: Any = None


class _Affine(NamedTuple):
    """matrix (x - center) - offset, with None as in `NormForm`."""

    rows: int
    matrix: Any = None
    center: Any = None
    offset: Any = None


class _Absolute(NamedTuple):
    inner: _Affine


class _Product(NamedTuple):
    first: _Affine
    second: _Affine
    weights: Any = None


class _Indices:
    """Those that `max` returns. They depend on the argument, but have no formula."""


class _Unknown(Exception):
    """The function is not of a form that these rules can follow."""


def recognise(
    function: Function,
    dim: int,
    device: torch.device,
    name: str,
    stand_ins: Mapping[int, Tensor] | None = None,
) -> NormForm | None:
    """The form of a function of [..., dim], with float64 tensors on this device, if it has one."""
    reader = _Reader(dim, torch.zeros(2, dim, dtype=torch.float64, device=device))
    try:
        call(lambda points: reader.run(function, points), reader.like, name, stand_ins)
    except Exception as error:
        if not (reader.stopped or isinstance(error, _Unknown)):
            raise
        return None
    return None if reader.stopped else reader.form


def _writes(name: str, options: dict[str, Any]) -> bool:
    """Whether an operation changes a tensor in place."""
    operators = "setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow"
    return name.endswith("_") or name in operators or options.get("out") is not None or "inplace" in options


def _times(a: Tensor | None, b: Tensor | None) -> Any:
    return b if a is None else a if b is None else a * b


def _plus(a: Tensor | None, b: Tensor | None) -> Any:
    return b if a is None else a if b is None else a + b


def _same_constant(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether either may stand for the other. Equal tensors that are trained may have other gradients."""
    if a is None or b is None or a.requires_grad or b.requires_grad:
        return a is b
    return torch.equal(a, b)


def _scale_rows(matrix: Tensor | None, factor: Tensor) -> Tensor:
    return _times(
        matrix, factor[:, None] if factor.ndim and matrix is not None and matrix.ndim == 2 else factor
    )


def _scaled(a: _Affine, factor: Tensor) -> _Affine:
    offset = None if a.offset is None else a.offset * factor
    return _Affine(a.rows, _scale_rows(a.matrix, factor), a.center, offset)


def _mapped(a: _Affine, matrix: Tensor) -> _Affine:
    """The affine function followed by a matrix [k, rows]."""
    product = matrix @ a.matrix if a.matrix is not None and a.matrix.ndim == 2 else _times(matrix, a.matrix)
    offset = None if a.offset is None else matrix @ a.offset.expand(a.rows)
    return _Affine(len(matrix), product, a.center, offset)


def _sign(factor: Tensor) -> int:
    """The sign of all the entries. A trained entry must not be 0, where it has no derivative."""
    least, most = (factor.item(),) * 2 if factor.ndim == 0 else map(float, factor.detach().aminmax())
    if least > 0 or (least == 0 < most and not factor.requires_grad):
        return 1
    if most < 0:
        return -1
    raise _Unknown


def _norm(a: _Affine, order: float, squared: bool = False) -> NormForm:
    return NormForm(order, squared, 1, a.matrix, a.center, a.offset, a.offset)


def _stretched(form: NormForm, factor: Tensor | float) -> NormForm:
    """With its level multiplied by a positive number."""
    matrix = factor if form.matrix is None else form.matrix * factor
    upper = None if form.upper is None else form.upper * factor
    return form._replace(matrix=matrix, lower=upper if form.lower is form.upper else form.lower, upper=upper)


def _stacked(a: NormForm, b: NormForm, order: float) -> NormForm:
    """The norm of this order over the rows of two norms. One that has a single row is of every order."""
    offsets = []
    for form in a, b:
        is_full = form.matrix is not None and form.matrix.ndim == 2
        if not is_full or form.lower is not form.upper or (form.order != order and len(form.matrix) > 1):
            raise _Unknown
        moved = None if form.center is None else (form.matrix * form.center).sum(1)
        offsets.append(_plus(form.upper, moved))
    if (a.squared, a.sign) != (b.squared, b.sign):
        raise _Unknown
    offset = None
    if any(each is not None for each in offsets):
        zeros = (form.matrix.new_zeros(len(form.matrix)) for form in (a, b))
        offset = torch.cat(list(map(_plus, zeros, offsets)))
    radius, slope = _plus(a.radius, b.radius), _plus(a.slope, b.slope)
    matrix = torch.cat([a.matrix, b.matrix])
    return NormForm(order, a.squared, a.sign, matrix, None, offset, offset, radius, slope)


class _Reader(TorchFunctionMode):
    def __init__(self, dim: int, like: Tensor) -> None:
        super().__init__()
        self.dim, self.like = dim, like
        self.stopped = False  # The function may catch `_Unknown`, and go on as it otherwise would not.
        self.formulas: dict[int, tuple[Tensor, Any]] = {}  # It holds each tensor, so no id is used again.

    def run(self, function: Function, points: Tensor) -> Tensor:
        self.formulas[id(points)] = points, _Affine(self.dim)
        with self:
            values = function(points)
        self.form = self._as_form(self._formula(values))
        return values

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._follow(func, args, kwargs or {})
        except _Unknown:
            self.stopped = True
            raise

    def _follow(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operation_name(func)
        if name in METADATA:
            return func(*args, **kwargs)
        inputs = args[:1] if name in _CONVERSIONS else args[1:] if name in _FACTORIES else args
        tensors = tensors_in((inputs, tuple(kwargs.values())))
        if not any(id(a) in self.formulas for a in tensors):
            # A formula may hold the tensor that changes.
            if len(self.formulas) > 1 and _writes(name, kwargs):
                raise _Unknown
            return func(*args, **kwargs)
        formula = self._rule(
            name, args, {key: a for key, a in kwargs.items() if a is not None and a is not False}
        )
        result = func(*args, **kwargs)
        value = result[0] if name == "max" else result
        rows = (
            1
            if isinstance(formula, NormForm)
            else (formula if isinstance(formula, _Affine) else formula[0]).rows
        )
        if value.shape != (2, rows) and (value.shape, rows) != ((2,), 1):
            raise _Unknown
        self.formulas[id(value)] = value, formula
        if name == "max":
            self.formulas[id(result[1])] = result[1], _Indices()
        return result

    def _formula(self, value: Any) -> Any:
        formula = self.formulas.get(id(value), (None, None))[1]
        if isinstance(formula, _Indices):
            raise _Unknown
        return formula

    def _constant(self, value: Any, most_axes: int) -> Tensor:
        """A factor or a term that all points share. One that has a row for each point has too many axes."""
        if isinstance(value, int | float):
            return self.like.new_full((), value)
        if not isinstance(value, Tensor) or id(value) in self.formulas or value.is_complex():
            raise _Unknown
        value = value.reshape(()) if value.ndim == 1 == len(value) and most_axes < 2 else value
        if value.ndim > most_axes:
            raise _Unknown
        return value.double()  # `call` gives the stand-in, on the device of the points.

    def _rule(self, name: str, args: Any, options: dict[str, Any]) -> Any:
        if not args or options.keys() - {"dim", "axis", "keepdim", "keepdims", "p", "ord"}:
            raise _Unknown
        if name in ("add", "radd", "sub", "rsub", "mul", "rmul") and len(args) == 2:
            return self._arithmetic(name, *args)
        first, rest = self._formula(args[0]), args[1:]
        axes = 0 if isinstance(first, NormForm) else args[0].ndim - 1 if first else 0
        if name in ("div", "truediv") and len(rest) == 1:
            return self._multiplied(first, 1 / self._constant(rest[0], axes))
        if name == "maximum" and len(rest) == 1 and first and self._formula(rest[0]):
            a, b = self._as_form(first), self._as_form(self._formula(rest[0]))
            if a.squared or a.sign < 0 or any(f.radius is not None or f.slope is not None for f in (a, b)):
                raise _Unknown
            return _stacked(a, b, math.inf)
        if name == "neg":
            return self._multiplied(first, self._constant(-1, 0))
        if name == "abs" and isinstance(first, _Affine):
            return _Absolute(first)
        if name in ("square", "sqrt") or (name == "pow" and rest and isinstance(rest[0], int | float)):
            return self._power(first, rest[0] if name == "pow" else 2 if name == "square" else 0.5)
        if name in ("matmul", "linear") and axes and rest:
            return self._linear(first, self._constant(rest[0], 2), name == "linear", *rest[1:])
        if name == "getitem" and axes and isinstance(first, _Affine):
            return self._selected(first, rest[0])
        is_norm = name in ("norm", "vector_norm")
        order = (rest[0] if rest else options.get("p", options.get("ord"))) if is_norm else None
        axis = rest[is_norm] if len(rest) > is_norm else options.get("dim", options.get("axis"))
        if not (axes and isinstance(axis, int) and axis in (1, -1)):
            raise _Unknown
        return self._reduced(name if not is_norm else 2 if order in (None, "fro") else order, first)

    def _arithmetic(self, name: str, left: Any, right: Any) -> Any:
        if name == "rsub":
            name, left, right = "sub", right, left
        a, b = self._formula(left), self._formula(right)
        minus = self._constant(-1, 0) if name == "sub" else None
        if a is None:
            if minus is not None:
                return self._shifted(self._multiplied(b, minus), left, right)
            a, left, right = b, right, left
        elif b is not None:
            if left.shape != right.shape:
                raise _Unknown
            if name.endswith("mul"):
                if not (isinstance(a, _Affine) and isinstance(b, _Affine)):
                    raise _Unknown
                return _Product(a, b)
            return self._sum(a, b if minus is None else self._multiplied(b, minus))
        if name.endswith("mul"):
            return self._multiplied(a, self._constant(right, 0 if isinstance(a, NormForm) else left.ndim - 1))
        return self._shifted(a, right, left, subtract=minus is not None)

    def _shifted(self, formula: Any, constant: Any, tensor: Tensor, subtract: bool = False) -> Any:
        """The formula of `tensor`, plus or minus a constant."""
        term = self._constant(constant, tensor.ndim - 1 if isinstance(formula, _Affine) else 0)
        term = term if subtract else -term
        if not isinstance(formula, _Affine):
            form = self._as_form(formula)
            return form._replace(radius=_plus(form.radius, term))
        if formula.matrix is None:
            return formula._replace(center=_plus(formula.center, term))
        return formula._replace(offset=_plus(formula.offset, term))

    def _sum(self, a: Any, b: Any) -> NormForm:
        """Of a form and an affine function, of two 1-norms, or of two squared 2-norms."""
        a, b = (b, a) if isinstance(a, _Affine) else (a, b)
        if not isinstance(b, _Affine):
            a, b = self._as_form(a), self._as_form(b)
            return _stacked(a, b, 2.0 if a.squared else 1.0)
        if b.rows != 1:
            raise _Unknown
        form, slope = self._as_form(a), _mapped(b, self.like.new_ones(1, 1)).matrix[0]
        lowered = _plus(None if b.center is None else (slope * b.center).sum(), b.offset)
        radius = _plus(form.radius, None if lowered is None else lowered.reshape(()))
        return form._replace(radius=radius, slope=_plus(form.slope, slope))

    def _multiplied(self, formula: Any, factor: Tensor) -> Any:
        if isinstance(formula, _Affine):
            return _scaled(formula, factor)
        if isinstance(formula, _Product):
            return formula._replace(weights=_times(formula.weights, factor))
        sign = _sign(factor)
        if isinstance(formula, _Absolute) and sign > 0:
            return _Absolute(_scaled(formula.inner, factor))
        form, size = self._as_form(formula), factor if sign > 0 else -factor
        radius, slope = (None if a is None else a * factor for a in (form.radius, form.slope))
        form = _stretched(form, size.sqrt() if form.squared else size)
        return form._replace(sign=sign * form.sign, radius=radius, slope=slope)

    def _power(self, formula: Any, exponent: float) -> Any:
        inner = formula.inner if isinstance(formula, _Absolute) else formula
        if exponent == 2 and isinstance(inner, _Affine):
            return _Product(inner, inner)
        form = self._as_form(formula)
        is_norm = form.radius is None and form.slope is None and form.lower is form.upper and form.sign > 0
        if not is_norm or exponent != (0.5 if form.squared else 2):
            raise _Unknown
        factor = self._constant(0.5**0.5 if form.squared else 2**0.5, 0)
        return _stretched(form, factor)._replace(squared=not form.squared)

    def _linear(self, formula: Any, matrix: Tensor, transposed: bool, bias: Any = None) -> Any:
        if matrix.ndim == 1 and bias is None:
            return self._reduced("sum", self._multiplied(formula, matrix))
        if not isinstance(formula, _Affine) or matrix.ndim != 2:
            raise _Unknown
        matrix = matrix if transposed else matrix.T
        if matrix.shape[1] != formula.rows:
            raise _Unknown
        mapped = _mapped(formula, matrix)
        return (
            mapped if bias is None else mapped._replace(offset=_plus(mapped.offset, -self._constant(bias, 1)))
        )

    def _selected(self, formula: _Affine, index: Any) -> _Affine:
        if not (isinstance(index, tuple) and len(index) == 2 and not tensors_in(index)):
            raise _Unknown
        if index[0] not in (..., slice(None)) or not isinstance(index[1], int | slice):
            raise _Unknown
        every = torch.arange(formula.rows, device=self.like.device)
        chosen = every[index[1]].view(-1, 1)
        if not 0 < len(chosen) * formula.rows <= _MOST_ENTRIES:
            raise _Unknown
        return _mapped(formula, (chosen == every).double())

    def _reduced(self, reduction: Any, formula: Any) -> Any:
        """Over the coordinates, by "sum", by "amax" or "max", or by the norm of this order."""
        if isinstance(formula, _Absolute) and reduction in ("sum", "amax", "max"):
            return _norm(formula.inner, 1 if reduction == "sum" else math.inf)
        if isinstance(formula, _Product) and reduction == "sum":
            return self._quadratic(formula)
        if not isinstance(formula, _Affine):
            raise _Unknown
        if reduction == "sum":
            return _mapped(formula, self.like.new_ones(1, formula.rows))
        if reduction in ("amax", "max"):
            return _norm(formula, math.inf)._replace(lower=self._constant(-math.inf, 0))
        if reduction not in (1, 2, math.inf):
            raise _Unknown
        return _norm(formula, float(reduction))

    def _quadratic(self, product: _Product) -> NormForm:
        a, b, weights = product
        weights = self._constant(2, 0) if weights is None else 2 * weights
        if a is not b:
            if not _same_constant(a.center, b.center) or a.offset is not None or b.offset is not None:
                raise _Unknown
            full = [each.matrix is not None and each.matrix.ndim == 2 for each in (a, b)]
            if any(full):
                a, b = (a, b) if full[0] else (b, a)
                square = _mapped(_scaled(b, weights), a.matrix.T).matrix
                sign = 1 if square.trace() > 0 else -1
                root, failed = torch.linalg.cholesky_ex((square + square.T) * (sign / 2), upper=True)
                # The factor of a matrix that is singular but for rounding would describe that rounding.
                if failed or (root.diag().square() < 1e-11 * square.diag().abs()).any():
                    raise _Unknown
                return NormForm(2, True, sign, root, a.center)
            a, weights = _Affine(a.rows, None, a.center), _times(_times(weights, a.matrix), b.matrix)
        sign = _sign(weights)
        return _norm(_scaled(a, weights.abs().sqrt()), 2, True)._replace(sign=sign)

    def _as_form(self, formula: Any) -> NormForm:
        if isinstance(formula, _Absolute | _Product) and formula[0].rows == 1:
            return self._reduced("sum", formula)
        if not isinstance(formula, NormForm):
            raise _Unknown
        return formula
