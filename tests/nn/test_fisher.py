import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer

import jaxest as jx
from tests.nn.networks import dense_fisher, draws, mlp, mlp_params, normal, shaken

pytestmark = pytest.mark.usefixtures("x64")
STRUCTURES = ["full", "diagonal", "kfac", "ekfac"]
X, PARAMS, LABELS = normal(0, 12, 3), shaken(mlp_params(3, 2, 3)), np.arange(12) % 3


def linear(w, x):
    return x @ w


def scaled_linear(w, inputs):
    x, gains = inputs
    return (x * gains) @ w


def of_mlp(structure, x=X, **options):
    return jx.nn.fisher(mlp, PARAMS, x, **{"likelihood": "categorical", "structure": structure} | options)


def flat(tree):
    return ravel_pytree(tree)[0]


def test_a_softmax_layer_has_the_textbook_information_and_factors():
    w = normal(1, 4, 3)
    p = np.exp(X @ w.T) / np.exp(X @ w.T).sum(1, keepdims=True)
    middles = [np.diag(own) - np.outer(own, own) for own in p]
    full, kronecker = (
        jx.nn.fisher(lambda w, x: x @ w.T, w, X, likelihood="categorical", structure=structure)
        for structure in ("full", "kfac")
    )
    assert_allclose(full.to_dense(), np.mean([np.kron(m, np.outer(x, x)) for m, x in zip(middles, X)], 0))
    (factors,) = kronecker.factors.values()
    assert_allclose(factors.inputs, X.T @ X / len(X))
    assert_allclose(factors.outputs, np.mean(middles, 0))
    assert_allclose(kronecker.to_dense(), np.kron(factors.outputs, factors.inputs))


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_one_linear_gaussian_layer_is_exact(structure):
    found = jx.nn.fisher(mlp, shaken(mlp_params(3, 2)), X + 1, likelihood="gaussian", structure=structure)
    design = np.column_stack([X + 1, np.ones(len(X))])
    assert_allclose(found.to_dense(), np.kron(design.T @ design / len(X), np.eye(2)), atol=1e-12)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_an_operator_agrees_with_its_own_matrix(structure):
    found, v = of_mlp(structure), jax.tree.map(np.cos, PARAMS)
    matrix = np.asarray(found.to_dense())
    assert_allclose(flat(jax.jit(lambda found: found.matvec(v))(found)), matrix @ flat(v), atol=1e-12)
    assert_allclose(flat(found.diagonal()), matrix.diagonal())
    assert_allclose(flat(found.solve(v, 0.01)), np.linalg.solve(matrix + 0.01 * np.eye(17), flat(v)))
    assert_allclose(flat(found.solve(v, 0)), np.linalg.pinv(matrix, 1e-13) @ flat(v), rtol=1e-5)


def test_corrected_eigenvalues_are_nearer_the_truth():
    exact = dense_fisher(mlp, PARAMS, X)
    plain, corrected = (np.linalg.norm(of_mlp(s).to_dense() - exact) for s in ("kfac", "ekfac"))
    assert corrected < plain
    assert_allclose(flat(of_mlp("diagonal").diagonal()), exact.diagonal())


def test_many_parameters_are_solved_without_a_matrix():
    x, v = normal(0, 30, 1200), normal(1, 1200)
    found = jx.nn.fisher(linear, v, x, likelihood="gaussian")
    assert_allclose(found.solve(v, 0.1), np.linalg.solve(x.T @ x / 30 + 0.1 * np.eye(1200), v), atol=1e-8)
    with pytest.raises(ValueError, match="too near to singular"):
        found.solve(v, 0)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_batches_and_masks_change_nothing(structure):
    whole = of_mlp(structure).to_dense()
    assert_allclose(of_mlp(structure, batch_size=5).to_dense(), whole, atol=1e-12)
    assert_allclose(of_mlp(structure, iter([X[:5], X[5:10], X[10:]])).to_dense(), whole, atol=1e-12)
    padded = of_mlp(structure, np.vstack([X, 9 * X[:3]]), mask=np.arange(15) < 12)
    assert_allclose(padded.to_dense(), whole, atol=1e-12)


