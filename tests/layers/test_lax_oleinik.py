"""The distance form, against direct differences in float64."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from hjtorch import _distances
from hjtorch.functional import lax_oleinik
from tests.layers.oracle import assert_close, leaves
from tests.layers.test_autograd import COMPOSITIONS, on_one_vector, peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(autouse=True)
def on_the_kernels(monkeypatch):
    monkeypatch.setattr(_distances, "FEW_DIFFERENCES", 0)


def branches(x, u, a, t):
    t = t[..., None] if torch.is_tensor(t) else t
    return (x[..., None, :] - u).square().sum(-1) / (2 * t) + a


def direct(x, u, a, t, eps=0.0):
    b = branches(x, u, a, t)
    low = b.min(-1).values
    return low.detach() - eps * ((low.detach()[..., None] - b) / eps).exp().sum(-1).log() if eps else low


def offset(points):
    return points + 1e4


def distant_clusters(points):
    centres = 1e4 * torch.randn(3, points.shape[1]).sign()
    return points * 0.05 + (centres * torch.tensor([[1], [-0.7], [0]]))[torch.arange(len(points)) % 3]


def unlike_columns(points):
    return torch.cat([points[:, :1].round() * 1e4, points[:, 1:] * 1e-3], 1)


def graded_columns(points):
    return points * torch.logspace(-4, 4, points.shape[1])


def one_outlier(points):
    return torch.cat([points[:-1], points[-1:] * 1e9])


@pytest.mark.parametrize("smooth", [False, True], ids=["hard", "soft"])
@pytest.mark.parametrize("dim", [2, 40])
@pytest.mark.parametrize("place", [offset, distant_clusters, unlike_columns, graded_columns, one_outlier])
def test_float32_is_as_accurate_as_direct_differences(device, place, dim, smooth):
    x, u = place(torch.randn(390, dim)).split([90, 300])
    size = direct(x.double(), u.double(), 0, 0.5).median().item()
    arguments = {"x": x, "u": u, "a": size * torch.rand(300), "t": 0.4 + torch.rand(90) / 5}
    arguments |= {"eps": torch.tensor(size / 4)} if smooth else {}
    gain, direction = torch.rand(90), [torch.randn_like(a) * size**0.5 for a in (x, u)]

    def results(function, device, dtype):
        inputs = leaves({name: a.to(device, dtype) for name, a in arguments.items()})
        value, tensors = function(**inputs), [*inputs.values()]
        first = torch.autograd.grad(value, tensors, gain.to(value), create_graph=True)
        second = torch.autograd.grad(first[:2], tensors[:2], [a.to(value) for a in direction])
        return [a.detach().cpu().double() for a in (value, *first, *second)]

    exact, plain = results(direct, "cpu", torch.float64), results(direct, "cpu", torch.float32)
    found = results(lax_oleinik, device, torch.float32)
    for ours, theirs, expected in zip(found, plain, exact, strict=True):
        rounding = 2**-23 * expected.abs().max()
        assert (ours - expected).abs().max() <= 2 * ((theirs - expected).abs().max() + rounding)
    assert ((found[0] - exact[0]).abs() <= 3e-7 * (exact[0].abs() + size)).all()


@pytest.mark.parametrize("dim", [2, 20])
def test_second_derivatives_in_time_between_distant_clusters(device, dim):
    x, u = (torch.randn(150, dim) + 3e3 * (torch.arange(150) % 3)[:, None]).to(device).split([60, 90])

    def second(function, dtype):
        points, t = x.to(dtype).requires_grad_(), torch.ones_like(x[:, 0], dtype=dtype).requires_grad_()
        value = function(points, u.to(dtype), torch.zeros_like(u[:, 0]), t=t, eps=1.0)
        (first,) = torch.autograd.grad(value.sum(), t, create_graph=True)
        return torch.autograd.grad(first.sum(), (points, t))

    for found, expected in zip(
        second(lax_oleinik, torch.float32), second(direct, torch.float64), strict=True
    ):
        assert_close(found, expected)


@pytest.mark.parametrize("eps", [0.0, 0.3])
@pytest.mark.parametrize(
    ("place", "height", "count"),
    [(1e30, math.inf, 20), (math.inf, math.inf, 20), (math.inf, 0, 20), (1e12, 0, 1)],
)
def test_padding_and_outliers_change_nothing(device, eps, place, height, count):
    x, u, a = (torch.randn(shape, device=device) for shape in ((40, 3), (30, 3), (30,)))
    u[:count], a[:count] = place, height
    expected = direct(x.double(), u[count:].double(), a[count:].double(), 0.5, eps)
    assert_close(torch.vmap(lambda x: lax_oleinik(x, u, a, t=0.5, eps=eps))(x), expected)
    value = lax_oleinik(x, u.requires_grad_(), a, t=0.5, eps=eps)
    assert_close(value, expected)
    assert not torch.autograd.grad(value.sum(), u)[0][:count].any()


@pytest.mark.parametrize("dim", [2, 20])
def test_on_a_grid_the_lowest_index_wins_a_tie(device, dim):
    x, u = (
        1000 + torch.randint(3, (count, dim), device=device) / step for count, step in ((300, 2), (47, 1))
    )
    index = lax_oleinik(x, u, 0 * u[:, 0], t=0.3, return_indices=True)[1]
    assert torch.equal(index, branches(x, u, 0, 0.5).argmin(1))


@pytest.mark.parametrize("eps", [0.0, 0.3])
def test_an_infinite_time_leaves_only_the_heights(device, eps):
    x, u, a = (torch.randn(shape, device=device) for shape in ((40, 3), (30, 3), (30,)))
    assert_close(lax_oleinik(x, u, a, t=math.inf, eps=eps), direct(x, u, a, math.inf, eps))


@pytest.mark.parametrize("eps", [0.0, 1e-13])
@pytest.mark.parametrize("dim", [2, 20])
def test_sites_too_close_together_for_float64_scores(device, dim, eps):
    """Two sites are 1e-6 apart, and 1e4 from the others."""
    u = torch.zeros(30, dim, device=device)
    u[:, 0] = 1e4 * (torch.arange(30) // 2)
    u[1::2, 1] = 1e-6
    x = u.repeat(2, 1)
    x[:30, 1] += 3e-7
    value, index = lax_oleinik(x, u, 0 * u[:, 0], t=0.5, eps=eps, return_indices=True)
    assert index.tolist() == 2 * [*range(30)]
    expected = direct(x.double(), u.double(), 0, 0.5, eps)
    torch.testing.assert_close(value.double(), expected, rtol=1e-6, atol=1e-6 * eps)


@pytest.mark.parametrize("eps", [0.0, 0.3])
def test_on_every_backend(backend, eps):
    x, u = offset(torch.randn(46, 3)).to(backend.device).split([35, 11])
    a = torch.randn_like(u[:, 0])
    value, index = lax_oleinik(x, u, a, t=0.7, eps=eps, return_indices=True)
    assert_close(value, direct(x.double(), u.double(), a.double(), 0.7, eps))
    assert torch.equal(index, branches(x.double(), u.double(), a.double(), 0.7).argmin(1))


def small(device, smooth):
    shapes = {"x": (3, 2), "u": (4, 2), "a": (4,), "t": (3,)} | ({"eps": ()} if smooth else {})
    return {
        name: 0.5 + torch.rand(shape, device=device, dtype=torch.float64) for name, shape in shapes.items()
    }


@pytest.mark.parametrize("smooth", [False, True], ids=["hard", "soft"])
@pytest.mark.parametrize(
    "name", ["hessian", "jvp(vjp(jvp))", "vmap(grad)", "autograd x4", "dual", "vectorised"]
)
def test_compositions_of_derivatives(device, name, smooth):
    def plain(x, u, a, t, eps=None):
        b = branches(x, u, a, t)
        return b.min(-1).values if eps is None else -eps * (-b / eps).exp().sum(-1).log()

    arguments = small(device, smooth)
    (ours, w), (theirs, _) = on_one_vector(lax_oleinik, arguments), on_one_vector(plain, arguments)
    assert_close(COMPOSITIONS[name](ours)(w), COMPOSITIONS[name](theirs)(w))


def test_derivatives_of_points_that_are_computed_in_groups(device, monkeypatch):
    monkeypatch.setitem(_distances._CANCELLATION, torch.float64, 1e-3)
    arguments = leaves(small(device, True))

    def function(*tensors):
        return lax_oleinik(**dict(zip(arguments, tensors, strict=True)))

    assert_close(function(*arguments.values()), direct(**arguments))
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(function, [*arguments.values()], check_forward_ad=True, **options)
    assert gradgradcheck(function, [*arguments.values()], **options)


@pytest.mark.parametrize("eps", [0.0, 0.3])
def test_shapes_dtypes_and_compiling(device, eps):
    x, u, a = (torch.randn(shape, device=device) for shape in ((5, 1, 3), (7, 3), (7,)))
    t = torch.tensor([0.5, 2.0], device=device)
    assert_close(lax_oleinik(x, u, a, t=t, eps=eps), direct(x.expand(5, 2, 3), u, a, t, eps))
    assert lax_oleinik(x[0, 0], u, a, t=1, eps=eps).shape == ()
    assert lax_oleinik(x[:0], u, a, t=t, eps=eps).shape == (0, 2)
    halves = [b.bfloat16() for b in (x, u, a)]
    assert_close(lax_oleinik(*halves, t=1, eps=eps), direct(*(b.double() for b in halves), 1, eps))
    compiled = torch.compile(lax_oleinik, fullgraph=True, backend="aot_eager")
    assert_close(compiled(offset(x), offset(u), a, t=0.5, eps=eps), direct(offset(x), offset(u), a, 0.5, eps))


@pytest.mark.parametrize("eps", [0.0, 0.3])
@pytest.mark.parametrize("dim", [2, 20])
def test_ties_infinity_and_nan(device, dim, eps):
    x, u, a = (torch.randn(shape, device=device) for shape in ((40, dim), (30, dim), (30,)))
    u[20:], a[20:], a[:10], u[0], x[3, 0] = u[10:20].clone(), a[10:20].clone(), math.inf, 1e9, math.nan
    value, index = lax_oleinik(x, u, a, t=1.0, eps=eps, return_indices=True)
    assert_close(value, direct(x, u, a, 1.0, eps))
    assert value.isnan().sum() == 1 and ((index >= 10) & (index < 20))[4:].all()
    assert lax_oleinik(x[4:], u, a + math.inf, t=1.0, eps=eps).isposinf().all()
    u[17, 0] = math.nan
    assert lax_oleinik(x, u, a, t=1.0, eps=eps).isnan().all()


@pytest.mark.parametrize("eps", [0.0, 1e-3])
def test_distant_clusters_store_no_distances(eps):
    x, u = (a.requires_grad_() for a in distant_clusters(torch.randn(4000, 2)).chunk(2))
    assert peak_bytes(lambda: lax_oleinik(x, u, torch.zeros(2000), t=1.0, eps=eps).sum().backward()) < 2000**2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(5, 2)}, r"x must have shape \[..., 3\]"),
        ({"x": torch.zeros(5, 3, dtype=torch.int64)}, "x must be a floating-point"),
        ({"u": torch.zeros(4)}, r"u must have shape \[sites, dim\]"),
        ({"u": torch.zeros(4, 3, device="meta")}, "u must be on the device of x"),
        ({"a": torch.zeros(4, 1)}, r"a must have shape \[4\]"),
        ({"t": 0.0}, "t must be positive"),
        ({"t": torch.ones(5, 1)}, "t must not be a column"),
        ({"eps": -1.0}, "eps must be 0, a positive number"),
        ({"eps": torch.ones(2)}, "eps must be 0, a positive number"),
        ({"eps": torch.tensor(-1.0)}, "eps must be positive"),
    ],
)
def test_errors(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lax_oleinik(
            **{"x": torch.zeros(5, 3), "u": torch.zeros(4, 3), "a": torch.zeros(4), "t": 1.0} | change
        )
