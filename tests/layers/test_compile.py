"""torch.compile, and the registered operators that it sees."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, hessian, jvp, vmap

from hjtorch._ops.chunked import step
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from tests.layers.oracle import assert_close, dense, fused, leaves, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def test_opcheck(device, eps):
    a = leaves(problem(5, 4, 3, heads=2, time=1, device=device, dtype=torch.float64))
    inputs = [a[name] for name in ("x", "t", "p", "theta", "gamma")]
    inputs.append(eps and a["x"].new_full((), eps).requires_grad_())
    torch.library.opcheck(torch.ops.hjtorch.reduce.default, (False, False, inputs))
    value, state = torch.ops.hjtorch.reduce(False, False, inputs)
    cotangent = torch.randn_like(value).requires_grad_()
    needs = [True] * 5 + [eps is not None]
    torch.library.opcheck(torch.ops.hjtorch.gradient.default, (False, needs, [*inputs, cotangent, state]))
    if eps:
        name, tensors = step("hessian_product", [True] * 7), [*inputs, cotangent, state, *inputs]
        torch.library.opcheck(torch.ops.hjtorch.higher.default, (False, name, tensors))


TRANSFORMS = {
    "grad": grad,
    "jvp": lambda f: lambda a: jvp(f, (a,), ({name: b.cos() for name, b in a.items()},))[1],
    "jvp(grad)": lambda f: TRANSFORMS["jvp"](grad(f)),
    "grad(grad)": lambda f: grad(lambda a: grad(f)(a)["x"].square().sum()),
    "hessian": lambda f: lambda a: hessian(lambda x: f(a | {"x": x}))(a["x"]),
    "vmap(grad)": lambda f: lambda a: vmap(grad(f))({name: torch.stack([b, 2 * b]) for name, b in a.items()}),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_compiled_transforms(device, eps, name):
    arguments = problem(5, 4, 3, heads=2, time="each", device=device, dtype=torch.float64)
    ours, theirs = (TRANSFORMS[name](lambda a, f=f: f(**a, eps=eps).sin().sum()) for f in (fused, dense))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(arguments), theirs(arguments))


@pytest.mark.parametrize("kind", [MaxPlusHJ, LogSumExpHJ, ViscousHJ])
def test_a_compiled_physics_informed_loss(device, kind):
    layer = kind(3, 6, heads=2, device=device, **{} if kind is MaxPlusHJ else {"eps": 0.3, "learn_eps": True})

    def loss(x, t):
        extra = layer.active(x, t) if kind is MaxPlusHJ else layer.laplacian(x, t)
        residual = layer.time_derivative(x, t) + layer.momentum(x, t).square().sum(-1) + extra + layer(x)
        return residual.square().mean()

    x, t = torch.randn(7, 3, device=device), torch.rand(7, device=device)
    actual, expected = (
        torch.autograd.grad(f(x, t), list(layer.parameters()))
        for f in (torch.compile(loss, fullgraph=True, backend="aot_eager"), loss)
    )
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b)


def test_new_batch_sizes_times_and_eps_need_no_recompiling(device, eps):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fused, fullgraph=True, backend=counter)
    for k in range(6):
        arguments = problem(5 + 3 * k, 4, 3, time="single", device=device) | {"t": 0.1 + 0.2 * k}
        smoothing = eps and eps + 0.1 * k
        assert_close(compiled(**arguments, eps=smoothing), dense(**arguments, eps=smoothing))
        if k == 1:
            compilations = counter.frame_count
    assert counter.frame_count == compilations


def test_the_graph_holds_the_fused_operator(device, eps):
    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    arguments = leaves(problem(5, 4, 3, time="each", device=device))
    torch.compile(fused, fullgraph=True, backend=backend)(**arguments, eps=eps).sum().backward()
    assert "hjtorch.reduce" in graphs[0] and "hjtorch.gradient" in graphs[1]


def test_inductor(device):
    def both(**arguments):
        return fused(**arguments) + fused(**arguments, eps=0.3)

    ours = leaves(problem(9, 4, 3, heads=2, time="each", device=device))
    exact = leaves(ours, exact=True)
    value, expected = torch.compile(both, fullgraph=True)(**ours), dense(**exact) + dense(**exact, eps=0.3)
    assert_close(value, expected)
    value.sum().backward()
    expected.sum().backward()
    for name, a in ours.items():
        assert_close(a.grad, exact[name].grad, name=name)
