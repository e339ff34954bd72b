"""The optimiser: its options, its state, and a step that either happens whole or not at all."""

import warnings
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hjtorch.optim._closure import Closure, Habits
from hjtorch.optim._newton import newton_step
from hjtorch.optim._problem import Problem
from hjtorch.optim._ranks import Ranks
from hjtorch.optim._report import StepReport
from hjtorch.optim._space import Preconditioner, Space
from hjtorch.optim._stochastic import stochastic_step


class HessianFree(torch.optim.Optimizer):
    """Newton's method from curvature products."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        stochastic: bool = False,
        weight_decay: float = 0.0,
        preconditioner: Preconditioner | Literal["auto"] | None = "auto",
        process_group: "torch.distributed.ProcessGroup | None" = None,
        damping: float = 1.0,
        max_cg: int = 250,
        momentum: float = 0.9,
        trust: float = 0.1,
        curvature_every: int = 1,
        average: bool = True,
    ) -> None:
        self.preconditioner, self.process_group = preconditioner, process_group
        self.last_step: StepReport | None = None
        self._habits = Habits()
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "stochastic": stochastic}
        defaults |= {"damping": damping, "max_cg": max_cg, "trust": trust}
        super().__init__(params, defaults | {"curvature_every": curvature_every, "average": average})

    @torch.no_grad()
    def step(self, closure: Closure, curvature_closure: Closure | None = None) -> Tensor:  # type: ignore[override]
        space = Space(self.param_groups)
        settings = self.param_groups[0]
        problem = Problem(closure, curvature_closure, space, Ranks(self.process_group, space), self._habits)
        first = next(p for group in self.param_groups for p in group["params"])
        shared: dict[str, Any] = self.state.get(first, {}).get("shared", {})
        states = [self.state.get(p, {}) for p in space.params]
        take = stochastic_step if settings["stochastic"] else newton_step
        before = space.read()
        try:
            report, shared, states = take(problem, settings, self.preconditioner, shared, states)
        except BaseException:
            space.write(before)
            problem.evaluate.replay.rewind()
            raise
        problem.evaluate.finish()
        if report.status == "ok":
            self.state.update(zip(space.params, states, strict=True))
        else:
            space.write(before)
        if report.status == "not finite":
            problem.evaluate.replay.rewind()
        else:
            self.state[first] = self.state[first] | {"shared": shared}
        self.last_step = replace(report, products=problem.products, evaluations=problem.evaluate.count)
        if report.status in ("not finite", "line search failed"):
            warnings.warn(f"HessianFree skipped a step: {report.status}", RuntimeWarning, stacklevel=2)
        return problem.loss
