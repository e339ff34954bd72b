"""Derivatives of every order and mode, and their compositions, against the dense formula's."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hjtorch import _torch_private
from hjtorch._ops import backends, chunked, formulas
from hjtorch._ops.backends import torch as plain_torch
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from tests.layers.oracle import assert_close, dense, fused, leaves, problem, scores

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(autouse=True)
def asking_the_engine(monkeypatch):
    """These small problems take the path of large ones, which compute only the gradients in use."""
    monkeypatch.setattr("hjtorch._ops.autograd.ASK_FROM", {"cpu": 0, "gpu": 0})


def small(eps, device):
    arguments = problem(3, 4, 3, heads=2, time="each", device=device, dtype=torch.float64)
    return arguments | ({"eps": torch.tensor(eps, device=device, dtype=torch.float64)} if eps else {})


def on_one_vector(layer, arguments):
    """A scalar function of all the arguments at once, with curvature even for max-plus, and its argument."""
    sizes = [a.numel() for a in arguments.values()]

    def function(vector):
        parts = zip(arguments.items(), vector.split(sizes), strict=True)
        return layer(**{name: part.reshape(a.shape) for (name, a), part in parts}).sin().sum()

    return function, torch.cat([a.flatten() for a in arguments.values()])


def along(f):
    return lambda w: jvp(f, (w,), (w.cos(),))[1]


def back(f):
    def pulled(w):
        value, pull = vjp(f, w)
        return pull(value.cos())[0]

    return pulled


def autograd(f, order):
    def derivative(w):
        result = f(w := w.clone().requires_grad_())
        for _ in range(order):
            (result,) = torch.autograd.grad(result.sin().sum(), w, create_graph=True)
        return result

    return derivative


def dual(f):
    def derivative(w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(w, w.cos()))).tangent

    return derivative


def batch(f):
    return lambda w: vmap(f)(torch.stack([w, w * 1.1, w * 0.8]))


def vectorised(**options):
    return lambda f: lambda w: torch.autograd.functional.hessian(f, w, vectorize=True, **options)


def vectorised_with_graph(f):
    def gradient(w):
        return torch.autograd.functional.jacobian(lambda w: f(w)[None], w, create_graph=True, vectorize=True)

    return autograd(gradient, 1)


COMPOSITIONS = {
    "grad": grad,
    "jvp": along,
    "vjp": back,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jacfwd(jacfwd)": lambda f: jacfwd(jacfwd(f)),
    "jacrev(jacfwd)": lambda f: jacrev(jacfwd(f)),
    "jacrev(jacrev)": lambda f: jacrev(jacrev(f)),
    "jvp(jvp(jvp))": lambda f: along(along(along(f))),
    "jvp(vjp(jvp))": lambda f: along(back(along(f))),
    "vjp(jvp(vjp))": lambda f: back(along(back(f))),
    "jvp(jvp(vjp(vjp)))": lambda f: along(along(back(back(f)))),
    "vmap(grad)": lambda f: batch(grad(f)),
    "vmap(vmap(jacrev(jacrev)))": lambda f: batch(batch(jacrev(jacrev(f)))),
    "grad(vmap)": lambda f: back(batch(f)),
    "jvp(vmap)": lambda f: along(batch(f)),
    "jvp(vmap(jvp))": lambda f: along(batch(along(f))),
    "vmap(vmap(jvp(grad)))": lambda f: batch(batch(along(grad(f)))),
    "autograd x4": lambda f: autograd(f, 4),
    "autograd(grad)": lambda f: autograd(grad(f), 1),
    "autograd(jvp)": lambda f: autograd(along(f), 2),
    "dual": dual,
    "dual(autograd)": lambda f: dual(autograd(f, 2)),
    "autograd(dual)": lambda f: autograd(dual(f), 1),
    "vectorised": vectorised(),
    "vectorised forward": vectorised(outer_jacobian_strategy="forward-mode"),
    "vectorised with graph": vectorised_with_graph,
}


def plain(x, p, gamma, t=None, theta=None, eps=None):
    """`dense` without logsumexp, whose own higher forward derivatives are not reliable."""
    s = scores(x, p, gamma, t, theta)
    return s.max(-1).values if eps is None else eps * (s / eps).exp().sum(-1).log()


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions(device, eps, name):
    arguments = small(eps, device)
    (ours, w), (theirs, _) = on_one_vector(fused, arguments), on_one_vector(plain, arguments)
    expected = COMPOSITIONS[name](theirs)(w)
    assert expected.abs().max() > 1e-3
    assert_close(COMPOSITIONS[name](ours)(w), expected)


@pytest.mark.parametrize("time", [None, "number", "single", "each", 2])
@pytest.mark.parametrize("name", ["hessian", "autograd x4", "vectorised with graph"])
def test_compositions_across_chunks(device, eps, name, time, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_CHUNK", 1)
    monkeypatch.setattr(chunked, "GPU_CHUNK", 1)
    arguments = problem(7, 2, 3, time=time, device=device, dtype=torch.float64)
    fixed = {"eps": eps}
    if time == "number":
        fixed["t"] = arguments.pop("t")[0].item()
    ours, w = on_one_vector(partial(fused, **fixed), arguments)
    theirs, _ = on_one_vector(partial(plain, **fixed), arguments)
    assert_close(COMPOSITIONS[name](ours)(w), COMPOSITIONS[name](theirs)(w))


@pytest.mark.parametrize("name", ["jacfwd(jacfwd)", "autograd x4", "vjp(jvp(vjp))", "vectorised"])
@pytest.mark.parametrize("heads", [None, 2])
def test_compositions_of_max_plus_with_many_neurons(device, name, heads, monkeypatch):
    monkeypatch.setattr(formulas, "FEW_NEURONS", 0)
    arguments = problem(3, 4, 3, heads=heads, time="each", device=device, dtype=torch.float64)
    (ours, w), (theirs, _) = on_one_vector(fused, arguments), on_one_vector(plain, arguments)
    assert_close(COMPOSITIONS[name](ours)(w), COMPOSITIONS[name](theirs)(w))


@pytest.mark.parametrize("first", ["x", "t", "p", "theta", "gamma", "eps"])
def test_each_block_of_the_hessian_alone(device, eps, first):
    arguments = small(eps, device)
    for second in arguments if first in arguments else ():

        def block(layer, outer, second=second):
            def inner(b):
                return grad(lambda a: layer(**arguments | {second: b} | {first: a}).sin().sum())(
                    b if first == second else arguments[first]
                )

            return outer(inner)(arguments[second])

        for outer in jacrev, jacfwd:
            assert_close(block(fused, outer), block(plain, outer), name=second)


def test_gradcheck_and_gradgradcheck(backend, eps):
    arguments = leaves(small(eps, backend.device))

    def function(*tensors):
        return fused(**dict(zip(arguments, tensors, strict=True)))

    inputs, fast = tuple(arguments.values()), {"fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, **fast)
    thorough = not backend.interpreted
    assert gradgradcheck(function, inputs, check_fwd_over_rev=thorough, check_batched_grad=thorough, **fast)


@pytest.mark.parametrize("method", ["momentum", "time_derivative", "laplacian"])
@pytest.mark.parametrize("kind", [MaxPlusHJ, LogSumExpHJ, ViscousHJ])
def test_derived_quantities_are_differentiable(device, kind, method):
    if not hasattr(kind, method):
        pytest.skip("max-plus has no Laplacian")
    options = {} if kind is MaxPlusHJ else {"eps": 0.4, "learn_eps": True}
    layer = kind(3, 4, heads=2, device=device, dtype=torch.float64, **options)
    layer.forward = getattr(layer, method)
    names = [name for name, _ in layer.named_parameters()]

    def function(x, t, *parameters):
        return functional_call(layer, dict(zip(names, parameters, strict=True)), (x, t))

    points = leaves(small(None, device))
    inputs, fast = (points["x"], points["t"], *layer.parameters()), {"fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **fast)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **fast)


@pytest.mark.parametrize("name", ["hessian", "autograd x4", "jvp(jvp(jvp))"])
def test_ignored_neurons_leave_no_nan_at_any_order(device, eps, name):
    arguments = small(eps, device)
    off = torch.tensor([math.inf, 0, 0, 0], device=device)

    def with_infinity(gamma, **rest):
        return fused(gamma=gamma + off, **rest)

    def without(p, gamma, theta, **rest):
        return plain(p=p[:, 1:], gamma=gamma[:, 1:], theta=theta[:, 1:], **rest)

    (ours, w), (theirs, _) = on_one_vector(with_infinity, arguments), on_one_vector(without, arguments)
    assert_close(COMPOSITIONS[name](ours)(w), COMPOSITIONS[name](theirs)(w))


def test_higher_derivatives_of_no_points(device, eps):
    arguments = small(eps, device)
    function, w = on_one_vector(fused, arguments | {"x": arguments["x"][:0], "t": arguments["t"][:0]})
    assert not hessian(function)(w).any() and not autograd(function, 3)(w).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_hessian_vector_product_in_lower_precision(device, eps, dtype):
    arguments = problem(40, 9, 3, time="each", device=device, dtype=dtype)
    direction = {name: torch.randn_like(a) for name, a in arguments.items()}

    def product(layer, arguments, direction):
        return jvp(grad(lambda a: layer(**a, eps=eps).sum()), (arguments,), (direction,))[1]

    expected = product(plain, leaves(arguments, exact=True), leaves(direction, exact=True))
    for name, result in product(fused, arguments, direction).items():
        assert result.dtype == dtype
        assert_close(result, expected[name], name=name)


class Watcher(TorchDispatchMode):
    """Counts the calls of this package's operators, and notes the largest tensor made outside them."""

    calls = largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        self.calls += operator.namespace == "hjtorch"
        sizes = [a.untyped_storage().nbytes() for a in tree_leaves(results) if torch.is_tensor(a)]
        self.largest = max([self.largest, *sizes])
        return results


