"""The reductions behind the layers: backends, operators and derivative rules."""
