"""Hessian-free Newton optimisation, for any model.

The optimiser
    _hessian_free  its options, its state, and a step that happens whole or not at all
    _report        what a step did
    _step          what a full-batch and a mini-batch step both start from
    _space         the parameters, and other lists of tensors, as flat vectors
    _ranks         agreement between processes

The user's code
    _closure       calls a closure, in any of its styles
    _replay        gives every call in a step the same random draw and the same buffers
    _misuse        refuses code that would train the wrong thing
    _edits         notices changes to the parameters between steps, such as clamping

The loss and its curvature G
    _objective     the loss, its gradient and products with G, over all closures and ranks
    _graph         walks an autograd graph, and differentiates between places in it
    _terms         finds the squares and other convex terms of a loss
    _head          the derivatives of those terms by the model's outputs
    _curvature     the gradient and the products of one closure

The Jacobian as a matrix
    _cost          whether it pays, and how many rows it gets
    _uses          the places where a graph applies a weight to a batch
    _layout        which residual each row of a batch belongs to
    _jacobian      its rows and columns for one closure, whole or sketched
    _centring      coordinates in which a first layer is damped as if its inputs were centred
    _assembly      joins them over closures and ranks, and checks the result against autograd
    _root          the result: a matrix A with AᵀA = G

A full-batch step
    _newton        chooses how to solve the Newton system, and judges whether the point is stationary
    _units         a unit for each parameter, so that damping does not depend on the user's units
    _systems       the damped Newton system, solved by a factor or by conjugate gradients
    _factor        Cholesky and QR factors
    _cg            conjugate gradients, and a preconditioner from its earlier directions
    _preconditioning
                   chooses among the next three for conjugate gradients, and renews them
    _dense_layers  Kronecker factors of a model of dense layers, read from its graph
    _kronecker     Kronecker factors of any model, learnt from products
    _offsets       a preconditioner for the offsets of log-sum-exp layers
    _bounds        bounds on the parameters, and the step that respects them
    _search        bends, shortens or extends the step, and adapts the damping

A mini-batch step
    _stochastic    the step, and the average of the iterates
    _schedule      how often it updates, measures the curvature and takes statistics
    _soap          its preconditioner
"""

from hjtorch.optim._hessian_free import HessianFree
from hjtorch.optim._report import StepReport

__all__ = ["HessianFree", "StepReport"]
