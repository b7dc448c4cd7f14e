"""What `jx.mixed` returns."""

from collections.abc import Callable
from typing import Any, cast

import jax

from jaxest._arrays import PyTree
from jaxest._inputs.wording import check_choice
from jaxest._modelling.integration import integrated, reads_effects
from jaxest._results.estimate import Estimate
from jaxest._results.fit import Fit
from jaxest._results.modes import Latent, Modes
from jaxest._results.prediction import Prediction
from jaxest._sources.mixed import Mixed
from jaxest._tracing.scope import float64


@jax.tree_util.register_pytree_node_class
class MixedFit(Fit):
    """A `Fit` whose functions of a row may take the effects too, as `fn(params, row, z)`."""

    @property
    @float64
    def latent(self) -> Latent:
        """The modes of the standard normal effects, by factor and sorted level, with their errors.

        An error adds what the parameters' uncertainty does to the mode to the effect's own variance given the
        data, as TMB's does (Kass and Steffey, 1989).
        """
        return self._modes(".latent").estimate()

    @float64
    def predict(
        self, fn: Callable[..., PyTree], data: Any = None, scale: str | None = None, *, effects: str = "modes"
    ) -> Prediction:
        """`Fit.predict`, with `z` at the "modes" of the row's groups, at "zero", or "averaged" over.

        At the modes, the errors include those of the effects. The other two serve for new groups.
        """
        check_choice("effects", effects, ["modes", "zero", "averaged"])
        if effects == "modes" and reads_effects(fn):
            return self._modes(".predict()").predict(fn, data, scale)
        return super().predict(self._of_rows(fn, "zero" if effects == "modes" else effects), data, scale)

    def average(self, fn: Callable[..., PyTree], *, effects: str = "averaged", **options: Any) -> Estimate:
        """`Fit.average`, with `z` "averaged" over or at "zero"."""
        return super().average(self._of_rows(fn, effects), **options)

    def marginal_effects(
        self, fn: Callable[..., PyTree], column: Any, *, effects: str = "averaged", **options: Any
    ) -> Estimate:
        """`Fit.marginal_effects`, with `z` "averaged" over or at "zero"."""
        return super().marginal_effects(self._of_rows(fn, effects), column, **options)

    def _of_rows(self, fn: Callable[..., PyTree], effects: str) -> Callable[[PyTree, Any], PyTree]:
        check_choice("effects", effects, ["zero", "averaged"])
        shapes = {own.name: own.shape for own in cast(Mixed, self._source).marginal.factors}
        return integrated(fn, shapes, at_zero=effects == "zero") if reads_effects(fn) else fn

    def _modes(self, action: str) -> Modes:
        origin, source = self._optimum(action)
        return Modes(self._state.on_host(), origin, cast(Mixed, source))
