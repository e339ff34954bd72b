"""What a step of either regime starts from."""

from typing import Any

from hjtorch.optim._problem import Problem
from hjtorch.optim._space import State


class Step:
    """One step. `shared` and `states` are replaced, never changed, so the caller can discard them."""

    def __init__(
        self, problem: Problem, settings: dict[str, Any], shared: State, states: list[State]
    ) -> None:
        self.problem, self.space, self.ranks = problem, problem.space, problem.ranks
        self.settings, self.shared, self.states = settings, dict(shared), states
