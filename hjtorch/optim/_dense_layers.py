"""Kronecker factors of dense layers, read from the graph (K-FAC; Martens and Grosse, 2015).

Let a layer compute W a for each row a of its input, and let s be the gradient that reaches that result from
a random vector with the covariance ∇²ℓ. Then the block of G for W is Σ E[s sᵀ] ⊗ a aᵀ, which is approximated
by (Σ s sᵀ) ⊗ (Σ ‖s‖² a aᵀ / Σ ‖s‖²). A bias is the weight of one more input, which is 1.
"""

import math
from collections import Counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hjtorch._torch_private import factor_slots, is_transpose
from hjtorch.optim._curvature import Linearisation
from hjtorch.optim._graph import Edge, leaf_of, pull_back, walk
from hjtorch.optim._head import Head
from hjtorch.optim._kronecker import MAX_SIDE
from hjtorch.optim._objective import Objective
from hjtorch.optim._space import State, wide
from hjtorch.optim._uses import product_rows

FLOOR = 1e-6
SAMPLES = 3  # rows for each result of a layer, with fewer of which Σ s sᵀ is too noisy and keeps its diagonal
EIGH = 40  # the time of an eigendecomposition of size n, in n³ multiply-adds
OVERHEAD = 2e6  # the time that Python spends on one layer in a product, in multiply-adds


class Layer(NamedTuple):
    """Parameters are named by their places in the space."""

    weight: int
    bias: int  # −1 if it has none
    flipped: int  # 1 if the weight is laid out as [inputs, results]


def _find(head: Head) -> dict[Layer, tuple[Edge, int]]:
    """The matrix products with a parameter that nothing else uses, each with its result and that slot."""
    space, edges = head.space, list(walk(head.cuts))
    readers = Counter(below for node in {node for node, _ in edges} for below, _ in node.next_functions)
    index = {id(p): i for i, p in enumerate(space.params)}
    found = {}
    for edge in edges:
        inputs, slots = [node for node, _ in edge[0].next_functions], factor_slots(edge[0])
        for slot in slots:
            if (node := inputs[slot]) is None or readers[node] > 1:
                continue
            transposed = is_transpose(node)
            node = node.next_functions[0][0] if transposed else node
            weight = index.get(id(leaf_of(node)), -1)
            if weight < 0 or readers[node] > 1 or len(space.shapes[weight]) > 2:
                continue
            flipped = int((slot == slots[1]) != transposed)
            bias = index.get(id(leaf_of(inputs[0])), -1) if slot == 2 and readers[inputs[0]] == 1 else -1
            fits = bias >= 0 and space.shapes[bias] == (space.shapes[weight][flipped],)
            found[Layer(weight, bias if fits else -1, flipped)] = edge, slot
    return found


