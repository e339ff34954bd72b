"""What lies between `hjtorch.functional` and the kernels. docs/architecture.md follows a call through it.

layer      the entry point, which chooses between the two routes
inputs     the checks of a layer's arguments, and the named tuple that holds them
recording  whether autograd, a transform or a compiler records the call
autograd   the derivative rules, on the base class in `operator`
formulas   each quantity as a plain-torch formula, which `chunked` runs on chunks of points
saved      the scores of a recorded log-sum-exp, for the optimiser
compiled   what torch.compile must be told
backends   the contract of a backend, and the C++, Triton and plain-torch ones
"""
