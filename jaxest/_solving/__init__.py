"""Finds the optimum of a sum of terms, and says whether it is one.

The problem, the solver, its implicit derivative and the diagnosis of failures belong here.
"""
