"""Small networks of every layer kind in every framework, and their dense Fisher information."""

import itertools

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.flatten_util import ravel_pytree


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def draws(**shapes):
    return {name: 0.7 * normal(100 + i, *shape) for i, (name, shape) in enumerate(shapes.items())}


def tokens(*shape):
    return np.random.default_rng(1).integers(0, 5, shape)


def dense_fisher(apply, params, x, likelihood="categorical"):
    """The mean of J' H J, with H written out."""
    flat, unravel = ravel_pytree(params)
    z, jacobian = map(
        np.asarray,
        jax.jit(lambda f: (apply(unravel(f), x), jax.jacrev(lambda f: apply(unravel(f), x))(f)))(flat),
    )
    count, z = len(z), z.reshape(-1, z.shape[-1] if likelihood == "categorical" else 1)
    jacobian = jacobian.reshape(*z.shape, -1)
    if likelihood == "categorical":
        p = np.exp(z) / np.exp(z).sum(1, keepdims=True)
        middle = p[:, :, None] * (np.eye(z.shape[1]) - p[:, None])
    else:
        middle = (np.ones_like(z) if likelihood == "gaussian" else np.exp(z) / (1 + np.exp(z)) ** 2)[
            ..., None
        ]
    return np.einsum("nci,ncd,ndj->ij", jacobian, middle, jacobian, optimize=True) / count


def shaken(params):
    """In float64, and away from the zeros and ones that hide mistakes."""
    leaves, structure = jax.tree.flatten(params)
    return structure.unflatten([0.7 * normal(i, *leaf.shape) for i, leaf in enumerate(leaves)])


def from_linen(module, x):
    return module.apply, shaken(jax.eval_shape(module.init, jax.random.key(0), x)), x


def from_nnx(build, x):
    graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    return lambda state, x: nnx.merge(graph, state)(x), shaken(state), x


def from_equinox(build, x):
    model = eqx.filter_eval_shape(build, jax.random.key(0))
    params, static = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return lambda params, x: jax.vmap(eqx.combine(params, static))(x), shaken(params), x


def flat(x):
    return x.reshape(len(x), -1)


def plain_every_kind(p, ids):
    h = p["table"][ids]
    h = jnp.tanh(h * p["scale"] + p["shift"])[:, None, :] * jnp.array([[1.0], [-0.5]])
    h = lax.conv_general_dilated(h, p["kernel"], (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))
    return jnp.tanh(h[:, 0] + p["c"]) @ p["w"].T + p["b"]


def two_places(h):
    return h[..., None, :] * jnp.array([[1.0], [-0.5]])


class LinenEveryKind(linen.Module):
    @linen.compact
    def __call__(self, ids):
        h = two_places(jnp.tanh(linen.LayerNorm()(linen.Embed(5, 3)(ids))))
        return linen.Dense(3)(jnp.tanh(linen.Conv(2, (2,), padding="VALID")(h)[:, 0]))


def nnx_every_kind(rngs):
    options = {"rngs": rngs, "param_dtype": jnp.float64}
    return nnx.Sequential(
        nnx.Embed(5, 3, **options),
        nnx.LayerNorm(3, **options),
        lambda h: two_places(jnp.tanh(h)),
        nnx.Conv(3, 2, (2,), padding="VALID", **options),
        lambda h: jnp.tanh(h[:, 0]),
        nnx.Linear(2, 3, **options),
    )


def equinox_every_kind(key):
    return eqx.nn.Sequential(
        [
            eqx.nn.Embedding(5, 3, key=key),
            eqx.nn.LayerNorm(3),
            eqx.nn.Lambda(lambda h: two_places(jnp.tanh(h)).T),
            eqx.nn.Conv1d(3, 2, 2, key=key),
            eqx.nn.Lambda(lambda h: jnp.tanh(h[:, 0])),
            eqx.nn.Linear(2, 3, key=key),
        ]
    )


EVERY_KIND = {
    "plain": lambda: (
        plain_every_kind,
        draws(table=(5, 3), scale=(3,), shift=(3,), kernel=(2, 3, 2), c=(2,), w=(3, 2), b=(3,)),
        tokens(6),
    ),
    "linen": lambda: from_linen(LinenEveryKind(), tokens(6)),
    "nnx": lambda: from_nnx(nnx_every_kind, tokens(6)),
    "equinox": lambda: from_equinox(equinox_every_kind, tokens(6)),
}


class Residual(linen.Module):
    @linen.compact
    def __call__(self, h, _):
        return h + jnp.tanh(linen.Dense(3)(linen.LayerNorm()(h))), None


class LinenStack(linen.Module):
    @linen.compact
    def __call__(self, x):
        stack = linen.scan(
            linen.remat(Residual), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return stack()(x, None)[0]


class LinenTransformer(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(5, 4)
        h = embed(ids) + self.param("places", linen.initializers.normal(), (3, 4))
        return embed.attend(h + linen.MultiHeadDotProductAttention(2)(linen.RMSNorm()(h)))


class LinenLSTM(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.RNN(linen.OptimizedLSTMCell(2, param_dtype=x.dtype))(x)[:, -1]


def mlp(params, x):
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def mlp_params(*sizes, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [
        (jnp.asarray(rng.normal(size=(m, n)) / m**0.5, dtype), jnp.zeros(n, dtype))
        for m, n in itertools.pairwise(sizes)
    ]