class DenseLayers:
    """The layers that all closures and ranks have in common, if every parameter belongs to one of them.

    Attributes:
        layers: those, or none.
        rows: for each, the rows of its input, over all closures and ranks.
        sides: for each, the number of its results and of its inputs.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective, space = objective, objective.space
        count = len(space.params)

        def describe(i: int, linearisation: Linearisation) -> Tensor:
            table = torch.zeros(count, 3, dtype=torch.long, device="cpu")
            for layer, ((node, _), slot) in _find(objective.convex_head(i, linearisation)).items():
                rows, inputs = product_rows(node, slot), (*space.shapes[layer.weight], 1)[1 - layer.flipped]
                if rows.layout == torch.strided and rows.shape[1] == inputs:
                    table[layer.weight] = table.new_tensor([len(rows), layer.bias, layer.flipped])
            return table

        def compute() -> list[int]:
            return torch.stack(objective.each_linearisation(describe)).flatten().tolist()

        lists = objective.ranks.gather(compute, 3 * count * len(objective.curvature_closures))
        tables = torch.tensor(lists, device="cpu").view(-1, count, 3)
        common = tables[..., 0].all(0) & (tables == tables[0])[..., 1:].all((0, 2))
        self.layers = [Layer(i, *tables[0, i, 1:].tolist()) for i in common.nonzero()[:, 0].tolist()]
        if len(self.layers) + sum(layer.bias >= 0 for layer in self.layers) < count:
            self.layers = []
        self.rows = [int(tables[:, layer.weight, 0].sum()) for layer in self.layers]
        shapes = [(*space.shapes[layer.weight], 1) for layer in self.layers]
        self.sides = [
            (shape[layer.flipped], shape[1 - layer.flipped] + (layer.bias >= 0))
            for layer, shape in zip(self.layers, shapes, strict=True)
        ]

    def _bases(self) -> list[tuple[bool, bool]]:
        """For each layer, whether its results and its inputs get a whole factor, not just a diagonal."""
        pairs = zip(self.rows, self.sides, strict=True)
        return [(1 < m <= min(MAX_SIDE, rows / SAMPLES), 1 < n <= MAX_SIDE) for rows, (m, n) in pairs]

    def cost(self) -> float:
        """The time of `factors`, in curvature products."""
        product, own = 0.0, 0.0
        for rows, sides, bases in zip(self.rows, self.sides, self._bases(), strict=True):
            product += OVERHEAD + rows * (4 * math.prod(sides) + 50 * sum(sides))
            own += 3 * OVERHEAD + sum(
                n * n * (rows + EIGH * n) * b for n, b in zip(sides, bases, strict=True)
            )
        return 1 + own / product

    def factors(self, gradient_norm: float, decay: Tensor | None) -> list[State] | None:
        """Each layer's state for `_kronecker.inverse`, or None if that is not finite."""
        objective, space, bases = self.objective, self.objective.space, self._bases()
        shapes = [
            (n, n) if b else (n,)
            for sides, whole in zip(self.sides, bases, strict=True)
            for n, b in zip(sides, whole, strict=True)
        ]
        sizes = [*map(math.prod, shapes), len(space.params)]

        def sums(i: int, linearisation: Linearisation) -> Tensor:
            head = objective.convex_head(i, linearisation)
            found, (seeds, penalties) = _find(head), _draw(head, gradient_norm * objective.ranks.count)
            places = [found[layer] for layer in self.layers]
            gradients = pull_back(head.cuts, [edge for edge, _ in places], seeds)
            parts = []
            for layer, (edge, slot), gradient, whole in zip(
                self.layers, places, gradients, bases, strict=True
            ):
                a, s = (product_rows(edge[0], slot, x).to(penalties) for x in (None, gradient))
                a = (a if layer.bias < 0 else F.pad(a, (0, 1), value=1)) * s.norm(dim=1, keepdim=True)
                parts += [x.T @ x if b else x.square().sum(0) for x, b in zip((s, a), whole, strict=True)]
            return torch.cat([*(x.flatten() for x in parts), penalties])

        total = objective.ranks.mean(lambda: objective.sum_linearised(sums), sum(sizes))
        if not total.isfinite().all():
            return None
        *parts, penalties = total.split(sizes)
        if decay is not None:
            penalties = penalties + torch.stack([x.mean() for x in space.views(decay)])
        spectra = [_spectrum(x.view(shape)) for x, shape in zip(parts, shapes, strict=True)]
        return [
            _state(layer, results, inputs, penalties[layer.weight])
            for layer, results, inputs in zip(self.layers, spectra[::2], spectra[1::2], strict=True)
        ]


def _draw(head: Head, scale: float) -> tuple[list[Tensor], Tensor]:
    """A random vector for the outputs, and the mean curvature of each parameter's penalty.

    The vector's covariance is ∇²ℓ if that is diagonal, and otherwise of the same size. Its signs come from
    the third digit of each output's slope over `scale`, so they do not depend on the order of the batch, nor
    on how it is split among closures and ranks.
    """
    space, count = head.space, len(head.cuts)
    digits = (head.outputs.join(head.output_slopes) / scale).abs_().log_().mul_(500).sin_().nan_to_num_(1)
    signs = head.outputs.split(digits.sign_())
    own = space.split(space.random(0).sign()) if head.direct else []
    images = head.hessian(head.tangents(signs, own))
    image = head.outputs.join(images[:count])
    penalties = torch.zeros(len(space.params), dtype=space.dtype, device=space.device)
    for i, x, y in zip(head.direct, head.tangents([], own), images[count:], strict=True):
        if x is not None and y is not None:
            penalties[i] = (x * y.to_dense()).mean().abs()
    return [_root(x) for x in head.outputs.split(image)], penalties


def _root(image: Tensor) -> Tensor:
    """The signed root of each entry. Where they sum to zero along an axis, as for a softmax, the roots do."""
    if image.is_complex():
        return torch.complex(_root(image.real), _root(image.imag))
    root = image.abs().sqrt_().copysign_(image)
    for axis in range(1, image.dim()):
        balanced = image.sum(axis, True).abs_() < 1e-3 * image.abs().sum(axis, True)
        excess = root.sum(axis, True) / root.abs().sum(axis, True)
        root -= root.abs() * excess.where(balanced, 0)
    return root


def _spectrum(factor: Tensor) -> tuple[Tensor, Tensor | None]:
    if factor.dim() == 1:
        return factor, None
    values, basis = torch.linalg.eigh(wide(factor))  # float32 can fail on the zero rows of dead units
    return values.clamp_min_(0).to(factor), basis.to(factor)


def _state(
    layer: Layer, results: tuple[Tensor, Tensor | None], inputs: tuple[Tensor, Tensor | None], penalty: Tensor
) -> State:
    results = results[0] / results[0].sum().clamp_min(torch.finfo(penalty.dtype).tiny), results[1]
    (rows, left), (columns, right) = (inputs, results) if layer.flipped else (results, inputs)
    eigenvalues = torch.outer(rows, columns)
    eigenvalues += FLOOR * eigenvalues.mean() + penalty
    bases = {"left": left, "right": right}
    return {key: x for key, x in bases.items() if x is not None} | {"eigenvalues": eigenvalues}
