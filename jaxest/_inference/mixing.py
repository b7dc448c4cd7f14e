"""How well chains have mixed. Each function takes chains by draws by values."""

import numpy as np

from jaxest._arrays import Array


def r_hats(chains: Array) -> Array:
    """The larger of the split R-hats of the ranks and of the folded ranks (Vehtari et al., 2021)."""
    from numpyro.diagnostics import split_gelman_rubin
    from scipy import special, stats

    def of_ranks(pooled: Array) -> Array:
        scores = special.ndtri((stats.rankdata(pooled, axis=0) - 3 / 8) / (len(pooled) + 1 / 4))
        return split_gelman_rubin(scores.reshape(chains.shape))

    pooled = chains.reshape(-1, chains.shape[-1])
    with np.errstate(all="ignore"):  # a constant has none
        return np.fmax(of_ranks(pooled), of_ranks(abs(pooled - np.median(pooled, 0))))


def effective_sizes(chains: Array) -> Array:
    from numpyro.diagnostics import effective_sample_size

    with np.errstate(all="ignore"):
        sizes, count = effective_sample_size(chains), chains.shape[0] * chains.shape[1]
    # Antithetic chains can make the estimate huge or negative, so it is capped, as in Stan.
    return np.where(sizes <= 0, np.inf, sizes).clip(max=count * np.log10(count))
