"""What the covariances are made from: each unit's score and, for a model, its information.

All of it is in the coordinates of a linearisation's factor, and is computed on first use.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, eigen_root, is_traced, namespace, to_host, transformed
from jaxest._inference.laws import MASS_TOLERANCE, Density, Gaussian, Law, second_derivatives
from jaxest._inputs.sampling import Clusters, Placement, Sampling
from jaxest._inputs.wording import rows_phrase
from jaxest._solving.gauss_newton import normal_equations
from jaxest._solving.passes import scores
from jaxest._solving.problem import Columns, Problem
from jaxest._tracing.blocks import block_length


class Evidence:
    dispersion: Array = 1.0
    """What the model's own covariances are multiplied by."""
    residual_df: Array = np.float64(np.inf)

    def __init__(self, scores: Callable[[], Array], size: int, free: Array, to_pilot: Array = None) -> None:
        """There are `size` coordinates. The factors n - k count `free` parameters, in all or for each."""
        self._scores, self.size, self.free, self._to_pilot = scores, size, free, to_pilot

    @functools.cached_property
    def scores(self) -> Array:
        return self._scores()

    def pilot(self) -> Array:
        """The series from which a lag length is chosen."""
        return self.scores if self._to_pilot is None else self.scores @ self._to_pilot

    is_rank_one = False
    """Whether each row's information is a multiple of its score's outer product."""

    def leverages(self, axes: Array) -> Array:
        """If `is_rank_one`: for each row, the trace of its information along these axes."""
        raise NotImplementedError

    def information(self, rows: Array) -> Array:
        """One matrix for each of these rows, not weighted."""
        raise NotImplementedError

    @property
    def total_information(self) -> Array:
        """With a 1 on the diagonal for each coordinate that is held."""
        return np.eye(self.size)

    def extra_roots(self) -> dict[int, Array]:
        """For each likelihood's extra term, by its identity, R with R' R its information."""
        return {}

    def count(self, grouping: Clusters, weights: Array) -> Array:
        """The clusters that bear on the coordinates, in all or for each."""
        return grouping.count(weights)

    def blocks(self, n: int) -> Iterator[tuple[Array, Array]]:
        """Runs of rows, each with its matrices."""
        for rows, count in _runs(n, self.size**2):
            yield rows[:count], self.information(rows)[:count]


class JointEvidence(Evidence):
    """Several members' coordinates side by side. A unit's information has a block for each."""

    def __init__(self, members: Sequence[Evidence], places: Sequence[Placement], n: int) -> None:
        self.members, self.places, self.n = members, places, n
        free = np.concatenate([np.broadcast_to(member.free, member.size) for member in members])
        super().__init__(lambda: self._joined([member.scores for member in members]), len(free), free)

    def _joined(self, series: Sequence[Array]) -> Array:
        parts = [
            values if place.rows is None else place.spread(np.arange(self.n), values.__getitem__)
            for place, values in zip(self.places, series)
        ]
        return namespace(parts).concatenate(parts, axis=1)

    def pilot(self) -> Array:
        return self._joined([member.pilot() for member in self.members])

    def information(self, rows: Array) -> Array:
        return _block_diagonal(
            [place.spread(rows, m.information) for place, m in zip(self.places, self.members)]
        )

    @property
    def total_information(self) -> Array:
        return _block_diagonal([member.total_information for member in self.members])

    def extra_roots(self) -> dict[int, Array]:
        roots, ends = dict[int, Array](), np.cumsum([member.size for member in self.members])
        for member, end in zip(self.members, ends):
            for key, root in member.extra_roots().items():
                roots[key] = roots.get(key, 0) + namespace(root).pad(
                    root, [(0, 0), (end - member.size, self.size - end)]
                )
        return roots

    def count(self, grouping: Clusters, weights: Array) -> Array:
        shares = (place.spread(np.arange(self.n), np.ones_like) for place in self.places)
        counts = [
            m.count(grouping, weights * share) + np.zeros(m.size) for m, share in zip(self.members, shares)
        ]
        return namespace(counts).concatenate(counts)


