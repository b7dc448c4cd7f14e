"""The Laplace posterior, consolidation, pruning and spectra."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from sklearn.datasets import load_digits

import jaxest as jx
from tests.nn.networks import dense_fisher, mlp, mlp_params, normal, shaken

X, Y, NEW = normal(0, 20, 3) + 0.5, normal(1, 20, 2), normal(2, 4, 3)


def linear(w, x):
    return x @ w


@pytest.mark.usefixtures("x64")
class TestLaplace:
    @pytest.mark.parametrize("structure", ["full", "kfac", "ekfac"])
    def test_it_is_bayesian_linear_regression(self, structure):
        cov = np.linalg.inv(X.T @ X + 2 * np.eye(3))
        posterior = jx.nn.laplace(
            linear,
            cov @ X.T @ Y,
            X,
            Y,
            likelihood="gaussian",
            structure=structure,
            prior_precision=2,
            batch_size=8,
        )
        marginal = stats.multivariate_normal(cov=np.eye(20) + X @ X.T / 2)
        assert_allclose(posterior.log_evidence, marginal.logpdf(Y.T).sum())
        assert_allclose(posterior.se, np.sqrt(cov.diagonal())[:, None] * [1, 1])
        predicted, variance = posterior.predict(NEW), ((NEW @ cov) * NEW).sum(1)[:, None] * [1, 1]
        assert_allclose(predicted.se, variance**0.5)
        assert_allclose(predicted.mean, NEW @ cov @ X.T @ Y)
        assert_allclose(predicted.sd, (1 + variance) ** 0.5)
        assert_allclose(np.cov(posterior.sample(20_000)[:, :, 1].T), cov, atol=0.003)
        assert "Laplace posterior" in str(posterior)

    def test_the_default_prior_makes_the_evidence_largest(self):
        def posterior(precision):
            return jx.nn.laplace(
                mlp, shaken(mlp_params(3, 2, 2)), X, Y, likelihood="gaussian", prior_precision=precision
            )

        best = posterior(None)
        assert all(
            posterior(best.prior_precision * factor).log_evidence < best.log_evidence
            for factor in (0.99, 1.01)
        )

    @pytest.mark.parametrize("structure", ["diagonal", "kfac"])
    def test_a_classifier_averages_its_probabilities_over_the_posterior(self, structure):
        params = shaken(mlp_params(3, 2, 2))
        posterior = jx.nn.laplace(
            mlp, params, X, Y.argmax(1), likelihood="categorical", structure=structure, prior_precision=0.5
        )
        theta, unravel = ravel_pytree(params)
        jacobian = jax.jacobian(lambda theta: mlp(unravel(theta), NEW))(theta)
        cov = jacobian @ np.linalg.inv(20 * posterior.fisher.to_dense() + 0.5 * np.eye(14)) @ jacobian.mT
        predicted, contrast = posterior.predict(NEW, batch_size=3), np.array([-1, 1])
        assert_allclose(predicted.cov, cov)
        for found, mean, variance in zip(
            predicted.mean[:, 1], mlp(params, NEW) @ contrast, cov @ contrast @ contrast
        ):
            law = stats.norm(mean, variance**0.5)
            exact = integrate.quad(lambda z, law=law: special.expit(z) * law.pdf(z), -40, 40)[0]
            assert_allclose(found, exact, atol=0.003)


IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = (IMAGES / 16).astype(np.float32)
TRAIN, TEST = np.arange(len(LABELS)) % 3 > 0, np.arange(len(LABELS)) % 3 == 0


@jax.jit
def trained(params, images, penalty=None, strength=0.0):
    def loss(params):
        fit = optax.softmax_cross_entropy_with_integer_labels(
            mlp(params, images[TRAIN]), LABELS[TRAIN]
        ).mean()
        return fit + (0 if penalty is None else strength * penalty(params))

    def step(_, carry):
        updates, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    adam = optax.adam(0.01)
    return jax.lax.fori_loop(0, 300, step, (params, adam.init(params)))[0]


def accuracy(params, images=IMAGES):
    return float((mlp(params, images[TEST]).argmax(1) == LABELS[TEST]).mean())


@pytest.fixture(scope="module")
def classifier():
    params = trained(mlp_params(64, 64, 10), IMAGES)
    options = {"likelihood": "categorical"}
    return params, {
        s: jx.nn.fisher(mlp, params, IMAGES[TRAIN], structure=s, **options) for s in ("diagonal", "kfac")
    }


@pytest.mark.parametrize("structure", ["diagonal", "kfac"])
def test_consolidation_keeps_a_task_that_fine_tuning_forgets(classifier, structure):
    params, fishers = classifier
    shuffled, penalty = (
        IMAGES[:, np.random.default_rng(0).permutation(64)],
        jx.nn.consolidation(fishers[structure], params),
    )
    forgetful, kept = (trained(params, shuffled, penalty, strength) for strength in (0.0, 100.0))
    assert accuracy(params) > 0.95
    assert accuracy(forgetful) < 0.7
    assert accuracy(kept) > 0.85
    assert accuracy(kept, shuffled) > 0.85


def test_fisher_pruning_beats_random_and_magnitude_pruning(classifier):
    params, fishers = classifier
    scores = {
        "random": shaken(params),
        "magnitude": jax.tree.map(abs, params),
        "damage": jx.nn.saliency(fishers["diagonal"], params),
        "surgeon": jx.nn.saliency(fishers["kfac"], params, method="surgeon"),
    }
    pruned = {name: jx.nn.prune(params, own, 0.8) for name, own in scores.items()}
    pruned["made up"] = jx.nn.prune(params, scores["surgeon"], 0.8, fisher=fishers["kfac"])
    assert {int((ravel_pytree(own)[0] == 0).sum()) for own in pruned.values()} == {round(0.8 * 4810)}
    found = {name: accuracy(own) for name, own in pruned.items()}
    assert min(found["damage"], found["surgeon"]) > found["random"] + 0.3
    assert found["made up"] > found["damage"] > found["magnitude"]


@pytest.mark.usefixtures("x64")
def test_saliency_is_the_rise_of_a_quadratic_loss():
    w = np.linalg.lstsq(X, Y[:, 0])[0]
    fisher = jx.nn.fisher(linear, w, X, likelihood="gaussian", structure="kfac")

    def rise(other):
        return np.mean((Y[:, 0] - X @ other) ** 2 - (Y[:, 0] - X @ w) ** 2) / 2

    refitted = [np.insert(np.linalg.lstsq(np.delete(X, i, 1), Y[:, 0])[0], i, 0) for i in range(3)]
    assert_allclose(jx.nn.saliency(fisher, w), [rise(w * (np.arange(3) != i)) for i in range(3)])
    assert_allclose(jx.nn.saliency(fisher, w, method="surgeon", damping=1e-12), list(map(rise, refitted)))
    assert_allclose(jx.nn.prune(w, np.array([1.0, 0, 1]), 1 / 3, fisher=fisher, damping=1e-12), refitted[1])
    with pytest.raises(ValueError, match=r"at most 0\.3333"):
        jx.nn.prune(w, np.array([np.inf, 0, np.inf]), 0.7)


@pytest.mark.usefixtures("x64")
def test_spectra_find_the_directions_that_matter():
    directions = np.linalg.qr(normal(0, 6, 2))[0]
    x, params = normal(1, 50, 2) @ directions.T + 0.01 * normal(2, 50, 6), shaken(mlp_params(6, 5))
    found = jx.nn.spectra(jx.nn.fisher(mlp, params, x, likelihood="gaussian", structure="kfac"))
    exact = dense_fisher(mlp, params, x, "gaussian")[:30, :30]
    assert_allclose(found.eigenvalues("0.0"), np.linalg.eigvalsh(exact)[::-1])
    assert (found.ranks(0.99), found.ranks(1)) == ({"0.0": 2}, {"0.0": 5})
    inputs = found.subspace("0.0", 2).inputs
    assert_allclose(inputs @ inputs.T, directions @ directions.T, atol=0.01)
    # The best rank-1 change in the predictions is reduced-rank regression's.
    [(w, b)], (left, values, right) = found.low_rank(params, 1), np.linalg.svd(x @ params[0][0])
    assert_allclose(x @ w, values[0] * np.outer(left[:, 0], right[0]), atol=1e-4)
    assert_allclose(b, params[0][1])
    assert found.summary().loc["0.0", "rank_99"] == 2
    assert "rank 99%" in str(found)
    assert found.plot().get_xlabel() == "rank"
    with pytest.raises(ValueError, match='structure="kfac"'):
        jx.nn.spectra(jx.nn.fisher(mlp, params, jnp.asarray(x), likelihood="gaussian"))
