"""The machinery behind `cole_hopf` beyond the reach of lattices: importance sampling.

    S(x, t) = -eps log E exp(-J(x + sqrt(eps t) u) / eps),  with u standard normal

Samples of the offset u are drawn from a proposal that resembles the integrand, and weighted by their ratio.

cost        the integrand
normals     the random and quasi-random numbers
wells       searching for the wells of the integrand
descent     the gradient descent of that search
landmarks   the starts to which the arguments of minima and clamps in the data lead
gaussians   fitting a Gaussian to a well
components  the distinct Gaussians of each point
mixture     the proposal made of those, and annealing where they fit badly
slices      the proposal for data that are nearly a sum over the coordinates
trials      judging a proposal
plans       choosing one for each point
samples     drawing from it, and again for a derivative
estimate    the result and its error
"""
