import pytest

from hjtorch._minimax import cpp


@pytest.fixture(
    params=sorted({0, min(cpp.lanes, 2), cpp.lanes}), ids=lambda lanes: f"cpp{lanes}" if lanes else "torch"
)
def backend(request, monkeypatch):
    """Repeats a test on plain torch and on each build of the C++ solver that this processor can run."""
    monkeypatch.setattr(cpp, "lanes", request.param)