def test_vmap_makes_one_call_and_stores_no_scores(device, eps):
    arguments = problem(500, 400, 3, time="each", device=device)
    x, t = arguments.pop("x"), arguments.pop("t")
    with Watcher() as watcher:
        slopes = vmap(grad(lambda x, t: fused(x, t=t, **arguments, eps=eps), (0, 1)))(x, t)
    assert watcher.calls == 2 and watcher.largest < 500 * 400
    expected = vmap(grad(lambda x, t: dense(x, t=t, **arguments, eps=eps), (0, 1)))(x, t)
    assert_close(slopes[0], expected[0])
    assert_close(slopes[1], expected[1])


def peak_bytes(call):
    """The most memory that torch held on the CPU during the call, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        call()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize("name", ["autograd(grad)", "jvp(jvp(jvp))", "vjp(jvp(vjp))"])
def test_no_order_of_derivative_stores_the_scores(eps, name, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_CHUNK", 2**15)
    points, neurons = 1024, 2048
    function, w = on_one_vector(partial(fused, eps=eps), problem(points, neurons, 1))
    assert 0 < peak_bytes(lambda: COMPOSITIONS[name](function)(w)) < 4 * points * neurons


def test_many_heads_need_no_copy_of_x_for_each(eps):
    function, w = on_one_vector(partial(fused, eps=eps), problem(512, 2, 128, heads=64))
    assert peak_bytes(lambda: autograd(function, 2)(w)) < 4 * 512 * 64 * 128


def test_a_million_dimensions_without_copying_x_or_p(eps):
    arguments = problem(4, 3, 10**6, time="each")
    assert peak_bytes(lambda: fused(**arguments, eps=eps)) < 4 * 10**6
    assert_close(fused(**arguments, eps=eps), dense(**leaves(arguments, exact=True), eps=eps))


def test_vmap_over_no_points(eps):
    x, p, gamma = problem(0, 4, 3).values()
    assert vmap(grad(lambda x: fused(x, p, gamma, eps=eps)))(x).shape == (0, 3)


@pytest.mark.parametrize("argnums", [0, 1])
def test_under_vmap_a_backward_pass_gets_a_state_made_for_as_many_points(argnums, monkeypatch):
    forward, backward, sizes = plain_torch.forward, plain_torch.backward, []

    def stamp(inputs, size, *rest):
        value, state = forward(inputs, size, *rest)
        return value, state.fill_(size.points)

    def read(inputs, size, grad, state, needs):
        sizes.append((state.unique().tolist(), size.points))
        return backward(inputs, size, grad, state, needs)

    monkeypatch.setattr(plain_torch, "forward", stamp)
    monkeypatch.setattr(plain_torch, "backward", read)
    x, p, gamma = problem(6, 4, 3).values()
    with backends.using("torch"):
        jacobian = jacrev(lambda x, p: fused(x, p, gamma, eps=0.3), argnums)
        jacobian(x, p)
        vmap(jacobian, (0, None))(x.view(2, 3, 3), p)
        vmap(vmap(jacobian, (0, None)), (None, 0))(x.view(2, 3, 3), torch.stack([p, 2 * p]))
    assert len(sizes) == 3 and all(stamps == [points] for stamps, points in sizes)


@pytest.mark.parametrize("time", ["each", 2])
def test_gradients_that_were_not_asked_for_are_not_computed(time, monkeypatch):
    backward, asked = plain_torch.backward, []
    monkeypatch.setattr(plain_torch, "backward", lambda *a: asked.append(a[-1]) or backward(*a))
    arguments = leaves(problem(6, 4, 3, time=time))
    with backends.using("torch"):
        torch.autograd.grad(fused(**arguments, eps=0.3).sum(), arguments["t"])
    assert asked == [(False, True, False, False, False, False)]


def test_the_usual_call_adds_one_node_and_no_views(eps):
    arguments = leaves(problem(6, 4, 3, heads=2, time="each"))
    value = fused(**arguments, eps=eps)
    edges = value.grad_fn.next_functions
    assert {id(node.variable) for node, _ in edges} == {id(a) for a in arguments.values()}


@pytest.mark.parametrize(
    "name",
    [
        "recording.transforms_active",
        "recording.dispatch_modes",
        "recording.forward_mode_active",
        "autograd.will_execute_node",
    ],
)
def test_derivatives_survive_the_loss_of_a_private_name_that_only_saves_time(eps, name, monkeypatch):
    monkeypatch.setattr(f"hjtorch._ops.{name}", _torch_private._find("no_such_name", "A feature"))
    arguments = small(eps, "cpu")
    (ours, w), (theirs, _) = on_one_vector(fused, arguments), on_one_vector(plain, arguments)
    for composition in hessian, COMPOSITIONS["dual(autograd)"]:
        assert_close(composition(ours)(w), composition(theirs)(w))
