"""Optimal paths. Between two sample times the state moves by a matrix that the flows give exactly."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hjtorch.nn._riccati.flows import Flows
from hjtorch.nn._riccati.stages import Stage


class Trajectory(NamedTuple):
    """Optimal paths at S times."""

    times: Tensor  # [S]
    states: Tensor  # [..., S, n]
    controls: Tensor  # [..., S, l], or without B the velocity -M p that the control adds, [..., S, n]


def path_matrices(stages: list[Stage], to_go: Tensor, samples: int, branches: Tensor) -> Tensor:
    """The matrices [S, branches, n + 1 + l, n + 1] from the first z to each sample's z and control."""
    width = stages[0].forms[0].shape[-1]
    spacing = to_go / (samples - 1)
    times = spacing * torch.from_numpy(np.arange(samples, dtype=float))
    ends = times.new_tensor([stage.flows.interval.end for stage in stages[:-1]])
    counts = torch.searchsorted(ends, times.detach()).bincount(minlength=len(stages)).tolist()

    # From the horizon backwards. The rows below each form collect the motion since the last sample.
    identity = torch.eye(width, dtype=torch.float64, device="cpu").expand(1, len(branches), width, width)
    forms = torch.cat([stages[0].forms[0][:, branches], identity], -2)
    found, gains = [], []
    for stage, inside in zip(stages, times.split(counts), strict=True):
        whole = stage.flows
        origin = None if whole.origin is None else whole.origin[branches]
        for start, step, count, sampled in _runs(whole, inside, spacing, last=stage is stages[-1]):
            flows = Flows(whole.interval, start, step, count, origin=origin, indefinite=whole.indefinite)
            for k, flow in enumerate(flows.steps(flows.top), 1):
                forms = flow.advance(forms)
                if sampled and k % 2**flows.top == 0:
                    found.append(forms)
                    forms = torch.cat([forms[..., :width, :], identity], -2)
        if len(inside):
            gains.append(whole.interval.gain(inside).expand(len(inside), -1, -1))

    forms, transitions = torch.cat(found).flip(0).chunk(2, -2)
    motions = [identity[0]]
    for transition in transitions.unbind()[:-1]:
        motions.append(transition @ motions[-1])
    motion = torch.stack(motions)
    return torch.cat([motion, -torch.cat(gains).flip(0)[:, None] @ forms[..., :-1, :] @ motion], -2)


def _runs(
    whole: Flows, times: Tensor, spacing: Tensor, *, last: bool
) -> Iterator[tuple[float | Tensor, Tensor, int, bool]]:
    """Runs of equal steps across a stage: the start, step and count, and whether steps end on samples."""
    if not len(times):
        yield whole.start, whole.step, 1, False
        return
    yield whole.start, times[0] - whole.start, 1, True
    if len(times) > 1:
        yield times[0], spacing, len(times) - 1, True
    if not last:
        yield times[-1], whole.start + whole.step - times[-1], 1, False
