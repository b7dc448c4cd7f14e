"""Each kind of layer, in each framework, against the dense Fisher information."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxest as jx
from tests.nn import networks as nets
from tests.nn.networks import dense_fisher, draws, normal, tokens

pytestmark = pytest.mark.usefixtures("x64")


def information(apply, params, x, structure="kfac", likelihood="categorical", **options):
    return jx.nn.fisher(apply, params, x, likelihood=likelihood, structure=structure, **options)


def assert_blocks_are_exact(apply, params, x, likelihood="categorical"):
    """Wherever K-FAC has an entry, it is the true one, and that includes the whole diagonal."""
    found = information(apply, params, x, likelihood=likelihood)
    matrix, exact = np.asarray(found.to_dense()), dense_fisher(apply, params, x, likelihood)
    inside = (matrix != 0) | np.eye(len(exact), dtype=bool)
    assert_allclose(matrix[inside], exact[inside], atol=1e-9)
    assert (abs(matrix - np.diag(matrix.diagonal())) > 1e-6).any()
    return found.layers


@pytest.mark.parametrize("framework", nets.EVERY_KIND)
@pytest.mark.slow
def test_every_kind_of_layer_is_exact_for_one_example(framework):
    apply, params, x = nets.EVERY_KIND[framework]()
    layers = assert_blocks_are_exact(apply, params, x[:1])
    table = layers.summary()
    assert not layers.fallbacks
    assert sorted(table["layer"]) == ["bias"] * 3 + ["convolution", "dense", "embedding", "scale"]
    assert {"Kronecker diag 5 by 3", "Kronecker 7 by 2", "Kronecker 3 by 3", "full 3"} <= set(
        table["curvature"]
    )
    assert table["curvature"].str.startswith("with").sum() == 2


@pytest.mark.parametrize("framework", nets.EVERY_KIND)
@pytest.mark.slow
def test_the_full_and_diagonal_structures_are_exact_in_each_framework(framework):
    apply, params, x = nets.EVERY_KIND[framework]()
    exact, full = dense_fisher(apply, params, x), information(apply, params, x, "full")
    assert_allclose(full.to_dense(), exact, atol=1e-10)
    assert_allclose(ravel_pytree(full.diagonal())[0], exact.diagonal(), atol=1e-10)


@jax.custom_vjp
def own_product(w, x):
    return x @ w


own_product.defvjp(lambda w, x: (x @ w, (w, x)), lambda saved, g: (saved[1].T @ g, g @ saved[0].T))


def sliced(p, x):
    q, k = jnp.split(p["qk"], 2, axis=1)
    return jnp.tanh(x @ q) * (x @ k) @ p["flat"][3:].reshape(2, 3) + p["flat"][:3]


def scanned(p, x):
    return lax.scan(
        jax.checkpoint(lambda h, own: (jnp.tanh(h @ own[0] + own[1]), None)),
        x,
        (p["w"], p["b"]),
        reverse=True,
    )[0]


def branched(p, x):
    return lax.cond(x.sum() < 100, lambda: jnp.tanh(x @ p["w"]), lambda: x @ p["v"]) @ p["v"]


ONE_POSITION = {
    "einsum": (
        lambda p, x: jnp.einsum("bhd,dho->bo", jnp.einsum("bi,hid->bhd", x, p["u"]), p["v"]),
        draws(u=(2, 3, 2), v=(2, 2, 3)),
    ),
    "heads": (
        lambda p, x: jnp.einsum("hio,bhi->bho", p["w"], nets.two_places(x)).prod(1),
        draws(w=(2, 3, 3)),
    ),
    "gains": (lambda p, x: (x @ (p["w"] / jnp.sqrt(3.0) + 1)) * 0.3 - 2 * -p["b"], draws(w=(3, 3), b=(3,))),
    "merged gains": (lambda p, x: ((p["w"] * 0.4) @ x.T).T * 0.3 + 2 * p["b"], draws(w=(3, 3), b=(3,))),
    "sum(w * x)": (lambda p, x: jnp.sum(p["w"] * x[:, None], -1) + p["b"], draws(w=(4, 3), b=(4,))),
    "curved scales": (
        lambda p, x: x * jnp.exp(p["s"]) / (2 + p["t"] ** 2) * (1 + p["u"]),
        draws(s=(3,), t=(3,), u=(3,)),
    ),
    "class token": (
        lambda p, x: jnp.concatenate([jnp.tile(p["token"], (len(x), 1)), x], 1).cumprod(1),
        draws(token=(1, 2)),
    ),
    "slices": (sliced, draws(qk=(3, 4), flat=(9,))),
    "indexed stack": (lambda p, x: jnp.tanh(x @ p["w"][0]) @ p["w"][1], draws(w=(2, 3, 3))),
    "scan and remat": (scanned, draws(w=(3, 3, 3), b=(3, 3))),
    "jit": (
        lambda p, x: jax.jit(lambda p, x: x @ p["w"])(p, x) @ jax.jit(jnp.transpose)(p["v"]),
        draws(w=(3, 2), v=(3, 2)),
    ),
    "low rank": (lambda p, x: x @ p["w"] + x @ p["a"] @ p["b"], draws(w=(3, 3), a=(3, 2), b=(2, 3))),
}


@pytest.mark.parametrize("name", ONE_POSITION)
def test_however_a_layer_is_written(name):
    assert not assert_blocks_are_exact(*ONE_POSITION[name], normal(0, 1, 3)).fallbacks


def test_layers_in_flax_scan_and_remat():
    layers = assert_blocks_are_exact(*nets.from_linen(nets.LinenStack(), normal(0, 1, 3)))
    assert {"2 x Kronecker 4 by 3", "2 x full 3"} <= set(layers.summary()["curvature"])


def test_a_layer_in_a_conditional():
    params = draws(w=(3, 3), v=(3, 3))
    assert not assert_blocks_are_exact(branched, params, normal(0, 1, 3) * 1.0, "gaussian").fallbacks


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (2, 3)},
        {"kernel_size": (2, 2), "strides": 2, "padding": ((1, 0), (0, 2)), "kernel_dilation": (2, 1)},
        {"kernel_size": (2, 2), "feature_group_count": 2, "input_dilation": 2, "padding": 1},
        {"kernel_size": (3, 1), "padding": "CIRCULAR"},
    ],
)
def test_a_linear_gaussian_convolution_is_exact(options):
    """Its outputs are independent, with one variance, so that nothing is lost by sharing the weights."""
    module = linen.Conv(4, **options)
    assert not assert_blocks_are_exact(*nets.from_linen(module, normal(0, 3, 4, 3, 2)), "gaussian").fallbacks


def test_equinox_convolutions_and_weights_shared_over_a_sequence():
    for build, shape in [
        (lambda key: eqx.nn.Conv2d(2, 3, 2, padding=1, key=key), (3, 2, 3, 2)),
        (lambda key: eqx.nn.ConvTranspose1d(2, 3, 2, stride=2, key=key), (3, 2, 3)),
    ]:
        assert not assert_blocks_are_exact(*nets.from_equinox(build, normal(0, *shape)), "gaussian").fallbacks
    assert_blocks_are_exact(*nets.from_linen(linen.Dense(2), normal(0, 3, 4, 2)), "gaussian")


def test_a_weight_shared_by_a_loop_is_pooled_like_one_that_is_written_out():
    params, x = draws(w=(2, 3), u=(3, 3), b=(3,)), normal(0, 5, 4, 2)

    def cell(p, h, x):
        return jnp.tanh(x @ p["w"] + h @ p["u"] + p["b"])

    def looped(p, x):
        return lax.scan(lambda h, x: (cell(p, h, x), None), jnp.zeros((len(x), 3)), x.swapaxes(0, 1))[0]

    def written_out(p, x):
        h = jnp.zeros((len(x), 3))
        for t in range(4):
            h = cell(p, h, x[:, t])
        return h

    one, other = (information(apply, params, x) for apply in (looped, written_out))
    assert_allclose(one.to_dense(), other.to_dense(), atol=1e-12)
    assert set(one.layers.summary()["layer"]) == {"dense, in a loop", "bias"}
    assert set(other.layers.summary()["layer"]) == {"dense, used 4 times", "bias"}
    diagonal = information(looped, params, x, "diagonal").diagonal()
    assert_allclose(ravel_pytree(diagonal)[0], dense_fisher(looped, params, x).diagonal(), atol=1e-12)


def test_tied_weights_add_their_uses():
    """Each use has its own outputs, so the information is the sum of two Kronecker products."""

    def apply(w, x):
        return jnp.concatenate([x[:, :3] @ w, x[:, 3:] @ w.T], 1)

    w, x = normal(0, 3, 2), normal(1, 8, 5)
    found, exact = information(apply, w, x, likelihood="gaussian"), dense_fisher(apply, w, x, "gaussian")
    assert found.layers.summary()["layer"].item() == "dense, used 2 times"
    for partial_trace in ("iojo->ij", "ioip->op"):
        assert_allclose(
            *(np.einsum(partial_trace, np.reshape(m, (3, 2, 3, 2))) for m in (found.to_dense(), exact))
        )


def test_a_transformer_with_a_tied_embedding():
    apply, params, x = nets.from_linen(nets.LinenTransformer(), tokens(4, 3))
    exact, corrected = dense_fisher(apply, params, x), information(apply, params, x, "ekfac")
    table = corrected.layers.summary()
    assert table.loc["params.Embed_0.embedding", "layer"] == "embedding and dense, used 2 times"
    assert table.loc["params.MultiHeadDotProductAttention_0.out.kernel", "curvature"] == "Kronecker 5 by 4"
    assert table.loc["params.MultiHeadDotProductAttention_0.query.kernel", "curvature"] == "Kronecker 5 by 4"
    assert list(corrected.layers.fallbacks) == ["params.places"]
    # In its own eigenvectors it has the exact diagonal, so that what it misses is orthogonal to it.
    matrix = np.asarray(corrected.to_dense())
    assert_allclose(np.trace(matrix), np.trace(exact))
    assert_allclose(np.sum(matrix * exact), np.sum(matrix * matrix))


def test_the_gates_of_an_lstm_are_one_layer():
    layers = assert_blocks_are_exact(*nets.from_linen(nets.LinenLSTM(), normal(0, 1, 1, 3)))
    assert not layers.fallbacks
    assert {"Kronecker 3 by 8"} == {text for text in layers.summary()["curvature"] if text.startswith("K")}


FALLBACKS = {
    "passes through sin": lambda p, x: x @ jnp.sin(p["w"]),
    "passes through mul": lambda p, x: x @ (p["w"] * np.tri(3)),
    "passes through custom_vjp_call": lambda p, x: own_product(p["w"], x),
    "is transformed before it meets the inputs": lambda p, x: x @ (p["w"] @ np.tri(3)),
    "is used in part": lambda p, x: x[:, :2] @ p["w"][:2],
    "is used in ways that overlap": lambda p, x: x @ p["w"] + x[:, :2] @ p["w"][:2],
    "does not affect the outputs": lambda p, x: x @ lax.stop_gradient(p["w"]),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_fallback_is_listed_and_has_the_exact_diagonal(reason):
    def apply(p, x):
        return jnp.tanh(FALLBACKS[reason](p, x)) @ p["v"]

    params, x = draws(v=(3, 2), w=(3, 3)), normal(0, 4, 3)
    found = information(apply, params, x)
    assert found.layers.fallbacks == {"w": reason}
    assert f"Diagonal only: `w`, which {reason}." in str(found)
    assert_allclose(found.diagonal()["w"].ravel(), dense_fisher(apply, params, x).diagonal()[6:], atol=1e-12)


def test_a_side_that_is_too_long_has_a_diagonal_factor():
    layers = jx.nn.layers(lambda w, x: x @ w, np.ones((5000, 2)), np.ones((1, 5000)))
    assert layers.summary()["curvature"].item() == "Kronecker diag 5000 by 2"
    assert "A side of over 4,096 has a diagonal factor: `params`." in str(layers)


def test_a_bias_does_not_make_a_side_too_long():
    layers = jx.nn.layers(nets.mlp, [(np.ones((4096, 2)), np.ones(2))], np.ones((1, 4096)))
    assert "Kronecker 4097 by 2" in str(layers)
    assert "diagonal factor" not in str(layers)


class Normed(linen.Module):
    @linen.compact
    def __call__(self, x, is_training):
        h = linen.BatchNorm(not is_training)(linen.Dense(3)(x))
        return linen.Dense(2)(linen.Dropout(0.4, deterministic=not is_training)(jnp.tanh(h)))


@pytest.mark.parametrize("is_training", [False, True])
def test_batch_norm_and_dropout_come_through_the_context(is_training):
    x = normal(0, 6, 2)
    variables = Normed().init(jax.random.key(0), x, False)
    params, context = nets.shaken(variables["params"]), (jax.random.key(1), variables["batch_stats"])

    def apply(p, x, context):
        variables = {"params": p, "batch_stats": context[1]}
        return Normed().apply(variables, x, is_training, rngs={"dropout": context[0]}, mutable="batch_stats")[
            0
        ]

    exact = dense_fisher(lambda p, x: apply(p, x, context), params, x)
    diagonal = information(apply, params, x, "diagonal", context=context)
    assert_allclose(ravel_pytree(diagonal.diagonal())[0], exact.diagonal(), atol=1e-10)
    kronecker = information(apply, params, x, context=context)
    assert not kronecker.layers.fallbacks
    assert_allclose(kronecker.to_dense()[3:6, 3:6], exact[3:6, 3:6], atol=1e-10)  # the scale's block
