"""Training stable classifiers and the one-layer least-squares model on MNIST.

_run            `train`: one run, with the options in _settings and the processes of _processes
_load           reading a data set that _search finds or _download fetches, into the types of _data
_network        training a stable classifier on the mini-batches of _batches
_least_squares  training the one-layer model
_memory         refusing a model that cannot fit
_scoring        accuracy on held-out examples
_checkpoint     saving and resuming
_outputs        writing files safely, among them the picture of _plot
"""

from hjtorch.mnist._data import Data, Split
from hjtorch.mnist._load import load
from hjtorch.mnist._processes import Processes
from hjtorch.mnist._run import Result, load_model, train
from hjtorch.mnist._settings import Settings

__all__ = ["Data", "Processes", "Result", "Settings", "Split", "load", "load_model", "train"]
