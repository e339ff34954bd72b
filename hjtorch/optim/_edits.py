"""What the user's code does to the parameters between steps.

Clamping after a Newton step does not find the constrained minimum, because the step has moved the other
parameters as if the clamped ones would move too. So a parameter whose move was undone is treated as being at
a bound. It is left a rounding error beyond that bound, which lasts for as long as it keeps being put back.
"""

import torch
from torch import Tensor

from hjtorch.optim._bounds import Box
from hjtorch.optim._space import Space

PATIENCE = 3  # steps in a row that an edit may cancel


class Edits:
    def __init__(self) -> None:
        self.before: Tensor | None = None  # the parameters at the last step's start, and at its end
        self.after: Tensor | None = None
        self.held: Tensor | None = None  # [2, n]: whether each is held from below, and from above
        self.cancelled = 0

    def box(self, space: Space, start: Tensor) -> Box | None:
        """The bounds of this step: those of the groups, and those that clamping has shown."""
        before, after, held, self.held = self.before, self.after, self.held, None
        comparable = after is not None and (after.shape, after.dtype, after.device) == (
            start.shape,
            start.dtype,
            start.device,
        )
        if before is None or after is None or not comparable or torch.equal(start, after):
            self.cancelled = 0
            return Box.of(space)
        edited = start != after
        undone = edited & (start == before)
        self._refuse_other_projections(start - before, after - before, start, edited & ~undone, space)
        # If every move was undone, the step is being repeated.
        sides = torch.stack([after < start, after > start]) & ((after != before) & ~edited).any()
        held = undone & (sides if held is None else sides | held)
        if not held.any():
            return Box.of(space)
        self.held, box = held, Box.of(space, everywhere=True)
        assert box is not None
        return Box(box.project(start).where(held[0], box.lower), box.project(start).where(held[1], box.upper))

    def _refuse_other_projections(
        self, kept: Tensor, step: Tensor, start: Tensor, changed: Tensor, space: Space
    ) -> None:
        length = step.abs().max()
        stuck = changed.any() and kept.abs().max() < 0.01 * length > space.epsilon**0.5 * start.abs().max()
        self.cancelled = self.cancelled + 1 if stuck else 0
        if self.cancelled >= PATIENCE:
            raise RuntimeError(
                "The parameters are changed between steps in a way that cancels each step, so training would "
                "stop short of the constrained minimum. Put the constraint in the closure, as in "
                'w = v / v.norm(), or give a group {"params": [w], "bounds": (lower, upper)}.'
            )

    def record(self, space: Space, start: Tensor, moved: bool) -> None:
        """After a step that did not raise. If it has not `moved`, no edit can undo it."""
        if not moved:
            self.before = self.after = None
            return
        self.before, self.after = start, space.read()
        if self.held is not None:
            nudge = (space.epsilon * start.abs()).clamp_min(max(torch.finfo(d).tiny for d in space.dtypes))
            nudge = nudge.where(~self.held[0], -nudge) * (self.held.any(0) & (self.after == start))
            box = Box.of(space)
            space.write(box.project(self.after + nudge) if box else self.after + nudge)
            self.after = space.read()