def _block_diagonal(blocks: Sequence[Array]) -> Array:
    xp, ends = namespace(blocks), np.cumsum([block.shape[-1] for block in blocks])
    margins = [
        [(0, 0)] * (b.ndim - 1) + [(end - b.shape[-1], ends[-1] - end)] for b, end in zip(blocks, ends)
    ]
    return xp.concatenate([xp.pad(block, margin) for block, margin in zip(blocks, margins)], axis=-2)


def _runs(n: int, width: int) -> Iterator[tuple[Array, int]]:
    """Runs of one length, so that one program serves them all, and how many rows of each are new."""
    length = n if transformed() else min(n, max(16, 16 * block_length(max(width, 16))))
    for first in range(0, n, length):
        yield np.minimum(np.arange(first, first + length), n - 1), min(length, n - first)


class ModelEvidence(Evidence):
    """A row's information is its expected one if the response's distribution is known, else the observed."""

    stays_valid = True
    """Whether the parameters stay valid along the basis, which they do not along one entry of a simplex."""

    def __init__(self, problem: Problem, x: Array, basis: Array, law: Law | None, sampling: Sampling) -> None:
        super().__init__(lambda: scores(problem, x, basis), basis.shape[1], basis.shape[1])
        self.problem, self.x, self.basis, self.law, self.sampling = problem, x, basis, law, sampling

    def pilot(self) -> Array:
        """The raw scores, but for those of intercepts (Newey and West, 1994)."""
        return to_host(_pilot(self.problem, self.x))

    def information(self, rows: Array) -> Array:
        if not self.problem.per_row:
            return self._whole_information[rows]
        return self.by_row(_row_information, rows, self.basis)

    @property
    def is_rank_one(self) -> bool:  # type: ignore[override]
        has_one_direction = self.problem.has_one_tap or isinstance(self.law, Gaussian)
        return has_one_direction and self.problem.per_row and not self.problem.shares_extra

    def leverages(self, axes: Array) -> Array:
        parts = [values for _, values in self.on_all_rows(_leverage, 1, self.basis @ axes)]
        return namespace(parts).concatenate(parts)

    @functools.cached_property
    def _whole_information(self) -> Array:
        return to_host(_whole_information(self.problem, self.law, self.x, self.basis))

    def by_row(self, fn: Callable, rows: Array, *arguments: Array) -> Array:
        """Calls one of the law's methods on these rows, and checks that each density sums to one."""
        problem, places = self.problem, rows
        if problem.stream is not None and not transformed():
            columns, weights = jax.tree.map(lambda a: np.asarray(a)[rows], (problem.columns, problem.weights))
            problem, places = (
                dataclasses.replace(problem, columns=columns, weights=weights),
                np.arange(len(rows)),
            )
        values, masses = to_host(_by_row(fn, problem, self.law, self.x, places, rows, arguments))
        wrong = ~(abs(masses - 1) < MASS_TOLERANCE)
        if is_traced(values):
            return jnp.where(wrong.any(), np.nan, values)
        if wrong.any() and np.isfinite(self.basis).all():
            raise ValueError(
                f"The density does not sum to one over its support: the sum is {masses[wrong][0]:.7g} in "
                f"{rows_phrase(self.sampling.positions(rows[wrong][:1]))}. Include every constant in the "
                "log-likelihood, and check support=. A censored response, narrow modes far apart, or a "
                "steep pole at an end other than 0 cannot be summed."
            )
        return values

    def on_all_rows(self, fn: Callable, width: int, *arguments: Array) -> Iterator[tuple[Array, Array]]:
        for rows, count in _runs(len(self.problem.weights), width):
            yield rows[:count], self.by_row(fn, rows, *arguments)[:count]

    @functools.cached_property
    def expected(self) -> Array:
        """The weighted sum of the rows' information, with that of the extra term."""
        weights = self.sampling.weights
        xp = namespace(weights, self.x, self.problem)
        total: Array
        if isinstance(self.law, Density):
            total, drift = np.zeros((self.size, self.size)), np.zeros(self.size)
            for rows, moments in self.on_all_rows(_score_moments, self.size**2, self.basis):
                total = total + xp.tensordot(weights[rows], moments[:, 1:], 1)
                drift = drift + weights[rows] @ moments[:, 0] ** 2
            total = self._if_regular(total, drift)
        elif isinstance(self.law, Gaussian) and self.problem.per_row:
            total = normal_equations(dataclasses.replace(self.problem, weights=weights), self.x, self.basis)[
                1:, 1:
            ]
        else:
            total = sum(
                xp.tensordot(weights[rows], matrices, 1) for rows, matrices in self.blocks(len(weights))
            )
        return (
            total if self.problem.extra is None else total + to_host(_extra(self.problem, self.x, self.basis))
        )

    def extra_roots(self) -> dict[int, Array]:
        if self.problem.extra is None or not self.problem.is_likelihood:
            return {}
        xp = namespace(information := to_host(_extra(self.problem, self.x, self.basis)))
        return {id(self.problem.extra): eigen_root(xp.nan_to_num(information)).T}

    def _if_regular(self, information: Array, drift: Array) -> Array:
        """`drift` sums the rows' squared mean scores, which are zero if the density always sums to one."""
        is_irregular = (drift > 1e-6 * information.diagonal()).any() & self.stays_valid
        if is_traced(is_irregular):
            return jnp.where(is_irregular, np.nan, information)
        if is_irregular:
            raise ValueError(
                "The score's mean is not zero, so there is no Fisher information. The support may depend "
                "on a parameter, as a uniform's does, or the density may sum to one only at these values."
            )
        return information

    @property
    def total_information(self) -> Array:
        if self.law is None:
            return np.eye(self.size)
        return self.expected + namespace(self.basis).diag((self.basis == 0).all(0))


