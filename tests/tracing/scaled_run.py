"""Saves replicates of every kind.

It takes a file, a number of devices, and for two hosts an address and a rank.
"""

import sys

import jax

file, count, *host = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(count))
if host:
    jax.distributed.initialize(
        host[0], 2, int(host[1]), coordinator_bind_address=host[0], cluster_detection_method="deactivate"
    )

import jax.numpy as jnp
import numpy as np

import jaxest as jx
from jaxest._tracing import devices

rng = np.random.default_rng(0)
x = np.c_[np.ones(3000), rng.normal(size=(3000, 2))]
data = {"x": x, "y": 1.0 * (rng.logistic(size=3000) < x[:, 1])}
small = {name: column[:100] for name, column in data.items()}


def logit(beta, row):
    return row["y"] * (row["x"] @ beta) - jax.nn.softplus(row["x"] @ beta)


def generate(key):
    return {"x": small["x"], "y": jax.random.bernoulli(key, jax.nn.sigmoid(small["x"][:, 1]))}


def slope_at_a_shared_point(data, w):
    return jax.grad(lambda beta: w @ jax.vmap(logit, (None, 0))(beta, data))(jnp.zeros(3))


def batched_cholesky(y):
    matrices = jnp.eye(40) + jnp.linspace(1, 2, 512)[:, None, None] * y.mean() ** 2
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrices), True), jnp.ones((512, 40, 1))).mean()


fit = jx.mle(logit, np.zeros(3), small)
boot = fit.bootstrap(1501)
found = {
    "refits": boot.replicates,
    "extended": fit.bootstrap(7).extend(1494).replicates,
    "study": jx.study(generate, lambda d: jx.mle(logit, np.zeros(3), d), [0, 1, 0], 301).estimates,
    "median": jx.bootstrap(jnp.median, x[:101, 1], 301).replicates,
    "threads": jx.bootstrap(np.median, x[:101, 1], 301).replicates,
    "gradient": jx.bootstrap(slope_at_a_shared_point, small, 301).replicates,
    "cholesky": jx.bootstrap(batched_cholesky, small["y"], 65).replicates,
    "weights": [boot.weights(i) for i in range(301)],
}
devices.memory = lambda: 2**18
found["streamed"] = (streamed := jx.mle(logit, np.zeros(3), data)).flat
assert streamed._source.problem.stream
if host:
    try:
        fit.bootstrap(10, "wild", seed=jax.process_index())
    except ValueError as error:
        assert "The hosts differ" in str(error)
    else:
        raise AssertionError("Hosts with different seeds shared a run.")
np.savez(file, **found)
