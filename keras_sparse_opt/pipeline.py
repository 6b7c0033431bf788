"""One step of an optimizer: unscale, accumulate, clip, decay, rule, constrain and average."""

from collections.abc import Mapping, Sequence

import keras
from keras import ops

from keras_sparse_opt import averaging, constraints, counters, keras_internals, paths
from keras_sparse_opt.accumulation import Accumulator
from keras_sparse_opt.backend import Backend
from keras_sparse_opt.formula import Update
from keras_sparse_opt.gradients import Dense, Gradient, Rows, with_values
from keras_sparse_opt.plans import Plan
from keras_sparse_opt.rule import Rule
from keras_sparse_opt.scalars import as_scalar, step_scalars
from keras_sparse_opt.tensors import Tensor, Variable, dtype_of


class Pipeline:
    """The built part of an optimizer. Gradients are keyed by their position in `plans`.

    Attributes:
        shared_state: The state that the rule keeps once for the whole optimizer.
        idle_decays: The decays that rows with counters are missing, unless they vary.
    """

    def __init__(
        self,
        backend: Backend,
        rule: Rule,
        plans: Sequence[Plan],
        shared_state: Mapping[str, Variable],
        accumulator: Accumulator | None,
    ) -> None:
        self.backend, self.rule, self.plans = backend, rule, plans
        self.shared_state, self.accumulator = shared_state, accumulator
        self.idle_decays: dict[str, float] | None = None

    def set_idle_decays(self, decays: dict[str, float] | None) -> None:
        self.idle_decays = decays
        for plan in self.plans:
            plan.decay_varies = decays is None and plan.formula.catches_up

    def step(self, optimizer: keras.optimizers.Optimizer, gradients: dict[int, Gradient]) -> None:
        gradients = {
            i: self.plans[i].with_idle_rows(g) if isinstance(g, Dense) else g
            for i, g in gradients.items()
        }
        if (scale := optimizer.loss_scale_factor) is not None:
            gradients = {i: self._unscaled(g, scale) for i, g in gradients.items()}
        if self.accumulator:
            self._accumulate(optimizer, self.accumulator, gradients)
        else:
            self._update(optimizer, gradients)
            for index, plan in enumerate(self.plans):
                if index not in gradients:
                    counters.sit_out(self.backend, plan, True)
        if optimizer.use_ema:
            averaging.update(optimizer, self.backend, self.plans)

    def _unscaled(self, gradient: Gradient, scale: Tensor) -> Gradient:
        scale = as_scalar(self.backend, "loss_scale_factor", scale, dtype_of(gradient.values))
        return with_values(gradient, gradient.values / scale)

    def _accumulate(
        self,
        optimizer: keras.optimizers.Optimizer,
        accumulator: Accumulator,
        gradients: dict[int, Gradient],
    ) -> None:
        def update() -> None:
            self._update(optimizer, accumulator.means(list(gradients)))
            for index, plan in enumerate(self.plans):
                if index not in gradients:
                    counters.sit_out(
                        self.backend, plan, ops.logical_not(accumulator.was_present(index))
                    )
            accumulator.reset()

        steps = optimizer.gradient_accumulation_steps
        accumulator.add(gradients, steps)
        is_due = ops.equal((optimizer._iterations + 1) % steps, 0)
        variables = [plan.variable for plan in self.plans] + optimizer.variables
        self.backend.run_if(is_due, update, variables)

    def _update(
        self, optimizer: keras.optimizers.Optimizer, gradients: dict[int, Gradient]
    ) -> None:
        backend, access = self.backend, paths.row_access(self.backend)
        plans = [self.plans[index] for index in gradients]
        scalars = self._scalars(optimizer, plans)
        updates = []
        for plan, gradient in zip(plans, self._clipped(optimizer, gradients), strict=True):
            if isinstance(gradient, Rows) and plan.moves_idle_rows:
                gradient = Dense(access.densify(gradient, plan.variable))
            variables = [plan.variable, *plan.state.values()]
            own = scalars[plan.formula.dtype]
            updates.append(Update(plan.formula, variables, gradient, own, plan.salt, plan.table))
        for plan, update, path in zip(plans, updates, paths.run(backend, updates), strict=True):
            plan.path = path
            if plan.variable.constraint is not None:
                constraints.constrain(access, plan.variable, update.gradient)
        for name, variable in self.shared_state.items():
            widest = scalars.get("float64") or scalars.get("float32", {})
            if name in widest:
                backend.write(variable, backend.tensor(widest[name], dtype_of(variable)))

    def _scalars(
        self, optimizer: keras.optimizers.Optimizer, plans: Sequence[Plan]
    ) -> dict[str, dict[str, Tensor]]:
        names: dict[str, dict[str, None]] = {}
        for plan in plans:
            names.setdefault(plan.formula.dtype, {}).update(
                dict.fromkeys(plan.formula.scalar_names)
            )
        return {
            dtype: step_scalars(optimizer, self.backend, self.rule, self.shared_state, own, dtype)
            for dtype, own in names.items()
        }

    def _clipped(
        self, optimizer: keras.optimizers.Optimizer, gradients: dict[int, Gradient]
    ) -> list[Gradient]:
        if not gradients or not keras_internals.clips(optimizer):
            return list(gradients.values())
        # Summed rows hold all that is not zero in the dense gradient, so Keras's clipping is right.
        summed = [
            paths.merged(self.backend, g, self.plans[i].variable) for i, g in gradients.items()
        ]
        clipped = keras_internals.clipped(optimizer, [gradient.values for gradient in summed])
        return [with_values(g, values) for g, values in zip(summed, clipped, strict=True)]
