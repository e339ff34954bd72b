"""Each private name of torch still means what hjtorch/_torch_private.py says."""

import ctypes

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from hjtorch import _torch_private as private

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def test_a_missing_name_raises_only_when_it_is_called():
    absent = private._find("_C._no_such_name", "Some feature")
    with pytest.raises(NotImplementedError, match="^Some feature needs torch._C._no_such_name, .* Upgrade"):
        absent()


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.jacfwd])
def test_transforms_active(transform):
    seen = []
    transform(lambda x: seen.append(private.transforms_active()) or x.sum())(torch.ones(2))
    assert seen == [True] and not private.transforms_active()


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_has_forward_hooks(register):
    module = torch.nn.Identity()
    with getattr(module, register)(print):
        assert private.has_forward_hooks(module)
    assert not private.has_forward_hooks(module)


def test_members():
    module = torch.nn.BatchNorm1d(2)
    module.child = torch.nn.BatchNorm1d(2)
    children, buffers = private.members(module)
    assert children == dict(module.named_children()) and buffers == dict(module.named_buffers(recurse=False))


def test_dispatch_modes():
    with FlopCounterMode(display=False):
        assert private.dispatch_modes() == 1
    assert private.dispatch_modes() == 0


def test_forward_mode_active():
    with forward_ad.dual_level():
        assert private.forward_mode_active()
    assert not private.forward_mode_active()


def test_below_autograd():
    x = torch.ones(2, requires_grad=True)
    with private.below_autograd():
        assert torch.is_grad_enabled() and not x.sin().requires_grad


def test_forward_mode_enabled():
    with forward_ad.dual_level(), private.forward_mode_enabled(False):
        with private.forward_mode_enabled(True):
            x = forward_ad.make_dual(torch.ones(2), torch.ones(2))
            assert forward_ad.unpack_dual(x.sin()).tangent is not None
        assert forward_ad.unpack_dual(x.sin()).tangent is None


def test_will_execute_node():
    leaves = [torch.ones(2, requires_grad=True) for _ in range(2)]
    a, b = (leaf.sin() for leaf in leaves)
    product, seen = a * b, []
    product.register_hook(lambda _: seen.append([private.will_execute_node(c.grad_fn) for c in (a, b)]))
    torch.autograd.grad(product.sum(), leaves[0], retain_graph=True)
    torch.autograd.grad(product.sum(), b, retain_graph=True)
    product.sum().backward()
    assert seen == [[True, False], [False, True], [True, True]]


def test_legacy_batches():
    x, grads = torch.ones(2, requires_grad=True), torch.randn(3, 2)

    def double(grad):
        assert private.is_legacy_batched(grad) and grad.shape == (2,)
        whole = private.remove_legacy_batch(grad, 1, 1, 0)
        assert not private.is_legacy_batched(whole) and torch.equal(whole, grads)
        return private.add_legacy_batch(2 * whole, 0, 1)

    (y := x.clone()).register_hook(double)
    assert torch.equal(torch.autograd.grad(y, x, grads, is_grads_batched=True)[0], 2 * grads)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_current_cuda_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_cuda_stream(stream.device_index) == stream.cuda_stream


def test_extension_file():
    threads = ctypes.c_uint32()
    ctypes.CDLL(private.EXTENSION_FILE).torch_get_num_threads(ctypes.byref(threads))
    assert threads.value == torch.get_num_threads()


def test_exporting():
    class Marked(torch.nn.Module):
        def forward(self, x):
            return x + private.exporting()

    x = torch.zeros(())
    assert torch.compile(Marked(), backend="eager", fullgraph=True)(x) == 0
    assert all(
        torch.export.export(Marked(), (x,), strict=strict).module()(x) == 1 for strict in (False, True)
    )


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (torch.mm, [(2, 3), (3, 4)]),
        (torch.bmm, [(5, 2, 3), (5, 3, 4)]),
        (torch.mv, [(2, 3), (3,)]),
        (torch.addmm, [(4,), (2, 3), (3, 4)]),
    ],
)
def test_factors_of_a_matrix_product(product, shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    node = product(*inputs).grad_fn
    assert private.factor_slots(node) == [len(inputs) - 2, len(inputs) - 1]
    assert all(torch.equal(private.saved_factor(node, i), inputs[i]) for i in private.factor_slots(node))
    assert private.factor_slots((inputs[0] * inputs[0]).grad_fn) == []


def test_unsummed_gradient():
    x, scale, gradient = torch.randn(5, 3), torch.ones(3, requires_grad=True), torch.randn(5, 3)
    assert torch.equal(private.unsummed_gradient((x * scale).grad_fn, 1, gradient), x * gradient)


def test_copy_all():
    targets = [torch.zeros(2), torch.zeros(1)]
    private.copy_all(targets, [torch.ones(2), torch.ones(1)])
    assert torch.cat(targets).tolist() == [1, 1, 1]


def test_flatten_all_and_its_inverse():
    tensors = [torch.arange(6.0).view(3, 2).T, torch.tensor(7.0)]
    vector = private.flatten_all(tensors)
    assert vector.tolist() == [0, 2, 4, 1, 3, 5, 7]
    views = private.unflatten_all(vector, tensors)
    vector += 1
    assert all(torch.equal(view, tensor + 1) for view, tensor in zip(views, tensors, strict=True))


def test_run_backward():
    x, unused = torch.tensor(3.0, requires_grad=True), torch.ones(1, requires_grad=True)
    slope, nothing = private.run_backward((x**3,), (torch.tensor(2.0),), True, True, (x, unused), True, False)
    assert slope == 54 and nothing is None and x.grad is None
    assert torch.autograd.grad(slope, x)[0] == 36


def test_make_dual():
    with forward_ad.dual_level() as level:
        dual = private.make_dual(torch.ones(1), torch.full((1,), 3.0), level=level or 0)
        assert forward_ad.unpack_dual(2 * dual).tangent == 6
