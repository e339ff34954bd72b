"""The entry point for torch.compile, imported only while it traces, because torch._dynamo loads slowly.

Dynamo would replace each autograd Function by one that has no second or forward derivative and no vmap rule.
Kept whole in its graph, they are traced by AOTAutograd instead, down to the registered operators.
"""

import torch

from hjtorch._ops import quantities

evaluate = torch.compiler.allow_in_graph(quantities.evaluate)
