"""The regulariser, refinement in depth, and the memory-saving backward pass."""

import copy
import random
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hjtorch.nn import EulerNet, VerletNet
from hjtorch.optim import HessianFree
from tests.stable.test_schemes import F64, NETS


def test_smoothness_penalty_is_the_sum_of_squared_jumps():
    net = VerletNet(2, 4, step=0.25, kernel_size=3)
    torch.nn.init.normal_(net.bias)
    layers = [
        torch.cat([k.flatten(), b]) for k, b in zip(net.weight.split(2), net.bias.split(2), strict=True)
    ]
    expected = sum((layers[j] - layers[j - 1]).square().sum() for j in range(1, 4)) / (2 * 0.25)
    torch.testing.assert_close(net.smoothness_penalty(), expected)
    assert VerletNet(2, 4, tied=True).smoothness_penalty() == VerletNet(2, 1).smoothness_penalty() == 0


def test_refining_interpolates_in_time_and_leaves_the_original():
    net = EulerNet(1, 3, step=0.5)
    net.weight.data.copy_(torch.tensor([[0.0], [2], [6]]))
    net.bias.requires_grad_(False)
    fine = net.refined()
    assert (fine.depth, fine.step, net.depth, net.step) == (6, 0.25, 3, 0.5)
    assert fine.weight.flatten().tolist() == [0, 1, 2, 4, 6, 6]
    assert fine.weight.requires_grad and not fine.bias.requires_grad
    EulerNet(1, 6).load_state_dict(fine.state_dict())


def test_refining_a_parametrised_net_is_refused():
    with pytest.raises(ValueError, match="parametrised"):
        torch.nn.utils.parametrizations.spectral_norm(VerletNet(4, 3)).refined()


@pytest.mark.parametrize("cls", NETS)
@pytest.mark.parametrize("options", [{}, {"tied": True}, {"kernel_size": 3}])
def test_refined_nets_converge_at_first_order(cls, options):
    net, x, outputs = cls(4, 8, dtype=F64, **options), torch.randn(5, 4, 4, 4, dtype=F64), []
    for _ in range(4):
        outputs.append(net(x))
        net = net.refined()
    changes = torch.stack(outputs).diff(dim=0).flatten(1).norm(dim=1)
    assert (changes[1:] < 0.65 * changes[:-1]).all()


def saving_memory(net):
    twin = copy.deepcopy(net)
    twin.save_memory = True
    return twin


def assert_same_gradients(net, differentiate, **tolerances):
    results = []
    for each in (net, saving_memory(net)):
        torch.manual_seed(1)
        differentiate(each)
        results.append([p.grad for p in each.parameters()])
        each.zero_grad()
    assert all(g is not None and g.any() for g in results[1])
    torch.testing.assert_close(*results, **tolerances)


def plain_input(net, x):
    net(x).square().sum().backward()


def under_autocast(net, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = net(x)
    y.square().sum().backward()


def second_backward(net, x):
    loss = net(x).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def double_backward(net, x):
    x = x.clone().requires_grad_()
    slopes = torch.autograd.grad(net(x).square().sum(), [x, net.weight], create_graph=True)
    sum(slope.square().sum() for slope in slopes).backward()


@pytest.mark.parametrize("cls", NETS)
@pytest.mark.parametrize("options", [{}, {"kernel_size": 3, "tied": True}, {"activation": lambda y: y.sin()}])
@pytest.mark.parametrize("use", [plain_input, under_autocast, second_backward, double_backward])
def test_saving_memory_keeps_the_gradients(cls, options, use, device):
    like = {"device": device, "dtype": torch.float32 if use is under_autocast else F64}
    x = torch.randn(3, 4, 4, 4, **like)
    assert_same_gradients(cls(4, 11, **like, **options), lambda net: use(net, x))


@pytest.mark.parametrize("depth", range(1, 11))
def test_saving_memory_at_every_depth(depth):
    x = torch.randn(3, 4)
    assert_same_gradients(VerletNet(4, depth), lambda net: plain_input(net, x))


@pytest.mark.parametrize("activation", [torch.nn.PReLU(), torch.nn.RReLU()])
def test_saving_memory_with_a_learned_or_random_activation(activation):
    x = torch.randn(3, 4)
    assert_same_gradients(VerletNet(4, 10, activation=activation), lambda net: plain_input(net, x))


def test_saving_memory_with_an_activation_whose_weights_are_swapped():
    def with_doubled_weights(net):
        weights = {name: 2 * p for name, p in net.named_parameters()}
        torch.func.functional_call(net, weights, torch.randn(3, 4)).square().sum().backward()
        assert isinstance(net.activation.weight, torch.nn.Parameter)

    assert_same_gradients(VerletNet(4, 10, activation=torch.nn.PReLU()), with_doubled_weights)


class Counting(torch.nn.Module):
    """Keeps its state in every usual way, and depends on all of it."""

    def __init__(self):
        super().__init__()
        self.calls, self.sizes, self.generator = 0, [], torch.Generator().manual_seed(0)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, y):
        self.calls += 1
        self.sizes.append(len(y))
        self.mean = self.mean.lerp(y.detach().mean(), 0.5)
        noise = torch.rand(y.shape, generator=self.generator).to(y.device)
        return (y - self.mean + noise).tanh() * len(self.sizes) / (self.calls + 5)


