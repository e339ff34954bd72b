"""The stable networks and the classifier as torch modules: shapes, errors, copies and export."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hjtorch.nn import AntisymmetricNet, HamiltonianNet, StableClassifier, VerletNet
from tests.stable.test_schemes import NETS, convolution

MODELS = {
    **{cls.__name__: (lambda cls=cls: cls(4, 3), (4,)) for cls in NETS},
    **{f"{cls.__name__}-conv": (lambda cls=cls: cls(2, 2, kernel_size=3), (2, 5, 4)) for cls in NETS},
    "signals": (lambda: StableClassifier((2, 30), 3, width=4, scheme="antisymmetric"), (2, 30)),
    "volumes": (lambda: StableClassifier((1, 5, 9, 6), 3, width=2), (1, 5, 9, 6)),
    "tied-saving-memory": (lambda: VerletNet(4, 4, tied=True, save_memory=True), (4,)),
    "classifier": (lambda: StableClassifier((1, 28, 28), 3, width=4), (1, 28, 28)),
    "colour-max-plus": (lambda: StableClassifier((3, 9, 6), 3, width=4, head="max-plus"), (3, 9, 6)),
    "dense-log-sum-exp": (lambda: StableClassifier(5, 3, width=4, head="log-sum-exp"), (5,)),
}


@pytest.mark.parametrize("name", MODELS)
def test_copies_give_the_same_output(name, device):
    build, shape = MODELS[name]
    model, x = build().to(device), torch.randn(3, *shape, device=device)
    with torch.device("meta"):
        empty = build()
        assert empty(x.to("meta")).shape == model(x).shape
    empty.to_empty(device=device).load_state_dict(model.state_dict())
    layout = torch.channels_last_3d if len(shape) == 4 else torch.channels_last
    channels_last = copy.deepcopy(model).to(memory_format=layout)
    for twin in (empty, channels_last, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(x), model(x))
    torch.testing.assert_close(copy.deepcopy(model).double()(x.double()).float(), model(x))


@pytest.mark.parametrize("name", MODELS)
def test_activation_checkpointing(name):
    build, shape = MODELS[name]
    model, x = build(), torch.randn(3, *shape, requires_grad=True)
    outputs = model(x), checkpoint(model, x, use_reentrant=False)
    inputs = [x, *model.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in outputs))


@pytest.mark.parametrize("name", MODELS)
def test_export_with_a_dynamic_batch(name):
    build, shape = MODELS[name]
    model = build().eval()
    program = torch.export.export(
        model, (torch.randn(3, *shape),), dynamic_shapes=[{0: torch.export.Dim("b")}]
    )
    for batch in (1, 7):
        x = torch.randn(batch, *shape)
        torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.parametrize(
    "name", ["EulerNet", "AntisymmetricNet-conv", "LeapfrogNet", "HamiltonianNet-conv", *list(MODELS)[-6:]]
)
def test_onnx_runtime_with_a_dynamic_batch(name, tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    build, shape = MODELS[name]
    model, path = build().eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, (torch.randn(3, *shape),), path, dynamic_shapes=[{0: "batch"}], verbose=False)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for batch in (1, 7):
        x = torch.randn(batch, *shape)
        torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x))


@pytest.mark.parametrize("cls", NETS)
def test_compiles_to_one_graph(cls):
    net, x = cls(4, 3, save_memory=cls is VerletNet), torch.randn(3, 4)
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="aot_eager")(x), net(x))


@pytest.mark.parametrize("cls", NETS)
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
@pytest.mark.parametrize("image", [(), (6,), (3, 5), (2, 1, 3)])
def test_any_leading_shape(cls, batch, image):
    net, x = cls(4, 2, **convolution(len(image))), torch.randn(*batch, 4, *image)
    assert net(x).shape == x.shape and net.states(x).shape == (3, *x.shape)
    torch.testing.assert_close(net(x).reshape(-1, 4, *image), net(x.reshape(-1, 4, *image)))
    net(x).sum().backward()


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (2, 4, 5),
        (1, 8, 21),
        (3, 32, 32),
        (1, 65, 24),
        (7,),
        (1, 1),
        (3, 101),
        (1, 1, 1, 1),
        (2, 3, 25, 10),
    ],
)
def test_classifier_takes_any_size_and_treats_examples_alone(shape):
    model, x = StableClassifier(shape, 5, width=6), torch.randn(3, *shape)
    assert model(x).shape == (3, 5) and model(x[:0]).shape == (0, 5)
    torch.testing.assert_close(model(x[:1]), model(x)[:1])


@pytest.mark.parametrize("sides", [(64,), (8, 8, 8)])
def test_a_classifier_learns_to_tell_slow_waves_from_fast_ones(sides):
    labels = torch.arange(96) % 2
    phases = (0.5 + labels[:, None]) * torch.arange(sides[-1]) + 6.3 * torch.rand(96, 1)
    x = phases.sin().view(96, *[1] * len(sides), -1) + 0.3 * torch.randn(96, 1, *sides)
    model = StableClassifier((1, *sides), 2, width=8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[:48]), labels[:48]).backward()
        optimizer.step()
    assert (model(x[48:]).argmax(1) == labels[48:]).float().mean() > 0.95


def test_a_refined_classifier_is_close_and_shares_nothing():
    model, x = StableClassifier(6, 3, depth=32, tied=True), torch.randn(10, 6)
    fine = model.refined()
    assert fine.net.depth == 64 and not set(fine.parameters()) & set(model.parameters())
    torch.testing.assert_close(fine(x), model(x), atol=0.02, rtol=0)


def test_saved_names_and_shapes_stay_fixed():
    shapes = {name: list(p.shape) for name, p in StableClassifier((1, 28, 28), 10).state_dict().items()}
    assert {name: shape for name, shape in shapes.items() if name.endswith("weight")} == {
        "opening.stem.weight": [16, 1, 5, 5],
        "opening.conv.weight": [32, 16, 3, 3],
        "net.weight": [64, 32, 3, 3],
        "closing.conv.weight": [64, 32, 3, 3],
        "head.weight": [10, 256],
    }


@pytest.mark.parametrize(
    "call, word",
    [
        (lambda: VerletNet(0, 2), "features"),
        (lambda: VerletNet(2, 2.5), "depth"),
        (lambda: VerletNet(2, 2, step=float("nan")), "step"),
        (lambda: VerletNet(2, 2, kernel_size=2), "kernel_size must be odd"),
        (lambda: VerletNet(2, 2, activation="relu"), "activation"),
        (lambda: VerletNet(2, 2, activation=torch.nn.ReLU), "activation"),
        (lambda: HamiltonianNet(3, 2), "features must be even"),
        (lambda: AntisymmetricNet(2, 2, gamma=-1), "gamma"),
        (lambda: VerletNet(2, 2)(torch.zeros(2, 3)), r"x must have shape \[..., 2\]"),
        (lambda: VerletNet(2, 2, kernel_size=3)(torch.zeros(3, 2)), "height, width"),
        (lambda: VerletNet(2, 2, kernel_size=3, spatial_dims=4), "spatial_dims must be"),
        (lambda: VerletNet(2, 2, spatial_dims=1), "Pass kernel_size"),
        (lambda: VerletNet(2, 2, kernel_size=3, spatial_dims=1)(torch.zeros(5, 9, 2)), r"\[..., 2, length\]"),
        (lambda: HamiltonianNet(4, 2).inverse(*torch.zeros(2, 3, 4)), r"y must have shape \[..., 2\]"),
        (lambda: VerletNet(2, 2).inverse(torch.zeros(3, 2), torch.zeros(2)), "one shape"),
        (lambda: StableClassifier((8, 1, 4, 28, 28), 10), "in_shape"),
        (lambda: StableClassifier((1, 28), 10, spatial_dims=2), "spatial_dims"),
        (lambda: StableClassifier(4, 10, scheme="rk4"), "scheme"),
        (lambda: StableClassifier(4, 10, head="softmax"), "head"),
        (lambda: StableClassifier(4, 10, kernel_size=3), "kernel_size"),
        (lambda: StableClassifier(4, 10)(torch.zeros(2, 5)), r"\[batch, 4\]"),
    ],
)
def test_errors_name_the_argument(call, word):
    with pytest.raises((ValueError, TypeError), match=word):
        call()