def test_a_mask_keeps_the_examples_whose_classes_are_equally_likely():
    options = {"likelihood": "categorical", "structure": "kfac", "mask": np.ones(12)}
    (factors,) = jx.nn.fisher(linear, np.zeros((3, 2)), X, **options).factors.values()
    assert_allclose(factors.inputs, X.T @ X / 12)


def test_the_empirical_information_is_the_mean_square_of_the_scores():
    theta, unravel = ravel_pytree(PARAMS)
    scores = jax.jacrev(lambda t: jax.nn.log_softmax(mlp(unravel(t), X))[np.arange(12), LABELS])(theta)
    exact = scores.T @ scores / 12
    for targets in (LABELS, np.eye(3)[LABELS], pd.DataFrame({"label": LABELS * 1.0})):
        assert_allclose(of_mlp("full", targets=targets).to_dense(), exact, atol=1e-12)
    assert_allclose(flat(of_mlp("diagonal", targets=LABELS).diagonal()), exact.diagonal())
    assert_allclose(of_mlp("kfac", targets=LABELS).factors["1.0"].outputs, exact[-3:, -3:])


@pytest.mark.parametrize("structure", ["diagonal", "kfac"])
def test_sampled_passes_approach_the_exact_information(structure):
    exact, sampled = flat(of_mlp(structure).diagonal()), of_mlp(structure, samples=2000)
    assert_allclose(flat(sampled.diagonal()), exact, rtol=0.05)
    assert not np.allclose(flat(sampled.diagonal()), exact, rtol=1e-4)
    assert "sampled, with 2,000 random passes" in str(sampled)


@pytest.mark.parametrize(
    ("likelihood", "weight", "tolerance"),
    [
        ("bernoulli", lambda z: np.exp(z) / (1 + np.exp(z)) ** 2, 1e-10),
        (lambda z: dist.Bernoulli(logits=z), lambda z: np.exp(z) / (1 + np.exp(z)) ** 2, 1e-10),
        (lambda z: dist.Poisson(jnp.exp(z)), np.exp, 1e-10),
        (lambda z: dist.Normal(z, jnp.exp(z)), lambda z: np.exp(-2 * z) + 2, 1e-10),
        (lambda z: dist.StudentT(5.0, z, 2.0), lambda z: 6 / 8 / 4 + 0 * z, 0.03),
    ],
)
def test_a_likelihood_weighs_each_example_by_its_own_information(likelihood, weight, tolerance):
    x, w = np.vstack([[0.0, 0.0], 1 + normal(0, 400, 2)]), np.array([0.3, -0.3])
    x[1] = 1  # a logit of exactly 0
    found = jx.nn.fisher(linear, w, x, likelihood=likelihood)
    exact = (x.T * weight(x @ w)) @ x / len(x)
    assert_allclose(found.to_dense(), exact, rtol=tolerance)
    assert_allclose(found.diagonal(), exact.diagonal(), rtol=tolerance)


def test_outputs_may_be_a_pytree_with_a_shared_scale():
    found = jx.nn.fisher(
        lambda p, x: (x @ p["w"], p["log_sd"]),
        draws(w=(3,)) | {"log_sd": 0.0},
        X,
        likelihood=lambda out: dist.Normal(out[0], jnp.exp(out[1])),
        structure="kfac",
    )
    assert_allclose(found.to_dense(), jax.scipy.linalg.block_diag(2.0, X.T @ X / 12), atol=1e-12)


def test_a_changed_closure_gives_the_new_answer_and_compiles_nothing(compilations):
    gains = np.ones(3)

    def diagonal():
        options = {"likelihood": "gaussian", "structure": "kfac"}
        return np.asarray(jx.nn.fisher(lambda w, x: (x * gains) @ w, np.ones(3), X, **options).diagonal())

    before, count = diagonal(), len(compilations)
    gains *= 2
    assert_allclose(diagonal(), 4 * before)
    assert len(compilations) == count


