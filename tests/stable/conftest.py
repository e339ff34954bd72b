import pytest
import torch


@pytest.fixture(autouse=True)
def repeatable_convolutions(monkeypatch):
    """cuDNN's defaults, TF32 and atomic sums, would differ between two passes that must agree."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
