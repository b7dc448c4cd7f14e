"""Turns what the user passes into checked arrays.

Tables and their columns, parameter declarations and labels, and the sampling of the rows belong here.
"""
