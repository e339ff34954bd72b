"""Hamilton-Jacobi layers and stable residual networks."""

__all__: list[str] = []