@functools.partial(jax.jit, static_argnums=0)
def _by_row(
    fn: Callable, problem: Problem, law: Law, x: Array, places: Array, rows: Array, arguments: tuple
) -> tuple:
    """`places` are where these rows stand in the problem's columns."""
    present = problem.weights[places] != 0
    chosen = jnp.where(present, places, places[present.argmax()])
    values, masses = jax.vmap(
        lambda place, i: fn(
            problem, law, x, tuple(column[place] for column in problem.columns), i, *arguments
        )
    )(chosen, rows)
    return jnp.where(present, values.T, 0.0).T, jnp.where(present, masses, 1.0)


def _row_information(problem: Problem, law: Law, x: Array, row: Columns, _: Array, basis: Array) -> tuple:
    if law is not None:
        return law.information(problem, x, basis, row)
    bends = second_derivatives(lambda x: problem.model(problem.flat(x), *row), x, basis)
    return -bends if problem.is_likelihood else bends, 1.0


def _score_moments(problem: Problem, law: Density, x: Array, row: Columns, _: Array, basis: Array) -> tuple:
    return law.score_moments(problem, x, basis, row)


def _leverage(problem: Problem, law: Law, x: Array, row: Columns, i: Array, axes: Array) -> tuple:
    """The information along the score, which is its one eigenvector."""
    score = jax.grad(lambda x: problem.model(problem.flat(x), *row))(x) @ axes
    size = score @ score
    matrix, mass = _row_information(problem, law, x, row, i, (axes @ score)[:, None])
    return matrix[0, 0] / (size + (size == 0)), mass


def simulated_row(problem: Problem, law: Law, x: Array, row: Columns, i: Array, key: Array) -> tuple:
    return law.draw(
        problem, x, row, jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), i)
    )


@jax.jit
def _whole_information(problem: Problem, law: Law | None, x: Array, basis: Array) -> Array:
    if law is not None:
        return law.information(problem, x, basis, problem.columns)[0]
    return second_derivatives(lambda x: problem.terms(x, problem.weights != 0), x, basis).T


@jax.jit
def _extra(problem: Problem, x: Array, basis: Array) -> Array:
    return second_derivatives(problem.added, x, basis)


@jax.jit
def _pilot(problem: Problem, x: Array) -> Array:
    flat, problem = problem.flat(x), dataclasses.replace(problem, chart=None)
    raw = problem.scores(flat, jnp.eye(len(flat)))
    if (taps := problem.taps) is None or all(taps.shared):
        return raw
    slopes = taps.slopes_by_row(problem.model, flat, problem.columns, len(raw))
    varying = jnp.stack([slope for slope, shared in zip(slopes, taps.shared) if not shared])
    first = varying[:, (problem.weights != 0).argmax(), None]
    constant = ((varying == first) | (problem.weights == 0)[:, None]).all((0, 1)) & first.any((0, 1))
    return jnp.where(constant & ~constant.all(), 0.0, raw)
