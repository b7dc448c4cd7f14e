"""Plain tables as text, HTML, LaTeX and plots. Nothing here computes a statistic."""
