"""The machinery behind `cole_hopf` in up to three dimensions: lattices for the Cole-Hopf integral.

    S(x, t) = -eps log of the integral over y of exp(-(J(y) + |x - y|^2 / (2 t)) / eps) / (2 pi eps t)^(n / 2)

A lattice of nodes y makes the trapezoidal rule for it a Cole-Hopf net. groups.py sorts the points into groups
that share lattices, integrand.py says which nodes carry weight, search.py finds where they lie, lattice.py
holds them, and refinement.py refines until S settles.
"""
