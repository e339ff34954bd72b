"""`python -m hjtorch`, which is also what `torchrun -m hjtorch` starts."""

from hjtorch.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
