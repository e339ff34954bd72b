"""The optimiser: its options, its state, and a step that happens whole or not at all."""

import math
import warnings
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hjtorch.optim._bounds import check_bounds
from hjtorch.optim._closure import EXAMPLE, Cache, Closure
from hjtorch.optim._edits import Edits
from hjtorch.optim._misuse import OutsideGradients
from hjtorch.optim._newton import NewtonStep
from hjtorch.optim._objective import Objective
from hjtorch.optim._ranks import Ranks
from hjtorch.optim._report import StepReport
from hjtorch.optim._space import Preconditioner, Space
from hjtorch.optim._stochastic import StochasticStep

Closures = Closure | list[Closure] | tuple[Closure, ...]
Bound = float | Tensor | None

MAX_MEMORY = 8e8
_PER_GROUP = ("lr", "weight_decay", "momentum", "bounds")
_RULES = {
    "lr": ("finite and at least 0", lambda x: 0 <= x < math.inf),
    "weight_decay": ("finite and at least 0", lambda x: 0 <= x < math.inf),
    "momentum": ("in [0, 1)", lambda x: 0 <= x < 1),
    "damping": ("finite and at least 0", lambda x: 0 <= x < math.inf),
    "max_cg": ("an integer of at least 1", lambda x: isinstance(x, int) and x >= 1),
    "max_memory": ("a number of bytes, at least 0", lambda x: x >= 0),
    "trust": ("finite and above 0", lambda x: 0 < x < math.inf),
    "curvature_every": (
        "None or an integer of at least 0",
        lambda x: x is None or (isinstance(x, int) and x >= 0),
    ),
}
_WARNINGS = {
    "not finite": "the loss, its gradient or its curvature is not finite. Check the batch for NaN and inf.",
    "line search failed": "the line search found no lower loss. Either the closure gives another loss on "
    "every call (mini-batches need stochastic=True), or the loss has a kink here, or its gradient is wrong, "
    "as after a detach(), or a parameter lies on a plateau and needs a better guess.",
}


