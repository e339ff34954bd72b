"""Models that were saved whole with `torch.save` may look for `Held` in this module."""

from hjtorch._inputs.functions import Held

__all__ = ["Held"]
