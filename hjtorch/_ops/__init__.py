"""What lies between `hjtorch.functional` and the kernels. Start reading at layer.py."""