def test_it_keeps_single_precision_and_works_under_jit():
    params = mlp_params(3, 2, 3)

    def diagonal(params, x):
        return jx.nn.fisher(mlp, params, x, likelihood="categorical", structure="ekfac").diagonal()

    traced = jax.jit(diagonal)(params, X)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(traced)} == {"float32"}
    assert_allclose(flat(traced), flat(diagonal(params, X)), rtol=1e-3)


def test_an_operator_can_be_stored():
    found = of_mlp("kfac")
    assert_allclose(pickle.loads(pickle.dumps(found)).to_dense(), found.to_dense())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structure": "diag"}, "Did you mean 'diagonal'"),
        ({"likelihood": "softmax"}, "likelihood='softmax' is not available"),
        ({"samples": 3}, "samples= does not apply"),
        ({"targets": LABELS + 1}, r"Example 2 of batch 0 .* no finite log-likelihood"),
        ({"targets": LABELS[:5]}, r"targets have shape \(5,\), but the outputs call for \(12,\)"),
        ({"x": np.where(np.arange(12)[:, None] == 7, np.nan, X), "batch_size": 5}, "Example 2 of batch 1"),
        ({"mask": np.ones(5)}, "The mask has shape"),
        ({"mask": np.full(12, 0.5)}, "other than 0 and 1"),
        ({"mask": np.zeros(12)}, "leaves no target"),
        ({"x": iter([])}, "no batch"),
        ({"x": iter([X, X]), "targets": [LABELS]}, "same number of batches"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        of_mlp(**{"structure": "full"} | options)


def test_a_vector_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"v has shape \(2, 3\) at `0.0`"):
        of_mlp("kfac").matvec(jax.tree.map(np.transpose, PARAMS))


@pytest.mark.parametrize("structure", ["full", "kfac", "ekfac"])
def test_inputs_in_large_units_do_not_drown_the_others_in_single_precision(structure):
    x = load_breast_cancer().data
    exact = np.linalg.inv(x.T @ x / 4 + np.eye(30)).diagonal() ** 0.5
    with jax.enable_x64(False):
        options = {"likelihood": "bernoulli", "structure": structure, "prior_precision": 1}
        posterior = jx.nn.laplace(linear, np.zeros(30, np.float32), x, np.zeros(len(x)), **options)
        assert_allclose(posterior.se, exact, rtol=0.02)


def test_a_loader_may_fill_one_buffer_again():
    def loader(buffer):
        for value in (1, 2, 3):
            buffer[:] = value
            yield buffer

    found = jx.nn.fisher(linear, np.ones(1), loader(np.zeros((2, 1))), likelihood="gaussian")
    assert_allclose(found.to_dense(), [[14 / 3]])


def test_squeezed_outputs_and_shared_inputs_are_taken_one_example_at_a_time():
    def apply(w, inputs):
        return (inputs["gain"] * inputs["x"] @ w).squeeze()

    inputs = collections.UserDict(x=X, gain=2.0)
    found = jx.nn.fisher(apply, np.ones((3, 2)), inputs, likelihood="gaussian", batch_size=11)
    assert found._batches[0].single is not None
    assert_allclose(found.diagonal(), 4 * (X**2).mean(0)[:, None] * [1, 1])


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_shared_input_of_length_one_is_not_the_batch(structure):
    inputs = (X, np.full((1, 3), 2.0))
    found = jx.nn.fisher(scaled_linear, np.ones(3), inputs, likelihood="gaussian", structure=structure)
    assert found.examples == 12
    assert_allclose(found.diagonal(), 4 * (X**2).mean(0))


def test_each_example_has_its_own_draws_beside_a_short_shared_input():
    x, options = 1 + normal(0, 400, 2), {"likelihood": lambda z: dist.StudentT(5.0, z, 2.0)}
    found = jx.nn.fisher(scaled_linear, np.ones(2), (x, np.ones(2)), structure="diagonal", **options)
    assert_allclose(found.diagonal(), 6 / 8 / 4 * (x**2).mean(0), rtol=0.03)


def test_a_network_for_one_size_of_batch():
    def apply(w, x):
        assert len(x) == 12
        return x @ w

    assert_allclose(jx.nn.fisher(apply, np.ones(3), X, likelihood="gaussian").diagonal(), (X**2).mean(0))
