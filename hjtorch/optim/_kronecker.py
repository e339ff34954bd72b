"""Kronecker factors of the curvature of any model, learnt from products, to precondition a full batch.

If a weight matrix's block of G is A ⊗ B, a random probe V has the product Y = A V B, so E[Y Yᵀ] ∝ A² and
E[YᵀY] ∝ B². Probes are vectors of parameters, so this needs no layer hooks and is the same on any number of
ranks. A long side, or a vector, keeps only its diagonal.
"""

import torch
from torch import Tensor

from hjtorch._torch_private import flatten_all
from hjtorch.optim._soap import matrix_shape, rotate
from hjtorch.optim._space import Operator, Space, State

PROBES = 4
DECAY = 0.9
FLOOR = 1e-4
MAX_SIDE = 1024


def probe(product: Operator, space: Space, states: list[State], seed: int) -> list[State] | None:
    """The factors after a few more products, or None if those are not finite."""
    generator = torch.Generator(space.device).manual_seed(seed)
    probes = torch.randn(PROBES, space.size, generator=generator, dtype=space.dtype, device=space.device)
    images = torch.stack([product(v) for v in probes])
    if not images.square().sum().isfinite():
        return None
    parts = zip(states, images.split(space.sizes, dim=1), space.shapes, strict=True)
    return [_update(state, y.unflatten(1, matrix_shape(shape))) for state, y, shape in parts]


def _spectrum(covariance: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvectors of `covariance`, and the rows' sum of squares along each."""
    values, basis = torch.linalg.eigh(covariance.double())  # float32 can fail on the zero rows of dead units
    basis = basis.to(rows.dtype)
    squares = (basis.T @ rows).square().sum(1)
    # Rounding decides the basis of the null space, so all of it gets one value.
    null = values <= values[-1] * max(1e-7, 100 * torch.finfo(rows.dtype).eps)
    return basis, torch.where(null, (squares * null).sum() / null.sum().clamp_min(1), squares)


def _update(state: State, images: Tensor) -> State:
    """Eigenvectors come from earlier probes and eigenvalues from these.

    Taken from the same few probes, the small eigenvalues would be far too small, and CG would suffer.
    """
    new, spectra = {key: x for key, x in state.items() if key not in ("left", "right")}, []
    for side, rows in (("left", images.transpose(0, 1)), ("right", images.permute(2, 0, 1))):
        rows, key = rows.flatten(1), f"{side}_covariance"
        full = min(images.shape[1:]) > 1 and len(rows) <= MAX_SIDE
        if full:
            new[key] = rows @ rows.T + DECAY * state.get(key, 0)
        if full and key in state:
            new[side], spectrum = _spectrum(state[key], rows)
        else:
            spectrum = rows.square().sum(1)
        spectra.append((spectrum / PROBES).sqrt())
    scale = torch.linalg.vector_norm(spectra[0]).clamp_min(torch.finfo(images.dtype).tiny)
    eigenvalues = torch.outer(spectra[0] / scale, spectra[1])
    new["eigenvalues"] = eigenvalues.add_(eigenvalues.mean(), alpha=FLOOR)
    return new


def inverse(
    space: Space, states: list[State], biases: list[int], damping: float, units: Tensor, free: object = None
) -> Operator:
    """v ↦ (blockdiag(A ⊗ B) + λ)⁻¹ v, where the factors were learnt for the parameters over their `units`.

    `biases` has, for each parameter, the one that shares its block as one more row or column, or −1.
    """
    places, blocks, order = space.views(torch.arange(space.size, device=space.device)), [], []
    for i in sorted(set(range(len(states))) - set(biases)):
        blocks.append((states[i].get("left"), states[i].get("right"), values := states[i]["eigenvalues"]))
        place, axis = places[i], int(space.shapes[i][:1] == values.shape[:1])
        order.append(
            place if biases[i] < 0 else torch.cat([place, places[biases[i]].flatten().unsqueeze(axis)], axis)
        )
    sizes, index = [x.numel() for x in order], torch.cat([x.flatten() for x in order])
    shift = damping + 1e-8 * torch.stack([values.max() for *_, values in blocks]).max()
    blocks = [(u, w, 1 / (values + shift + (shift == 0))) for u, w, values in blocks]

    def apply(vector: Tensor) -> Tensor:
        parts = zip((units * vector).index_select(0, index).split_with_sizes(sizes), blocks, strict=True)
        images = [rotate(rotate(v.view(d.shape), u, w) * d, u, w, back=True) for v, (u, w, d) in parts]
        return torch.empty_like(vector).index_copy_(0, index, flatten_all(images)).mul_(units)

    return apply
