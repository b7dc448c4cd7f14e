"""The fit that an estimate came from: enough to change its covariance or to refit it."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, is_traced, namespace, to_host
from jaxest._inference.covariances import Covariance, reference_df, row_meat
from jaxest._inference.linearisation import Linearisation
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._inputs.wording import listing, quoted
from jaxest._solving.newton import Limits
from jaxest._solving.problem import Problem, scores
from jaxest._solving.verdict import Solution


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Inputs:
    """What the user passed. It crosses a transformation by identity, unless it holds tracers."""

    table: Table | None
    parameters: Parameters | None

    def tree_flatten(self) -> tuple[tuple[()], tuple[Any, Any]]:
        table = None if self.table is None or any(c.traced for c in self.table.columns) else self.table
        return (), (table, None if self.parameters is None or self.parameters.traced else self.parameters)

    @classmethod
    def tree_unflatten(cls, held: tuple[Any, Any], _: tuple[()]) -> "Inputs":
        return cls(*held)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Origin:
    problem: Problem
    sampling: Sampling
    solution: Solution
    limits: Limits
    on_bound: Array
    """With `at_kink`, a mask over the flat parameters."""
    at_kink: Array
    inputs: Inputs
    covariance: Covariance = dataclasses.field(metadata={"static": True})

    @property
    def loglik(self) -> Array:
        return -to_host(self.solution.value)

    @property
    def aic(self) -> Array:
        return 2 * self.solution.x.shape[-1] - 2 * self.loglik

    @property
    def bic(self) -> Array:
        nobs = to_host(self.sampling).nobs
        return self.solution.x.shape[-1] * namespace(nobs).log(nobs) - 2 * self.loglik

    def scores(self) -> Array:
        """Each row's score in the coordinates of the factor, so that its influence is score @ factor.T."""
        return scores(self.problem, self.solution.near, self.solution.root)

    def linearise(self, names: list[str], trusted: Array) -> Linearisation:
        """The parameters under the covariance. All errors are NaN unless `trusted`."""
        solution = self.solution
        factor = namespace(self).where(trusted, solution.jacobian @ solution.root, np.nan)
        barred = self.on_bound | self.at_kink | solution.undetermined
        return self.cover(Linearisation(solution.flat, factor, None, None, solution.void, barred), names)

    def cover(self, linear: Linearisation, names: list[str]) -> Linearisation:
        """Gives the parameters, or a function of them, this origin's meat and degrees of freedom."""
        df = reference_df(self.sampling)
        if not is_traced(df) and df < 1:
            raise ValueError("There is only one cluster, which gives no variance. Cluster by a finer column.")
        row_scores = functools.cache(self.scores)
        meat = self.covariance.meat(row_scores, self.sampling, self.solution.root.shape[1])
        linear = dataclasses.replace(linear, meat=meat, df=df)
        if not self.sampling.clusters:
            return linear
        unclustered = dataclasses.replace(linear, meat=row_meat(row_scores(), self.sampling))
        return self.checked(linear, names, floor=1e-12 * unclustered.variance)

    def checked(self, linear: Linearisation, names: list[str], floor: Array = None) -> Linearisation:
        """Refuses clustered variances below `floor`. Under a transformation they become NaN."""
        if not self.sampling.clusters:
            return linear
        if floor is None:  # rounding, beside a typical direction's variance
            floor = 1e-13 * (linear.factor**2).sum(1) * abs(linear.meat.diagonal()).mean()
        invalid = linear.variance < floor
        if is_traced(invalid):
            return dataclasses.replace(
                linear, meat=namespace(linear).where(invalid.any(), np.nan, linear.meat)
            )
        if invalid.any():
            sign = "negative" if (linear.variance < -abs(floor)).any() else "zero"
            groups = listing(
                [f"{c.count(self.sampling.weights)} in {c.name}" for c in self.sampling.clusters]
            )
            raise ValueError(
                f"The clustered variance of {quoted(np.array(names, object)[invalid])} is {sign}: there "
                f"are too few clusters ({groups}) to estimate it. Cluster one way or by a finer column, "
                "and leave out parameters that are fitted to one cluster alone."
            )
        return linear
