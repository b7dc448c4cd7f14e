"""K-FAC with its defaults against Adam at its best rate, and the diagonal Fisher against hand-written JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxest as jx
from bench.network_tasks import TASKS
from bench.timing import COSTS, chosen, cost_of, heading, ratio, require_agreement, row, seconds, timed, warm

RATES = [1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
STRIDE = 25
"""Steps between looks at the loss, which are not timed."""


class Trainer:
    """Every optimiser gets the same start and the same batches. `build(rate)` makes it, under jit."""

    def __init__(self, task, build):
        self.task, self.build = task, build
        self.data = jax.device_put((task.inputs, task.targets))
        self.sample = [array[:: max(len(array) // 4000, 1)] for array in self.data]
        self.loss = jax.jit(task.loss)
        # XLA's convolutions are slow inside a loop on a CPU, so those steps are called one by one.
        self.length = 1 if task.inputs.ndim == 4 and jax.default_backend() == "cpu" else STRIDE
        rows = np.zeros((self.length, task.batch_size), np.int32)
        steps, arguments = jax.jit(self._steps), (self._start(), rows, self.data, 0.0)
        self.compiling, self.steps = timed(lambda: steps.lower(*arguments).compile())

    def _start(self):
        params = self.task.start(0)
        return params, self.build(0.0).init(params)

    def _steps(self, carry, rows, data, rate):
        opt = optax.with_extra_args_support(self.build(rate))

        def step(carry, rows):
            (params, state), batch = carry, tuple(array[rows] for array in data)
            updates, state = opt.update(jax.grad(self.task.loss)(params, *batch), state, params, batch=batch)
            return (optax.apply_updates(params, updates), state), None

        return (step(carry, rows[0]) if self.length == 1 else jax.lax.scan(step, carry, rows))[0]

    def train(self, rate=0.0, goal=None):
        """The last loss, the steps taken and their time."""
        task, carry, rng, spent = self.task, self._start(), np.random.default_rng(0), 0.0
        for count in range(STRIDE, task.steps + 1, STRIDE):
            rows = np.int32(
                [rng.choice(len(task.inputs), task.batch_size, replace=False) for _ in range(STRIDE)]
            )

            def advance(carry=carry, rows=rows):
                for some in np.split(rows, STRIDE // self.length):
                    carry = self.steps(carry, some, self.data, rate)
                return jax.block_until_ready(carry)

            took, carry = timed(advance)
            spent += took
            if goal is not None and self.loss(carry[0], *self.sample) <= goal:
                return float(self.loss(carry[0], *self.sample)), count, spent
        return float(np.nan_to_num(self.loss(carry[0], *self.sample), nan=np.inf)), task.steps, spent


def _scheduled(optimiser, steps, rate):
    shape = optax.warmup_cosine_decay_schedule(0, 1, steps // 20, steps)
    return optimiser(lambda count: rate * shape(count))


@jax.enable_x64(False)
def run_training(options):
    heading(
        "Training to Adam's final loss",
        *("network", "parameters", "Adam's rate, steps and loss", "K-FAC's steps", "a step of Adam, K-FAC"),
        *("steps vs Adam", "time vs Adam, warm", "with compiling", "Shampoo's loss and step"),
    )
    for name, build in chosen(options, TASKS).items():
        task = build()
        adam = Trainer(task, functools.partial(_scheduled, optax.adam, task.steps))
        runs = {rate: adam.train(rate) for rate in RATES}
        rate = min(runs, key=runs.get)
        goal, budget = runs[rate][0], min(spent for *_, spent in runs.values())
        opt = jx.nn.kfac(task.module.apply, task.inputs[:1], likelihood=task.likelihood)
        kfac = Trainer(task, lambda _, opt=opt: opt)
        loss, count, spent = kfac.train(goal=goal)
        gains = [task.steps / count, budget / spent, (budget + adam.compiling) / (spent + kfac.compiling)]
        shampoo = Trainer(task, functools.partial(_scheduled, jx.nn.shampoo, task.steps)).train(rate)
        row(
            name,
            f"{ravel_pytree(task.start(0))[0].size:,}",
            f"{rate:g}, {task.steps:,}, {goal:.4g}",
            f"{count:,}" if loss <= goal else f"ends at {loss:.4g}",
            f"{seconds(budget / task.steps)}, {seconds(spent / count)}",
            *(ratio(gain) if loss <= goal else "loses" for gain in gains),
            f"{shampoo[0]:.4g}, {seconds(shampoo[2] / task.steps)}",
        )


@jax.enable_x64(False)
def run_diagonals(options):
    heading(
        "Exact diagonal Fisher information of 1,024 examples",
        *("network", *COSTS, "vs JAX first", "vs JAX warm", "K-FAC factors warm"),
    )
    for name, build in chosen(
        options, {name: TASKS[name] for name in ("deep autoencoder", "convolutional")}
    ).items():
        task = build()
        params, inputs = task.start(0), jnp.asarray(task.inputs[:1024])

        def ours(structure="diagonal", task=task, params=params, inputs=inputs):
            found = jx.nn.fisher(
                task.module.apply, params, inputs, likelihood=task.likelihood, structure=structure
            )
            return jax.block_until_ready(found.diagonal())

        (cost, found), timings = cost_of(ours), []
        for batch_size in (1, 8, 64):
            peer = functools.partial(jax.jit(functools.partial(_diagonal, task, batch_size)), params, inputs)
            cold, exact = timed(lambda peer=peer: jax.block_until_ready(peer()))
            timings.append((warm(lambda peer=peer: jax.block_until_ready(peer()), 2), cold))
        found, exact = (ravel_pytree(tree)[0] for tree in (found, exact))
        require_agreement(name, float(abs(found - exact).max() / exact.max()), 5e-3, "of the largest")
        peer_warm, peer_first = min(timings)
        ours("kfac")
        gains = ratio(peer_first / cost.first), ratio(peer_warm / cost.warm)
        row(name, *cost.cells, *gains, seconds(warm(lambda ours=ours: ours("kfac"))))


def _diagonal(task, batch_size, params, inputs):
    """Each example's Jacobian, weighed by the information about its outputs."""

    def of_example(x):
        outputs, pull = jax.vjp(lambda params: task.module.apply(params, x[None])[0], params)
        if task.likelihood == "categorical":
            p = jax.nn.softmax(outputs)
            root = jnp.sqrt(p)[:, None] * (jnp.eye(len(p)) - p)
        else:
            root = jnp.diag(jnp.sqrt(jax.nn.sigmoid(outputs) * jax.nn.sigmoid(-outputs)))
        return jax.tree.map(lambda rows: (rows**2).sum(0), jax.vmap(pull)(root)[0])

    def add(total, some):
        return jax.tree.map(lambda a, b: a + b.sum(0) / len(inputs), total, jax.vmap(of_example)(some)), None

    return jax.lax.scan(
        add, jax.tree.map(jnp.zeros_like, params), inputs.reshape(-1, batch_size, *inputs.shape[1:])
    )[0]
