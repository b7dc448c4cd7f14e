"""Plain tables as text and as HTML. Nothing here computes a statistic."""
