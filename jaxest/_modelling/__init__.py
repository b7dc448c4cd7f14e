"""Reads the user's functions against their data.

Tracing a model, the problem that it makes, the response's distribution and functions of rows belong here.
"""
