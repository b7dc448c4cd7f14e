"""Run on two devices. Each way of sharding a batch must give the steps that one device does."""

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxest as jx
from tests.nn.networks import mlp, mlp_params, normal


def check(opt):
    x, start = normal(0, 16, 3).astype(np.float32), mlp_params(3, 4, 3)

    @jax.jit
    def step(params, state, x):
        grads = jax.grad(lambda params: optax.l2_loss(mlp(params, x), x).sum(1).mean())(params)
        updates, state = opt.update(grads, state, params, batch=(x, x))
        return optax.apply_updates(params, updates), state

    def run(x):
        carry = start, opt.init(start)
        for _ in range(3):
            carry = step(*carry, x)
        return ravel_pytree(jax.device_get(carry[0]))[0]

    alone = run(x)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("rows",), (kind,))
        sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))
        with jax.set_mesh(mesh):
            np.testing.assert_allclose(run(sharded), alone, atol=1e-3)
    return step, start, mesh, sharded


if __name__ == "__main__":
    check(optax.with_extra_args_support(jx.nn.shampoo(0.01)))
    for build in (jx.nn.natural_gradient, jx.nn.kfac):
        opt = build(mlp, np.ones((1, 3), np.float32), likelihood="gaussian")
        step, start, mesh, x = check(opt)

    def diagonal(x):
        return jx.nn.fisher(mlp, start, x, likelihood="gaussian", structure="ekfac").diagonal()[0][0]

    alone = diagonal(np.asarray(x))
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(diagonal(x), alone, rtol=1e-3)
    with pytest.raises(TypeError, match="shard_map"):
        specs = {"in_specs": PartitionSpec("rows"), "out_specs": PartitionSpec()}
        jax.shard_map(lambda x: step(start, opt.init(start), x)[0], mesh=mesh, check_vma=False, **specs)(x)
