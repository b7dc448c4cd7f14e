"""Resampling as a change of weights: schemes, refits and intervals. Arrays go in and arrays come out."""
