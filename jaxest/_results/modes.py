"""The modes of a fit's random effects, and functions of a row at them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace, to_host
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.columns import Column, Derived
from jaxest._inputs.layout import Layout, Leaf, split
from jaxest._inputs.table import Table
from jaxest._inputs.trees import Structure, flatten
from jaxest._inputs.wording import rows_phrase, suggestion
from jaxest._modelling.effects import ByFactor, factor_labels, factor_title
from jaxest._modelling.terms import mean_if_distribution
from jaxest._results.estimate import Estimate
from jaxest._results.prediction import Prediction, predict, rows_to_predict
from jaxest._results.state import State
from jaxest._solving.marginal import Marginal
from jaxest._solving.problem import Columns, along
from jaxest._sources.mixed import Mixed
from jaxest._sources.origin import Origin
from jaxest._tracing.blocks import block_length

_ERRORS = "from the effects' variance given the data, and from the parameters' covariance"


@jax.tree_util.register_pytree_node_class
class Latent(Estimate):
    """The modes of all the factors' effects. `latent[column]` is the `Estimate` of one factor's."""

    @property
    def conditional_se(self) -> PyTree:
        """The effects' standard deviations given the data, were the parameters known, as lme4 reports."""
        return self._state.layout.spread(self._linear.unshared**0.5)  # type: ignore[operator]

    def __getitem__(self, name: Any) -> "Latent":
        layout, linear = self._state.layout, self._linear
        if name not in (names := layout.structure.node or ()):
            raise KeyError(f"There are no effects of {name!r}. {suggestion(name, names)}")
        i = names.index(name)
        own = split(np.arange(layout.size), [leaf.free for leaf in layout.leaves])[i]
        fields = {
            field: getattr(linear, field)[own] for field in ("flat", "factor", "void", "barred", "unshared")
        }
        return _latent(Layout(Structure(), layout.leaves[i : i + 1]), dataclasses.replace(linear, **fields))


def _latent(layout: Layout, linear: Linearisation) -> Latent:
    return Latent._of(
        State(layout, linear, Ranges.same(layout.size), title="Modes of the random effects", errors=_ERRORS)
    )


