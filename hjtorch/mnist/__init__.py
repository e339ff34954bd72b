"""Training stable classifiers and the one-layer least-squares model on MNIST."""

from hjtorch.mnist._data import Data, Split
from hjtorch.mnist._load import load
from hjtorch.mnist._processes import Processes
from hjtorch.mnist._run import Result, load_model, train
from hjtorch.mnist._settings import Settings

__all__ = ["Data", "Processes", "Result", "Settings", "Split", "load", "load_model", "train"]
