"""Hamilton-Jacobi layers, stable ResNets and Hessian-free Newton training for PyTorch."""

__version__ = "0.1.0"

__all__: list[str] = []
