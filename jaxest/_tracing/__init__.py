"""Turns the user's Python function into a program that can be cached, rewritten and compiled.

The float64 scope, capture, rewrites of jaxprs, linear taps and row blocks belong here.
"""
