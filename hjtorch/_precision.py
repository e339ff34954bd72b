"""float32 products at full precision, even if the program has let torch use TF32 or bfloat16 for them.

`full_precision` covers whatever runs inside a block. A backward pass that autograd runs after the block has
ended is not inside it, so a result that the caller may differentiate takes its products from `matmul`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda, cudnn, mkldnn

_REDUCED = ("tf32", "bf16")
_PRODUCTS: tuple[Any, ...] = (cuda.matmul, mkldnn.matmul)  # type: ignore[attr-defined]
_CONVOLUTIONS: tuple[Any, ...] = (cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn)  # type: ignore[attr-defined]

# torch's settings belong to the whole process, so they are restored when the last open block ends.
_lock = threading.Lock()
_open_blocks = 0
_undo: list[Callable[[], None]] = []
_overridden: set[Any] = set()


@contextmanager
def full_precision(convolutions: bool = False) -> Iterator[None]:
    """Run float32 matrix products at full precision in this block, or in the function that it decorates.

    `convolutions` adds convolutions and recurrent layers, for which cuDNN uses TF32 by default. All threads
    are covered, autograd's included, until the last block ends. Code that torch.compile traces is not.
    """
    global _open_blocks
    if torch.compiler.is_dynamo_compiling():
        yield
        return
    try:
        with _lock:
            _open_blocks += 1
            _override(_PRODUCTS, _older_product_setting)
            if convolutions:
                _override(_CONVOLUTIONS, _older_convolution_setting)
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            while _undo and not _open_blocks:
                _undo.pop()()
                _overridden.clear()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, at full precision in its value and all its derivatives, whenever and wherever they are computed.

    Where float32 operands might be rounded, the product is taken in float64.
    """
    rounded = a.dtype is b.dtype is torch.float32 and (a.is_cuda or a.is_cpu) and _may_round(a.device.type)
    return (a.double() @ b.double()).float() if rounded else a @ b


def _may_round(device: str) -> bool:
    if torch.compiler.is_dynamo_compiling() or torch.is_autocast_enabled(device):
        return True  # torch.compile cannot read the settings.
    setting = _PRODUCTS[device == "cpu"]
    with _lock:
        return setting.fp32_precision in _REDUCED or setting in _overridden


def _override(settings: tuple[Any, ...], override_older_setting: Callable[[], None]) -> None:
    before = [setting.fp32_precision for setting in settings]
    if not any(precision in _REDUCED for precision in before):
        return
    _overridden.update(settings)
    for setting, precision in zip(settings, before, strict=True):
        _undo.append(partial(_restore, setting, precision))
        setting.fp32_precision = "ieee"
    override_older_setting()
    for setting in settings:  # The older interface has just written to them.
        setting.fp32_precision = "ieee"


def _restore(setting: Any, precision: str) -> None:
    """Reading a setting does not tell whether it was inherited from a wider one, so try that first."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != precision:
        setting.fp32_precision = precision


# torch has an older interface to the same settings, whose getters raise unless it agrees with the newer one.
def _older_product_setting() -> None:
    _undo.append(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("highest")


def _older_convolution_setting() -> None:
    try:
        allowed = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with "ieee", so it is True.
        allowed = True
    _undo.append(partial(setattr, cudnn, "allow_tf32", allowed))
    cudnn.allow_tf32 = False
