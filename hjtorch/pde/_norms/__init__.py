"""Hopf's formula where J and H are both built on norms, which is solved to rounding. Start at pair.py.

forms       the form of a function, from its class or from its operations
pair        the problem of two forms, and the choice of a method
cpp         the methods of csrc/hopf, for convex H
diagonal    the same for diagonal matrices, in plain torch
farthest    the closed forms for concave H
bounds      the results that a control and weights prove, in plain torch
faces       the equations of optimality near an answer, which give its derivatives
"""
