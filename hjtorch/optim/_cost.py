"""Whether a Jacobian pays, and how many rows it gets.

The times are modelled, in seconds of two CPU cores, so that the same run always makes the same choices. A GPU
favours the dense algebra more than the model does.
"""

import math
from bisect import bisect_right
from typing import NamedTuple

from hjtorch.optim._curvature import Linearisation
from hjtorch.optim._factor import elements
from hjtorch.optim._graph import walk
from hjtorch.optim._objective import Objective

FLOPS = 60e9
MIN_HEIGHT = 256  # of a sketch
USUAL_HEIGHT = 1024  # that a sketch grows to, by which its first use is judged
ROWS_PER_RANK = 4  # of a sketch, for each direction in which the curvature exceeds the damping
MIN_COLUMNS, MAX_COLUMNS = 64, 512


class Survey(NamedTuple):
    """The size of a Jacobian over all closures and ranks."""

    residuals: list[int]  # on each rank
    nodes: float  # in one rank's graphs
    work: int  # the sum over the graphs of nodes · points
    points: int

    @staticmethod
    def of(objective: Objective) -> "Survey":
        def count(_: int, linearisation: Linearisation) -> list[int]:
            head = linearisation.head
            nodes = sum(1 for _ in walk(head.cuts))
            points = sum(len(u) if u.dim() else 1 for u in head.output_slopes)
            return [head.outputs.size if head.cuts else 0, nodes, nodes * points, points]

        def compute() -> list[int]:
            return [sum(column) for column in zip(*objective.each_linearisation(count), strict=True)]

        residuals, nodes, work, points = zip(*objective.ranks.gather(compute, 4), strict=True)
        return Survey(list(residuals), sum(nodes) / len(nodes), sum(work), sum(points))


class Costs:
    def __init__(self, survey: Survey, width: int) -> None:
        self.residuals, self.width = sum(survey.residuals), width
        self.arithmetic = 0.7e-9 * survey.work * math.sqrt(width)  # of a pass through the graph
        self.one_pass = 5e-6 * survey.nodes + self.arithmetic
        self.colours = self.residuals / max(1, survey.points)

    def by_cg(self, iterations: int) -> float:
        return iterations * (3 * self.one_pass + 1e-4)

    def algebra(self, height: int) -> float:
        short, long = sorted((height, self.width))
        return short**2 * (long + short / 2) / FLOPS + 3e-9 * height * self.width

    def by_factor(self, height: int) -> float:
        return self.algebra(height) + 2 * self.colours * self.one_pass

    def height(self, wanted: int, memory: float) -> int:
        """A row for each residual if that is cheap or nearly needed; 0 if not even a sketch fits."""
        heights = range(1, self.residuals + 1)
        fits = bisect_right(heights, memory / 8, key=lambda height: elements(height, self.width))
        cheap = bisect_right(heights, 3 * self.one_pass, key=self.algebra)
        wanted = max(wanted, cheap, MIN_HEIGHT)
        if fits == self.residuals and (fits <= 2 * wanted or self.algebra(fits) <= 20 * self.one_pass):
            return fits
        return min(wanted, fits) if fits >= MIN_HEIGHT else 0

    def columns(self, iterations: int) -> int:
        """How many of the Jacobian's columns are worth computing by forward derivatives, all in one pass."""
        return int(min(MAX_COLUMNS, max(MIN_COLUMNS, 2 * self.by_cg(iterations) / self.arithmetic)))

    def pays(self, height: int, iterations: int) -> bool:
        judged = max(height, min(self.residuals, USUAL_HEIGHT))
        return height > 0 and self.by_factor(judged) <= self.by_cg(iterations) + 2e-3
