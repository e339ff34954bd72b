"""The automatic preconditioners of conjugate gradients: which one a step uses, and when it is renewed."""

import math
from functools import partial

import torch

from hjtorch.optim import _kronecker, _offsets
from hjtorch.optim._cg import BASIS_ELEMENTS
from hjtorch.optim._dense_layers import DenseLayers
from hjtorch.optim._graph import attempt
from hjtorch.optim._report import PreconditionerName
from hjtorch.optim._search import Found
from hjtorch.optim._step import Step
from hjtorch.optim._systems import IterativeSystem

QUICK_SOLVE = 5  # the iterations that CG is assumed to need at least
# A solve of this many iterations switches Kronecker factors on. Until then plain CG does better: in
# directions of low curvature, early steps fit what later steps have to undo, or saturate activations.
SLOW_SOLVE = 15
RENEWAL = 2.5  # times the cost of the factors of dense layers, which CG spends before they are renewed
REFRESH = 3  # steps between updates of the factors that are learnt from products
PATIENCE = 2  # of CG with either kind of factors
WORTH = 3  # the most steps with the factors of dense layers that one with a Jacobian is taken to replace
PAIRS = 100  # the most directions of earlier solves that are kept
FRESH_SOLVE = 2  # the iterations that CG needs with a new estimate for offsets
_FACTORS = "left", "right", "left_covariance", "right_covariance", "eigenvalues"


