"""What each of two processes runs for test_distributed.py: `python -m tests.optim.ranks RANK FOLDER`."""

import sys
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from hjtorch.optim import HessianFree, _preconditioning, _schedule
from tests.optim.problems import classification, closure_for, flat, regression, train


def iterates(stochastic, gauss_preconditioning, sub_batch, rank=None):
    """Eight steps on one rank's half of the data, or with no rank on all of it."""
    torch.manual_seed(1)
    model, x, y = regression(nn.Tanh(), nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 6))
    y[1::2] *= 5  # alone, the ranks would stop CG and the line search at different times
    if rank:
        nn.init.zeros_(model[0].weight)  # the first rank's weights win
    group = None if rank is None else dist.group.WORLD
    optimizer, history = HessianFree(model.parameters(), stochastic=stochastic, process_group=group), []
    rows, few = (slice(None, n) if rank is None else slice(rank, n, 2) for n in (32, 16))
    closures = [closure_for(model, x[r], y[r], gauss_preconditioning) for r in (rows, few)[: 1 + sub_batch]]
    for _ in range(8):
        loss = optimizer.step(*closures)
        report = optimizer.last_step
        history.append(
            (flat(model.parameters()), loss, report.cg_iterations, report.products, report.step_size)
        )
    return history


def preconditioned(norm, rank=None):
    """Ten steps with Kronecker factors, which are learnt from products if the model has a `norm`."""
    model, x, y = classification(*[nn.LayerNorm(12)] * norm)
    optimizer = HessianFree(model.parameters(), process_group=None if rank is None else dist.group.WORLD)
    rows = slice(None) if rank is None else slice(rank, None, 2)
    train(optimizer, closure_for(model, x[rows], y[rows], loss=nn.functional.cross_entropy), 10)
    assert optimizer.last_step.preconditioner == "kronecker"
    return flat(model.parameters())


def collecting(rank=None):
    """The weights and the batches collected at each step, well beyond the first step that only collects."""
    model, x, y = regression()
    group = None if rank is None else dist.group.WORLD
    optimizer, history = HessianFree(model.parameters(), 0.01, stochastic=True, process_group=group), []
    for _ in range(_schedule.SINGLE_STEPS + 50):
        rows = torch.randint(len(x), (8,))[slice(None) if rank is None else slice(rank, None, 2)]
        optimizer.step(closure_for(model, x[rows], y[rows]))
        history.append((flat(model.parameters()), optimizer.last_step.collected))
    return history


def trouble(stochastic, fault, rank):
    """What this rank is told when the second has a fault, and whether its weights stay."""
    model, x, y = regression()
    optimizer, calls = (
        HessianFree(model.parameters(), stochastic=stochastic, process_group=dist.group.WORLD),
        [],
    )
    before = flat(model.parameters())

    def closure():
        calls.append(None)
        if rank and fault == len(calls):
            raise KeyError("bad batch")
        return closure_for(model, x * (torch.nan if rank and fault == "nan" else 1), y)()

    try:
        optimizer.step(closure, lambda: closure())
        told = optimizer.last_step.status
    except (KeyError, RuntimeError) as error:
        told = str(error)
    stayed = torch.equal(flat(model.parameters()), before)
    optimizer.step(closure_for(model, x, y))
    return told, stayed, optimizer.last_step.status


def wrapped():
    model, x, y = regression()
    try:
        HessianFree(model.parameters()).step(closure_for(nn.parallel.DistributedDataParallel(model), x, y))
    except TypeError as error:
        return str(error)


SETUPS = [(s, g, sub) for s in (False, True) for g in (False, True) for sub in (False, True)]
FAULTS = [(stochastic, fault) for stochastic in (False, True) for fault in ("nan", 1, 2)]
SLOW_SOLVE = 4  # so that eight steps reach the automatic preconditioner

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    warnings.simplefilter("ignore")
    _preconditioning.SLOW_SOLVE = SLOW_SOLVE
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=10), world_size=2, rank=rank)
    results = {setup: iterates(*setup, rank) for setup in SETUPS}
    results |= {fault: trouble(*fault, rank) for fault in FAULTS} | {"wrapped": wrapped()}
    results["preconditioned"] = [preconditioned(norm, rank) for norm in (False, True)]
    results["collecting"] = collecting(rank)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()
