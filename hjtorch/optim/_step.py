"""What a step of either regime starts from."""

from operator import is_
from typing import Any

from torch import Tensor

from hjtorch.optim._bounds import Box
from hjtorch.optim._objective import Objective
from hjtorch.optim._space import State


class Step:
    """One step. `shared` and `states` are replaced, never changed, so the caller can discard them."""

    def __init__(
        self,
        objective: Objective,
        settings: dict[str, Any],
        shared: State,
        states: list[State],
        box: Box | None,
    ) -> None:
        self.objective, self.space, self.ranks = objective, objective.space, objective.ranks
        self.settings, self.shared, self.states, self.box = settings, dict(shared), states, box

    def _read(self, key: str) -> Tensor:
        """One entry of every parameter's state, as a flat vector with zeros where it is missing.

        It may share the state's memory, so it must not be changed.
        """
        parts, joined = [state.get(key) for state in self.states], self.space.joined.get(key)
        return joined[0] if joined and all(map(is_, parts, joined[1])) else self.space.join(parts)

    def _write(self, key: str, vector: Tensor) -> None:
        self.space.joined[key] = vector, (views := self.space.views(vector))
        self.states = [state | {key: view} for state, view in zip(self.states, views, strict=True)]
