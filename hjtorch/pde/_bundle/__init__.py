"""Hopf's formula for any convex J and H, from their values and gradients alone. Start at flow.py.

A tangent plane of J at y has a slope p and proves S >= <p, x - y> + J(y) - t H(p). One of t H at q has a
slope v and proves S <= J(x - v) + <v, q> - t H(q). So do mixtures of tangent planes, which a kink needs.

flow     the two stages, the test of the gap, and the derivatives
oracle   tangent planes and Hessians of the user's functions, and what is known of each point
descent  the first stage: gradient steps, which are enough where the functions are smooth
rounds   the second stage: a bundle of tangent planes for each function
game     the saddle point of two bundles, by an interior-point method
"""
