"""Every kind of model trains, in both regimes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from hjtorch.nn import LogSumExpHJ, MaxPlusHJ
from hjtorch.optim import HessianFree
from tests.optim.problems import both_curvatures, both_regimes, closure_for, flat, regression, train
from tests.optim.test_curvature import as_function, check, dense


class Apply(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


def tokens():
    return torch.randint(20, (16, 4))


def sequences():
    return torch.randn(16, 4, 8)


def attend(layer, x):
    q = layer(x)[:, None]
    return F.scaled_dot_product_attention(q, q, q)


MODELS = {
    "channels last": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).to(
            memory_format=torch.channels_last
        ),
        torch.randn(16, 2, 6, 6),
    ),
    "embedding": lambda: (nn.Embedding(20, 8), tokens()),
    "sparse embedding": lambda: (nn.Embedding(20, 8, sparse=True), tokens()),
    "embedding bag": lambda: (nn.EmbeddingBag(20, 8), tokens()),
    "transformer": lambda: (nn.TransformerEncoderLayer(8, 2, 8, dropout=0.05, batch_first=True), sequences()),
    "fused attention": lambda: (Apply(nn.Linear(8, 8), attend), sequences()),
    "lstm": lambda: (Apply(nn.LSTM(8, 8, batch_first=True), lambda m, x: m(x)[0]), sequences()),
    "cdist": lambda: (Apply(nn.Linear(8, 3), lambda m, x: torch.cdist(x, m.weight[None], p=3)), sequences()),
    "spectral norm": lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), sequences()),
    "checkpoint": lambda: (
        Apply(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), lambda m, x: checkpoint(m, x, use_reentrant=False)),
        sequences(),
    ),
    "compiled": lambda: (torch.compile(nn.Linear(8, 8), backend="aot_eager"), sequences()),
    "mixed dtypes": lambda: (
        Apply(nn.Linear(8, 8).double(), lambda m, x: m(x.double()).float()),
        sequences(),
    ),
    "max-plus": lambda: (MaxPlusHJ(8, 5, heads=3), sequences()),
    "log-sum-exp": lambda: (LogSumExpHJ(8, 5, heads=3, eps=0.5, learn_eps=True), sequences()),
}


@both_regimes
@both_curvatures
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:Using .torch.compile")
def test_trains(name, stochastic, gauss_newton, device):
    body, x = MODELS[name]()
    model = nn.Sequential(body, nn.Flatten(), nn.Linear(body(x)[0].numel(), 2)).to(device)
    closure = closure_for(
        model, x.to(device), torch.arange(16, device=device) % 2, gauss_newton, F.cross_entropy
    )
    optimizer = HessianFree(model.parameters(), stochastic=stochastic, max_cg=10, trust=0.1)
    losses = train(optimizer, closure, 8 if stochastic else 3)
    losses += train(optimizer, closure, 8 if stochastic else 3, lambda: closure())
    assert losses[-1] < losses[0] / 2


@both_curvatures
@pytest.mark.parametrize(
    "make",
    [lambda: MaxPlusHJ(6, 3, heads=6), lambda: LogSumExpHJ(6, 3, heads=6, eps=0.5)],
    ids=["max", "smooth"],
)
def test_products_through_hj_layers(make, gauss_newton):
    """Against the same model written with matmul."""
    layer = make()
    model, x, y = regression(layer, points=6)
    reduce = (
        torch.amax if isinstance(layer, MaxPlusHJ) else lambda s, dim: 0.5 * torch.logsumexp(s / 0.5, dim)
    )
    plain = nn.Sequential(
        model[0],
        Apply(layer, lambda m, x: reduce(torch.einsum("bn,hmn->bhm", x, m.p) - m.gamma, -1)),
        *model[2:],
    )
    matrix = dense(
        as_function(plain, x), lambda z, w: F.mse_loss(z, y), flat(model.parameters()), gauss_newton
    )
    check(model.parameters(), closure_for(model, x, y, gauss_newton), matrix)


@both_regimes
@pytest.mark.parametrize("around", ["closure", "step"])
@pytest.mark.filterwarnings("ignore:HessianFree")
def test_autocast(stochastic, around, device):
    model, x, y = (t.to(device, torch.float32) for t in regression())
    optimizer, autocast = (
        HessianFree(model.parameters(), stochastic=stochastic),
        torch.autocast(device.type, torch.bfloat16),
    )
    closure = closure_for(model, x, y)
    with torch.autocast(device.type, torch.bfloat16, enabled=around == "step"):
        losses = train(
            optimizer, autocast(closure) if around == "closure" else closure, 50 if stochastic else 8
        )
    assert losses[-1] < losses[0] / 10


@both_regimes
@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_matches_a_plain_loop(stochastic, automatic, tmp_path):
    lightning = pytest.importorskip("lightning")
    (model, x, y), (twin, _, _) = regression(), regression()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = model, automatic

        def training_step(self, batch):
            if automatic:
                return F.mse_loss(self.model(batch[0]), batch[1])
            self.optimizers().step(closure=closure_for(self.model, *batch))

        def configure_optimizers(self):
            return HessianFree(self.parameters(), stochastic=stochastic)

    def fit(epochs, **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=tmp_path,
        )
        trainer.fit(Module(), torch.utils.data.DataLoader([(x, y)], batch_size=None), **options)
        return trainer.checkpoint_callback.best_model_path

    fit(6, ckpt_path=fit(3))
    train(HessianFree(twin.parameters(), stochastic=stochastic), closure_for(twin, x, y, not automatic), 6)
    torch.testing.assert_close(flat(model.parameters()), flat(twin.parameters()))
