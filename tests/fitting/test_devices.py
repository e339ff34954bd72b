"""What `fit` must do on accelerators, emulated on the CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hjtorch import fit
from tests.fitting.nets import paraboloid, rand, randn
from tests.layers.tf32 import tf32


def test_tf32_changes_nothing():
    """With over 100 unknowns the Gauss-Newton products are in float32."""
    truth, x = paraboloid(20, 6, 0.3), randn(800, 20)
    x, values = x.float(), (truth(x) + 0.01 * randn(800)).float()
    results = []
    for precision in "highest", "high":
        with tf32(precision):
            results.append(fit(x, values, 6, eps=0.3))
            assert torch.get_float32_matmul_precision() == precision
    assert torch.equal(results[0].layer.p, results[1].layer.p)
    assert results[0].rms_error == results[1].rms_error


class AppleTensor(torch.Tensor):
    """Has no float64 until it is copied to the CPU. The meta device stands in for its own."""

    is_mps, device = True, torch.device("meta")

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if getattr(result, "dtype", None) == torch.float64:
            raise TypeError("the MPS framework doesn't support float64")
        copied = function is torch.Tensor.to and args[1] == torch.device("cpu")
        return result.as_subclass(torch.Tensor) if copied else result


def test_a_device_without_float64():
    truth, x, t = paraboloid(2, 3), randn(300, 2), rand(300)
    values = truth(x.float().double(), t)
    x, apple_values, counts = (a.as_subclass(AppleTensor) for a in (x.float(), values.float(), t.long() + 1))
    result = fit(x, apple_values, 3, t=t, weights=counts)
    assert result.rms_error < 1e-6 and (result.layer.p.is_meta, result.layer.p.dtype) == (True, torch.float32)
    result = fit(x, values, 3, t=t + 1e9)
    assert result.rms_error < 1e-6 and (result.layer.p.is_cpu, result.layer.p.dtype) == (True, torch.float64)


OPTIONS = [
    {},
    {"neurons": "auto"},
    {"eps": "learn"},
    {"eps": 0.3, "viscous": True},
    {"slopes": (-5, 5), "robust": True},
    {"slopes": (-5, 5), "eps": 0.3},
    {"gradients": True},
    {"gradients": True, "eps": 0.3},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_tensor_is_made_on_the_device_of_x(options, device):
    """A tensor that is made without naming a device would be on the meta device, and could not be used."""
    truth, x, t = paraboloid(2, 3, 0.3 if "eps" in options else 0.0), randn(300, 2), rand(300)
    truth = truth._replace(theta=-truth.p.square().sum(1) / 2)
    options = (
        {"neurons": 3} | options | {"gradients": truth.gradient(x, t) if "gradients" in options else None}
    )
    x, values = x.to(device), truth(x, t) + 0.01 * randn(300)
    with torch.device("meta"):
        result = fit(x, values, t=t, **options)
    assert result.layer.p.device == x.device and truth.error(result.layer, timed=True) < 0.02


class CountWaits(TorchFunctionMode):
    """Counts the calls that make the host wait for a GPU."""

    NAMES = "__bool__ __float__ __int__ item tolist nonzero bincount linalg_eigh"
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in self.NAMES.split()
        return function(*args, **kwargs or {})


def test_a_max_plus_step_reads_little_back():
    """A step needs its predicted gain, its loss and the number of samples that changed their cell."""
    truth, x = paraboloid(4, 16), randn(5000, 4)
    values = truth(x) + 0.05 * randn(5000)
    with CountWaits() as waits:
        result = fit(x, values, 16)
    assert 0 < waits.count < 4.5 * result.iterations