@dataclasses.dataclass(frozen=True)
class Modes:
    state: State
    origin: Origin
    source: Mixed

    @functools.cached_property
    def _found(self) -> tuple[list[Array], list[Array]]:
        """For each factor, its groups by its scalars; and their derivatives in the flat parameters, first."""
        problem = self.source.problem
        return to_host(_modes(self.source.marginal, self._near, problem.columns))

    @property
    def _near(self) -> Array:
        return to_host(self.source.problem.flat(self.source.solution.near))

    def _labelled(self, i: int) -> tuple[list[Any], Array]:
        """A factor's levels in their order, and the group of each."""
        marginal, sampling = self.source.marginal, self.origin.sampling.rowwise
        labels = factor_labels(self.origin.inputs.columns("the modes"), marginal.factors[i].name)
        if labels.traced or is_traced(marginal.groupings[i]):
            raise TypeError("The modes are labelled by level, which needs concrete labels. Close over them.")
        groups, firsts = np.unique(marginal.groupings[i].codes, return_index=True)
        own = Column(labels.name, labels.as_series().iloc[sampling.positions(firsts)])
        return (levels := own.levels()), groups[np.argsort(own.codes(levels))][: len(levels)]

    def estimate(self) -> Latent:
        marginal, linear, (modes, slopes) = self.source.marginal, self.state.linear, self._found
        leaves, values, factors, groups, loadings = [], [], [], [], []
        sizes = [own.size for own in marginal.factors]
        scalars = split(np.eye(sum(sizes)), sizes)
        for i, own in enumerate(marginal.factors):
            levels, order = self._labelled(i)
            labels = (tuple(levels), *[None] * len(own.shape))
            leaves.append(Leaf(factor_title(own.name), (len(order), *own.shape), labels))
            values.append(modes[i][order].ravel())
            factors.append(slopes[i][:, order].reshape(len(linear.flat), -1).T @ linear.factor)
            groups.append(np.where(np.arange(len(modes)) == i, order.repeat(own.size)[:, None], -1))
            loadings.append(np.tile(scalars[i].T, (len(order), 1)))
        xp = namespace(values, factors)
        found = Linearisation.regular(
            xp.concatenate(values), xp.concatenate(factors), linear.meat._replace(leverages=None)
        )
        unshared = self._variances(np.concatenate(groups), np.concatenate(loadings))
        names = tuple(own.name for own in marginal.factors)
        layout = Layout(Structure(names, (Structure(),) * len(leaves)), tuple(leaves))
        return _latent(layout, dataclasses.replace(found, unshared=unshared))

    def predict(self, fn: Callable, data: Any, scale: str | None) -> Prediction:
        """The modes move with the parameters, as far as their first derivative says."""
        factors, parameters = self.source.marginal.factors, self.origin.inputs.parameters
        modes, slopes = self._found
        if parameters is None:
            raise ValueError(
                "Predictions at the modes of a traced fit must be made inside its transformation."
            )
        table, names = rows_to_predict(self.origin.inputs, data), tuple(own.name for own in factors)
        table = table.with_columns(
            {column.name: column for column in self._groups(table, is_new=data is not None)}
        )
        sizes, near = [own.size for own in factors], self.state.linear.flat

        def at_modes(params: PyTree, row: Any, shifts: Sequence[Array], groups: list[Array]) -> PyTree:
            def take(name: Any) -> Array:
                i, move = names.index(name), parameters.flat_of(params, "") - near
                groups[i] = jnp.ravel(row[_key(name)])[0]
                mode, slope = (jnp.take(a, groups[i].astype(int), -2) for a in (modes[i], slopes[i]))
                return (mode + move @ slope + shifts[i]).reshape(factors[i].shape)

            return mean_if_distribution(fn(params, row, ByFactor(names, take)))

        def loadings(params: PyTree, row: Any) -> list[Array]:
            """Beside each value: its slopes in the effects, then their groups, or -1 for one not read."""

            def values(shift: Array) -> tuple[list[Array], Array]:
                groups = [-1.0] * len(factors)
                items = flatten(at_modes(params, row, split(shift, sizes), groups))[1]
                return [jnp.asarray(value, float) for _, value in items], jnp.array(groups)

            found, groups = jax.jacfwd(values, has_aux=True)(jnp.zeros(sum(sizes)))
            return [
                jnp.concatenate([own, jnp.broadcast_to(groups, (*own.shape[:-1], len(groups)))], -1)
                for own in found
            ]

        on_rows = functools.partial(predict, self.state, self.origin, table=table, is_new=data is not None)
        found = on_rows(
            lambda params, row: at_modes(params, row, [0.0] * len(sizes), [None] * len(sizes)), scale=scale
        )
        beside = on_rows(loadings, scale=None).flat.reshape(found._state.layout.size, -1)
        in_effects, groups = beside[:, : sum(sizes)], beside[:, sum(sizes) :]
        unshared = self._variances(namespace(groups).nan_to_num(groups).astype(int), in_effects)
        linear = dataclasses.replace(found._state.linear, unshared=unshared)
        found._state = dataclasses.replace(found._state, linear=linear, origin=None, maps=(), errors=_ERRORS)
        return found

    def _groups(self, table: Table, *, is_new: bool) -> list[Column]:
        """For each factor, a column of the rows' groups, which is made only if the function reads it."""
        marginal, sampling = self.source.marginal, self.origin.sampling.rowwise
        n = table.count_rows([]) if is_new else sampling.supplied

        def codes(i: int) -> Array:
            labels, (levels, groups) = factor_labels(table, marginal.factors[i].name), self._labelled(i)
            if not is_new and sampling.rows is not None:
                labels = Column(labels.name, labels.as_series().where(np.isin(np.arange(n), sampling.rows)))
            try:
                places = labels.codes(levels)
            except ValueError as error:
                raise ValueError(f'{error} For a new group, pass effects="averaged" or "zero".') from None
            return np.append(groups, np.nan)[np.nan_to_num(places, nan=-1).astype(int)]

        return [
            Derived(_key(own.name), (n,), functools.partial(codes, i))
            for i, own in enumerate(marginal.factors)
        ]

    def _variances(self, groups: Array, loadings: Array) -> Array:
        """Of each row's combination of the effects of its groups."""
        variances, strays = to_host(
            _variances(self.source.marginal, self._near, self.source.problem.columns, groups, loadings)
        )
        if not is_traced(strays) and strays.any():
            raise ValueError(
                "A nested group lies in another outer group than in the fit, in "
                f"{rows_phrase(np.flatnonzero(strays))} of the predictions. Correct the labels."
            )
        return variances


def _key(name: Any) -> str:
    return f"labels of {factor_title(name)}"


@jax.jit
def _modes(marginal: Marginal, flat: Array, columns: Columns) -> tuple[list[Array], list[Array]]:
    return along(lambda flat: marginal.modes(flat, columns), flat, jnp.eye(len(flat)), marginal.members.size)


@jax.jit
def _variances(
    marginal: Marginal, flat: Array, columns: Columns, groups: Array, loadings: Array
) -> tuple[Array, Array]:
    factor, hierarchy, nested = marginal.factor_at_modes(flat, columns), marginal.hierarchy, marginal.nested
    owners = np.repeat(np.arange(len(marginal.factors)), [own.size for own in marginal.factors])
    links = len(hierarchy.parents)
    positions = marginal.by_factor(hierarchy.zeros()._replace(dense=jnp.arange(hierarchy.dense_size)))

    def one(item: tuple[Array, Array]) -> tuple[Array, Array]:
        (given, loading), path, group, strays = item, list[Array](), jnp.array(-1), jnp.array(False)
        for link in reversed(range(links)):
            strays |= (group >= 0) & (given[owners[link]] >= 0) & (given[owners[link]] != group)
            group = jnp.maximum(group, given[owners[link]])
            path.insert(0, group)
            if (parent := hierarchy.parents[link]) is not None:
                group = jnp.where(group >= 0, parent.codes[group], -1)
        places = [own[given[i]] for i, own in enumerate(positions) if i >= nested]
        dense = places and jnp.concatenate(places)
        return factor.variance(path, list(loading[:links]), dense, loading[links:]), strays

    return jax.lax.map(one, (groups, loadings), batch_size=32 * block_length(hierarchy.dense_size + 8))
