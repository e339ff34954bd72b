"""The entry point for torch.compile. It is imported only while that traces, as torch._dynamo loads slowly.

Dynamo would replace each autograd Function by one that has no second or forward derivative and no vmap rule.
So it is told to keep this call whole, and AOTAutograd traces it instead, down to the registered operators.
"""

import torch

from hjtorch._ops import layer

in_graph = torch.compiler.allow_in_graph(layer.in_graph)
