"""TF32 on any processor: a dispatch mode that rounds the operands of products whenever torch would."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addmm_, aten.baddbmm_, aten.addbmm}


def rounded(a):
    """To TF32's 10 bits after the point."""
    return ((a.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class EmulatedTF32(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "hjtorch":  # The mode is off inside an operator unless it is entered again.
            with self:
                keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
                return operator.redispatch(keys, *args, **kwargs or {})
        allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if allowed and operator.overloadpacket in PRODUCTS and args[0].dtype is torch.float32:
            args = (*args[:-2], *map(rounded, args[-2:]))
        return operator(*args, **kwargs or {})


@contextmanager
def tf32(precision="high"):
    """As on a GPU after torch.set_float32_matmul_precision(precision)."""
    torch.set_float32_matmul_precision(precision)
    try:
        with EmulatedTF32():
            yield
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
