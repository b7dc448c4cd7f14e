"""From an optimum to its uncertainty: covariances, the delta method, intervals and tests.

Arrays go in and arrays come out. Nothing here knows of frames, labels or printing.
"""