class HessianFree(torch.optim.Optimizer):
    """Newton's method from curvature products, for full batches or mini-batches.

    With g the gradient and G the Hessian or the Gauss-Newton matrix, a full-batch step solves
    (G + λ) δ = −g, bends and shortens δ until the loss falls, and adapts λ. For a sum of squares it factors
    the exact matrix where that pays, and otherwise it uses conjugate gradients. A stochastic step takes one
    preconditioned iteration, whose length comes from the curvature along it. Neither needs a tuned `lr`.

    Args:
        params: real tensors of any shape, or groups of them, which may set their own `lr`, `weight_decay`,
            `bounds` and `momentum`.
        lr: a factor on the step, for schedulers. At 0 a group is frozen.
        stochastic: set it if each step sees a different batch.
        weight_decay: full batch, adds ½ weight_decay ‖w‖² to the loss; stochastic, decoupled as in AdamW.
        bounds: (lower, upper), each a number, a tensor or None. The parameters are kept between them.
        preconditioner: "auto" chooses one. A function receives a list of tensors shaped like the trainable
            parameters and returns M⁻¹ applied to them. None is plain CG.
        convexify: where the closure returns only the loss, use the Gauss-Newton matrix of the convex terms
            in it. In a full batch, a loss that is no sum of squares keeps its Hessian until that shows
            negative curvature.
        process_group: minimise the mean of these ranks' losses, from the first rank's parameters.
        damping: full batch. λ starts at this fraction of the curvature along the gradient; 0 keeps it at 0.
        max_cg: full batch. The most CG iterations in a solve.
        max_memory: full batch. The bytes that the Jacobian and its factor may take.
        momentum: stochastic. The decay of the gradient's running average, which rises to this value during a
            run. By default 0.99. With `curvature_every` it is constant, and by default 0.9.
        trust: stochastic. The bound on δᵀG δ, for a loss of order 1. By default it starts at 0.2 and falls
            during a run. It is constant with `curvature_every` (0.01), and without `average` (0.1), where a
            scheduler is expected to shrink the steps.
        curvature_every: stochastic. By default the curvature is measured less often as a run goes on, and
            later an update collects the batches of several steps. With a number, every step is an update,
            and the curvature is measured every this many; with 0 never, and `lr` is the step size.
        average: stochastic. Between steps the parameters hold a running average of the iterates, which
            does the work of a schedule. The closure sees the latest iterate.

    Attributes:
        last_step: a `StepReport` of the latest step.

    Example:
        >>> w = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
        >>> optimizer = HessianFree([w])
        >>> for _ in range(40):
        ...     loss = optimizer.step(lambda: 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2)
        >>> [round(x, 9) for x in w.tolist()]
        [1.0, 1.0]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        stochastic: bool = False,
        weight_decay: float = 0.0,
        bounds: tuple[Bound, Bound] | None = None,
        preconditioner: Preconditioner | Literal["auto"] | None = "auto",
        convexify: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
        damping: float = 0.1,
        max_cg: int = 250,
        max_memory: float = MAX_MEMORY,
        momentum: float | None = None,
        trust: float | None = None,
        curvature_every: int | None = None,
        average: bool = True,
    ) -> None:
        if not (preconditioner is None or callable(preconditioner) or preconditioner == "auto"):
            raise ValueError(f'preconditioner must be "auto", None or a function; got {preconditioner!r}.')
        self.preconditioner, self.process_group = preconditioner, process_group
        self.last_step: StepReport | None = None
        self._cache, self._edits, self._outside = Cache(), Edits(), OutsideGradients()
        if momentum is None:
            momentum = 0.99 if curvature_every is None else 0.9
        if trust is None:
            trust = (0.2 if curvature_every is None else 0.01) if average else 0.1
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "bounds": bounds,
            "stochastic": stochastic,
            "convexify": convexify,
            "damping": damping,
            "max_cg": max_cg,
            "max_memory": max_memory,
            "trust": trust,
            "curvature_every": curvature_every,
            "average": average,
        }
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("preconditioner", "process_group", "last_step")}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_habits"})
        for options in self.defaults, *self.param_groups:  # Version 0.1 had neither.
            options.setdefault("bounds", None)
            options.setdefault("max_memory", MAX_MEMORY)
        self._cache, self._edits, self._outside = Cache(), Edits(), OutsideGradients()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name, default in self.defaults.items():
            value = param_group.get(name, default)
            if name not in _PER_GROUP and value != default:
                raise ValueError(
                    f"{name} applies to all parameters, but a group sets it to {value!r}. "
                    f"Pass it to HessianFree; a group may set {', '.join(_PER_GROUP)}."
                )
            if name in _RULES and not _RULES[name][1](value):
                raise ValueError(f"{name} must be {_RULES[name][0]}; got {value!r}.")
        super().add_param_group(param_group)
        params = self.param_groups[-1]["params"]
        try:
            _check_params(params)
            check_bounds(self.param_groups[-1]["bounds"], params)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        if self.process_group is not None:
            for p in params:
                copy = p.detach().contiguous()
                dist.broadcast(copy, group=self.process_group, group_src=0)
                p.detach().copy_(copy)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state, after any pre-hooks. Options that it lacks, and bounds if it has none, are kept."""
        loaded: dict[str, Any] = {}

        def check(_: object, state: dict[str, Any]) -> dict[str, Any]:
            saved, own = state["param_groups"][0].get("stochastic"), self.defaults["stochastic"]
            if saved != own:
                source = "another optimiser" if saved is None else f"HessianFree(stochastic={saved})"
                raise ValueError(f"state_dict is from {source}, but this is HessianFree(stochastic={own}).")
            loaded.update(state, param_groups=[dict(group) for group in state["param_groups"]])
            for group, present in zip(loaded["param_groups"], self.param_groups, strict=False):
                group.update({name: present[name] for name in self.defaults if name not in group})
                if group["bounds"] is None:
                    group["bounds"] = present["bounds"]
            return loaded

        def restore_dtypes(_: object) -> None:
            """The base class casts state to each parameter's dtype; ours is in the dtype that they share."""
            params = [p for group in self.param_groups for p in group["params"]]
            keys = [key for group in loaded["param_groups"] for key in group["params"]]
            for p, key in zip(params, keys, strict=True):
                tensors = loaded["state"].get(key, {}).items()
                for name, value in ((name, x) for name, x in tensors if isinstance(x, Tensor)):
                    self.state[p][name] = value.to(p.device)

        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(restore_dtypes, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Closures | None = None, curvature_closure: Closures | None = None) -> Tensor:  # type: ignore[override]
        """Take one step, and return the loss where it started.

        Args:
            closure: returns the loss, or (loss, outputs), where outputs is the tensor, or a tuple of them,
                that the loss is a convex function of. It is called several times, on the same random draw. It
                need not call `backward()`, but may. A list of closures stands for the sum of their losses,
                and only one of their graphs is in memory at a time.
            curvature_closure: the same on a smaller batch, for cheaper products.

        If the closure raises, or its values are not finite, everything stays as it was; the latter warns.
        """
        closures = _as_list("closure", closure)
        others = closures if curvature_closure is None else _as_list("curvature_closure", curvature_closure)
        space = self._cache.space
        if space is None or not space.describes(self.param_groups):
            space = self._cache.space = Space(self.param_groups)
        objective = Objective(closures, others, Ranks(self.process_group, space), self._cache, self._outside)
        if not space.params:
            loss = objective.idle()
            self.last_step = StepReport("ok", loss.item(), 0.0, evaluations=len(closures))
            return loss

        # What belongs to no one parameter is kept with the first, as in torch.optim.LBFGS.
        first = next(p for group in self.param_groups for p in group["params"])
        settings = self.param_groups[0] | {"preconditioner": self.preconditioner}
        regime = StochasticStep if settings["stochastic"] else NewtonStep
        states = [space.adopt(self.state.get(p, {})) for p in space.params]
        start, evaluator = space.start(), objective.evaluator
        box = self._edits.box(space, start)
        step = regime(objective, settings, self.state.get(first, {}).get("shared", {}), states, box)
        try:
            with evaluator.during_step():
                report = step.take(start)
                if report.status != "not finite":
                    objective.finish_inspection()
        except BaseException:
            space.write(start)
            evaluator.replay.skip()
            raise

        if report.status == "ok":
            self.state.update(zip(space.params, step.states, strict=True))
        else:
            space.write(box.project(start) if box and report.status == "converged" else start)
        if report.status == "not finite":
            evaluator.replay.skip()
        else:
            evaluator.finish()
            self.state[first] = self.state[first] | {"shared": step.shared}
            self._edits.record(space, start, moved=not report.collected or box is not None)
            torch.autograd.graph.increment_version(space.params)
        self.last_step = replace(
            report,
            curvature=objective.curvature,
            products=objective.products,
            evaluations=evaluator.count,
            differences=objective.differences and objective.products > 0,
        )
        if report.status in _WARNINGS:
            warnings.warn(
                f"HessianFree skipped a step: {_WARNINGS[report.status]}", RuntimeWarning, stacklevel=4
            )
        return objective.loss


def _check_params(params: list[Tensor]) -> None:
    if any(p.is_complex() for p in params):
        raise TypeError("params must be real; got a complex one. Train a real pair, with view_as_complex.")
    if layouts := {p.layout for p in params} - {torch.strided}:
        raise TypeError(
            f"params must be dense; got one with the layout {layouts.pop()}. Train its values, and build it "
            "in the closure: torch.sparse_coo_tensor(indices, values, size)."
        )


def _as_list(name: str, closure: Closures | None) -> list[Closure]:
    closures: list[Any] = list(closure) if isinstance(closure, list | tuple) else [closure]
    if not closures or not all(map(callable, closures)):
        kinds = [type(x).__name__ for x in closures]
        got = kinds if isinstance(closure, list | tuple) else kinds[0]
        raise TypeError(f"{name} must be a function or a list of functions; got {got}. Write:{EXAMPLE}")
    return closures
