"""Where an estimate came from: an optimum, moments, a statistic, an average, or several of those.

Each source gives its units' scores, and makes its values again under new weights.
"""
