"""The calls that users make: each builds a problem from a model and data, and hands it to the core."""