class PreconditionedStep(Step):
    """The part of a full-batch step that keeps preconditioners in the state."""

    norm: float  # of the gradient

    def _precondition(self, system: IterativeSystem) -> PreconditionerName | None:
        if self._use_offsets(system):
            return "offsets"
        shared, space = self.shared, self.space
        pairs = [state.get("pairs") for state in self.states]
        if self._recycles and all(x is not None and x.shape[1] == shared.get("pairs") for x in pairs):
            system.pairs, system.options["stall"] = torch.cat(pairs, 2), 0  # type: ignore[arg-type]
        elif "last_step" in self.states[0] and self.settings["max_cg"] > 1:
            system.guess = self._read("last_step")
        if "biases" in shared and not self._has_factors():
            self._forget_layers()
        if shared.get("layers_due", math.inf) <= 0:
            self._read_layers(system)
        if "layer_cost" not in shared and shared["step"] >= shared.get("probed", math.inf) + REFRESH:
            for repeat in range(1 if "eigenvalues" in self.states[0] else 2):
                seed = 2 * shared["step"] + repeat
                self.states = _kronecker.probe(system.scaled_product, space, self.states, seed) or self.states
            shared["probed"] = shared["step"]
        if not self._has_factors():
            return None
        system.preconditioner = partial(_kronecker.inverse, space, self.states, self._biases)
        system.options["patience"] = PATIENCE
        return "kronecker"

    def _note_solve(self, system: IterativeSystem, found: Found, loss: float) -> None:
        """After a step with no Jacobian, which started at this loss."""
        shared, iterations = self.shared, system.solutions[-1].iterations
        shared["cg_iterations"], shared["progress"] = iterations, (loss - found.value) / (abs(loss) or 1)
        if self._recycles:
            self._keep_pairs(system, found.foreseen)
        if "layers_due" in shared:  # the iterations until the layers are read again
            shared["layers_due"] -= iterations
        elif iterations >= SLOW_SOLVE:
            shared["layers_due"] = 0
        if iterations >= SLOW_SOLVE * (1 if system.pairs is None else 3):
            shared.setdefault("probed", -REFRESH)

    def _expected_iterations(self) -> int:
        """The CG iterations that a Jacobian would replace.

        With the factors of dense layers a solve stalls soon, so slow progress counts too.
        """
        iterations = max(QUICK_SOLVE, self.shared.get("cg_iterations", 0))
        progress = self.shared["progress"] if "biases" in self.shared else 1
        return int(iterations / min(max(progress, 1 / WORTH), 1))

    @property
    def _biases(self) -> list[int]:
        return self.shared.get("biases") or [-1] * len(self.states)

    def _has_factors(self) -> bool:
        """Whether they cover the parameters, some of which may have been frozen or released since."""
        biases, sizes = self._biases, [*self.space.sizes, 0]
        return len(biases) == len(self.states) and all(
            i in biases or ("eigenvalues" in state and state["eigenvalues"].numel() == sizes[i] + sizes[bias])
            for i, (state, bias) in enumerate(zip(self.states, biases, strict=True))
        )

    def _drop(self, *keys: str) -> None:
        self.states = [{key: x for key, x in state.items() if key not in keys} for state in self.states]

    def _forget_layers(self) -> None:
        self.shared.pop("layer_cost", None)
        if self.shared.pop("biases", None):
            self._drop(*_FACTORS)
            self.shared["layers_due"] = 0

    def _read_layers(self, system: IterativeSystem) -> None:
        """Renew the factors of a model of dense layers. Costly ones first wait until CG has spent as much."""
        shared = self.shared
        suitable = not self.objective.differences and not self.ranks.numbers((system.units != 1).sum())[0]
        if not (suitable and (dense := DenseLayers(self.objective)).layers):
            self._forget_layers()
            shared["layers_due"] = 10 * SLOW_SOLVE * shared["step"]
            return
        first, shared["layer_cost"] = "layer_cost" not in shared, (cost := dense.cost())
        shared["layers_due"] = cost - shared["cg_iterations"]
        if first and shared["layers_due"] > 0:
            return
        shared["layers_due"] = RENEWAL * cost
        if factors := attempt(lambda: dense.factors(self.norm, system.decay)):
            self._drop(*_FACTORS)
            shared["biases"] = biases = [-1] * len(self.states)
            for layer, state in zip(dense.layers, factors, strict=True):
                self.states[layer.weight] |= state
                biases[layer.weight] = layer.bias

    def _use_offsets(self, system: IterativeSystem) -> bool:
        """An estimate is kept until a new one would save more products than it costs."""
        size, iterations = self.space.size, self.shared.get("cg_iterations", 0)
        rows = [state.get("offset_hessian") for state in self.states]
        known = [x for x in rows if x is not None and x.shape[1] == size]
        matrix = torch.cat(known) if len(known) == len(rows) else None
        saving = max(iterations, QUICK_SOLVE) if matrix is None else iterations - FRESH_SOLVE
        if (fresh := _offsets.estimate(self.objective, saving)) is not None:
            parts = zip(self.states, (matrix := fresh).split(self.space.sizes), strict=True)
            self.states = [state | {"offset_hessian": x} for state, x in parts]
        if matrix is None or (fresh is None and iterations >= 3 * SLOW_SOLVE):
            self._drop("offset_hessian")
            return False
        system.preconditioner, system.options["stall"] = partial(_offsets.inverse, matrix), 0
        return True

    @property
    def _recycles(self) -> bool:
        """Whether CG's directions precondition the next solves. For matrices, Kronecker factors do better."""
        vectors = all(max(shape, default=1) == math.prod(shape) for shape in self.space.shapes)
        return vectors and not self.box and "offset_hessian" not in self.states[0]

    def _keep_pairs(self, system: IterativeSystem, foreseen: bool) -> None:
        """They stay useful only while the curvature changes slowly."""
        last, most = system.solutions[-1], min(PAIRS, BASIS_ELEMENTS // self.space.size // 4)
        self.shared["pairs"] = 0
        if foreseen and most and len(last.directions):
            pairs = torch.stack([last.directions, last.images])
            pairs = (pairs if system.pairs is None else torch.cat([system.pairs, pairs], 1))[:, -most:]
            parts = zip(self.states, pairs.split(self.space.sizes, 2), strict=True)
            self.states, self.shared["pairs"] = [state | {"pairs": x} for state, x in parts], pairs.shape[1]
