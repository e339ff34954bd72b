"""What the layers, solvers and `fit` share in handling users' points and functions.

points       checks of x, t and other arguments
chunks       the memory budget, and the loop over chunks of points
functions    calling a user's function in the solver's dtype and on its device
gradients    the gradient of such a function, whatever autograd mode the caller is in
subgradients the same on its kinks, where autograd's may be wrong
convexity    testing that it is convex or concave, with the next four
composition  proving that from the operations that it is made of
curvature    searching for the lowest curvature
switches     the arguments of its minima and clamps, which lead to hidden wells
regions      the sets in which those searches look
norm_forms   reading a norm out of the operations of a function
settings     keeping a module's step, eps or horizon in its state dict
fingerprints what a state dict records of a user's function
identify     the points at which it compares a function of [..., n]
tracing      behaviour under torch.compile, torch.export and torch.func
"""