STATEFUL = {
    "batch norm": lambda: torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Tanh(), torch.nn.Dropout()),
    "cumulative batch norm": lambda: torch.nn.BatchNorm1d(4, momentum=None),
    "lazy batch norm": torch.nn.LazyBatchNorm1d,
    "spectral norm": lambda: torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(4, 4)),
    "counters": Counting,
}


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("form", ["module", "lambda", "method"])
def test_saving_memory_does_not_repeat_side_effects(name, form, device):
    results = []
    for save_memory in False, True:
        torch.manual_seed(0)
        module = STATEFUL[name]().to(device)
        forms = {"module": module, "lambda": lambda y, module=module: module(y), "method": module.__call__}
        net = VerletNet(4, 10, activation=forms[form], save_memory=save_memory, device=device)
        loss = sum(net(x).square().sum() for x in torch.randn(2, 8, 4, device=device))
        module.eval()  # The backward pass must still see the training mode.
        for _ in range(2):
            loss.backward(retain_graph=True)
        gradients = [p.grad for p in (net.weight, *module.parameters())]
        counts = getattr(module, "calls", 0), getattr(module, "sizes", [])
        results.append((gradients, module.state_dict(), counts, torch.rand(1, device=device)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_an_activation_that_cannot_be_repeated_is_refused():
    numbers = random.Random(0)
    net = VerletNet(4, 10, activation=lambda y: numbers.random() * y, save_memory=True)
    with pytest.raises(RuntimeError, match="save_memory=False"):
        plain_input(net, torch.randn(3, 4))


def test_compiled_batch_norm_updates_its_statistics_once():
    net = EulerNet(4, 4, activation=torch.nn.BatchNorm1d(4), save_memory=True)
    plain_input(torch.compile(net, backend="aot_eager"), torch.randn(3, 4))
    assert net.activation.num_batches_tracked == 4


def test_5000_layers_in_float32_give_the_same_bits():
    x = torch.randn(2, 4)
    assert_same_gradients(VerletNet(4, 5000), lambda net: plain_input(net, x), rtol=0, atol=0)


@pytest.mark.parametrize("stochastic", [False, True])
def test_hessian_free_takes_the_same_steps_when_memory_is_saved(stochastic):
    net, (x, target) = VerletNet(4, 9, dtype=F64), torch.randn(2, 16, 4, dtype=F64)
    twins = [net, saving_memory(net)]
    for twin in twins:
        optimizer = HessianFree(twin.parameters(), stochastic=stochastic)
        for _ in range(3):
            optimizer.step(lambda twin=twin: (((y := twin(x)) - target).square().mean(), y))
    torch.testing.assert_close(*(twin.state_dict() for twin in twins))


def test_function_transforms_work_when_memory_is_saved():
    net, x = VerletNet(4, 9), torch.randn(3, 4)
    for transform in (torch.func.jacrev, torch.func.hessian):
        torch.testing.assert_close(*(torch.vmap(transform(each))(x) for each in (net, saving_memory(net))))


def most_live_tensors(net):
    """The most activations that are alive at once, over a forward and a backward pass."""
    live, most = [], 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            nonlocal live, most
            result = func(*args, **(kwargs or {}))
            if func in (torch.ops.aten.tanh.default, torch.ops.aten.add.Tensor) and result.shape == (3, 2):
                live = [ref for ref in live if ref() is not None] + [weakref.ref(result.untyped_storage())]
                most = max(most, len(live))
            return result

    with Watch():
        net(torch.randn(3, 2)).sum().backward()
    return most


@pytest.mark.parametrize("activation", [torch.tanh, lambda y: torch.tanh(y)], ids=["torch's", "a user's"])
def test_memory_grows_as_the_square_root_of_depth(activation):
    for depth in (16, 256):
        net = VerletNet(2, depth, activation=activation, save_memory=True)
        assert depth**0.5 <= most_live_tensors(net) <= 6 * depth**0.5
    assert most_live_tensors(VerletNet(2, 256)) >= 2 * 256
