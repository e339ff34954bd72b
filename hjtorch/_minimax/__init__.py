"""The least value of a convex target at z + sum_j G_j u_j, over controls u_j in a convex set, with a proof.

This package lies above `convex` and `nn`, and below `control`.

sets       a set of controls, as the image of a unit set
polytopes  the linear programs and the centre that this takes for a polytope
targets    a target, as a maximum of affine functions
program    the saddle-point problem of the two, and the table of its results
search     solving one program, or the least of several, on either backend
proof      the bounds that a plan and weights prove
interior   the interior-point method in plain torch, with `players`
cpp        the same method in csrc/control, for CPU tensors, with coordinate descent for far states
first_step the C++ solver's programs with another first step, without building them again
bundle     any convex function as the target, by a sequence of programs
"""
