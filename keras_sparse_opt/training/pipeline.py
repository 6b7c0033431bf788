"""One step of an optimizer: unscale, accumulate, freeze, clip, update, constrain and average."""

from collections.abc import Mapping, Sequence

from keras import ops

from keras_sparse_opt.core.gradients import Dense, Gradient, Rows, with_values
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.rules.coasting import AVERAGE_MOMENTUM
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.formula import L2, LIMIT, NOW, Formula
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.row_access import RowAccess
from keras_sparse_opt.training import averaging, constraints, counters
from keras_sparse_opt.training.accumulation import Accumulator
from keras_sparse_opt.training.history import History, Moment
from keras_sparse_opt.training.keeper import Keeper
from keras_sparse_opt.training.options import Options
from keras_sparse_opt.training.plans import Plan
from keras_sparse_opt.training.scalars import as_scalar, step_scalars


class Pipeline:
    """The built part of an optimizer. Gradients are keyed by their position in `plans`.

    Attributes:
        keeper: Lets the tables of an attached model lag behind.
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
        self.keeper = Keeper(backend, plans, shared_state)
        self.idle_decays: dict[str, float] | None = None

    def set_idle_decays(self, decays: dict[str, float] | None) -> None:
        self.idle_decays = decays
        for plan in self.plans:
            plan.decay_varies = decays is None and plan.formula.catches_up

    def step(self, options: Options, gradients: dict[int, Gradient]) -> None:
        gradients = {i: self._with_idle_rows(self.plans[i], g) for i, g in gradients.items()}
        gradients = {i: self._unscaled(self.plans[i], g, options) for i, g in gradients.items()}
        for plan in self.plans:
            if plan.lag and not plan.coasts:
                plan.lag.catch_up()
        if self.accumulator and (steps := options.accumulation_steps):
            self._accumulate(options, self.accumulator, steps, gradients)
        else:
            self._update(options, gradients)
            for index, plan in enumerate(self.plans):
                if index not in gradients:
                    counters.sit_out(self.backend.storage, plan, True)
        if options.ema_momentum is not None:
            averaging.update(self.backend, options, self.plans)

    def _with_idle_rows(self, plan: Plan, gradient: Gradient) -> Gradient:
        if not (isinstance(gradient, Dense) and plan.table):
            return gradient
        with self.backend.storage.on_device_of(plan.variable):
            return plan.with_idle_rows(gradient)

    def _unscaled(self, plan: Plan, gradient: Gradient, options: Options) -> Gradient:
        if options.loss_scale is None:
            return gradient
        storage, dtype = self.backend.storage, dtype_of(gradient.values)
        scale = as_scalar(storage, "loss_scale_factor", options.loss_scale, dtype)
        return with_values(gradient, gradient.values / storage.to_device_of(scale, plan.variable))

    def _accumulate(
        self, options: Options, accumulator: Accumulator, steps: int, gradients: dict[int, Gradient]
    ) -> None:
        def update() -> None:
            self._update(options, accumulator.means(list(gradients)))
            for index, plan in enumerate(self.plans):
                if index not in gradients:
                    was_absent = ops.logical_not(accumulator.was_present(index))
                    counters.sit_out(self.backend.storage, plan, was_absent)
            accumulator.reset()

        accumulator.add(gradients, steps, options.forced)
        is_due = ops.equal((options.calls + 1) % steps, 0)
        variables = [*(plan.variable for plan in self.plans), *options.variables]
        self.backend.control.run_if(is_due, update, variables)

    def _update(self, options: Options, gradients: dict[int, Gradient]) -> None:
        storage, access = self.backend.storage, self.backend.rows_on(options.forced)
        plans = [self.plans[index] for index in gradients]
        scalars = self._scalars(options, plans)
        histories = dict.fromkeys(plan.lag.history for plan in plans if plan.lag and plan.coasts)
        moments = {history: self._moment(options, history, scalars) for history in histories}
        clipped = [self._unfrozen(index, gradient) for index, gradient in gradients.items()]
        if options.clip and plans:
            variables = [plan.variable for plan in plans]
            clipped = options.clip.of(self.backend, options.forced, variables, clipped)
        stepped, updates, afterwards = [], [], []
        for plan, gradient in zip(plans, clipped, strict=True):
            penalty = {L2: plan.l2} if plan.formula.charges else None
            limit = (
                options.clip.limit_for(storage, plan.variable, gradient) if options.clip else None
            )
            if plan.lag and plan.coasts:
                moment = moments[plan.lag.history]
                own = moment.after | penalty if penalty else moment.after
                updates.append(plan.lag.step(gradient, moment.entries, own))
            else:
                if isinstance(gradient, Rows) and plan.moves_idle_rows:
                    with storage.on_device_of(plan.variable):
                        gradient = _on_all_rows(access, plan, gradient)
                own = scalars[plan.formula.dtype]
                first, *others = _updates(plan, gradient, own | penalty if penalty else own)
                updates.append(first)
                afterwards += others
            if limit:
                update = updates[-1]
                update.formula = update.formula.clipping
                update.scalars = {**update.scalars, LIMIT: limit}
            stepped.append(gradient)
        paths = dispatch.run(self.backend, updates, options.forced)
        if afterwards:
            dispatch.run(self.backend, afterwards, options.forced)
        for plan, gradient, path in zip(plans, stepped, paths, strict=True):
            plan.path = path
            if plan.variable.constraint is not None:
                with storage.on_device_of(plan.variable):
                    constraints.constrain(access, plan.variable, gradient, plan.frozen)
        if moments:
            self._move_on(moments, options.forced)
        for name, variable in self.shared_state.items():
            widest = scalars.get("float64") or scalars.get("float32", {})
            if name in widest:
                storage.write(variable, storage.tensor(widest[name], dtype_of(variable)))

    def _scalars(self, options: Options, plans: Sequence[Plan]) -> dict[str, dict[str, Tensor]]:
        formulas = [plan.formula for plan in plans]
        formulas += [plan.lag.history.formula for plan in plans if plan.lag and plan.coasts]
        names: dict[str, dict[str, None]] = {}
        for formula in dict.fromkeys(formulas):
            own = (n for n in formula.scalar_names if n not in (NOW, AVERAGE_MOMENTUM, L2))
            names.setdefault(formula.dtype, {}).update(dict.fromkeys(own))
        storage = self.backend.storage
        return {
            dtype: step_scalars(options, storage, self.rule, self.shared_state, own, dtype)
            for dtype, own in names.items()
        }

    def _moment(
        self, options: Options, history: History, scalars: Mapping[str, Mapping[str, Tensor]]
    ) -> Moment:
        storage, dtype = self.backend.storage, history.formula.dtype
        own = dict(scalars[dtype])
        if history.coasting.averages:
            own[AVERAGE_MOMENTUM] = averaging.momentum(storage, options, dtype)
        return history.moment(storage, own)

    def _move_on(self, moments: Mapping[History, Moment], forced: str) -> None:
        """Records the step that the idle rows have just missed."""
        updates = [history.advance(moment) for history, moment in moments.items()]
        lags = [(p.lag, p.coasts) for p in self.plans if p.lag and p.lag.history in moments]
        for lag, coasts in lags:
            if coasts:
                updates.append(lag.sweep(moments[lag.history].entries, moments[lag.history].before))
        dispatch.run(self.backend, updates, forced)
        times = {h: h.set_clock(self.backend.storage, moment) for h, moment in moments.items()}
        for lag, coasts in lags:
            lag.move_on(times[lag.history], coasts)

    def _unfrozen(self, index: int, gradient: Gradient) -> Gradient:
        if not (frozen := self.plans[index].frozen):
            return gradient
        with self.backend.storage.on_device_of(self.plans[index].variable):
            return frozen.left_out_of(gradient)


def _on_all_rows(access: RowAccess, plan: Plan, rows: Rows) -> Dense:
    """The gradient with which the idle rows take the step too."""
    used = access.named(rows, plan.variable) if plan.formula.charges else None
    mask = ~plan.frozen.mask() if plan.frozen else None
    return Dense(access.densify(rows, plan.variable), mask, used=used)


def _updates(plan: Plan, gradient: Gradient, scalars: Mapping[str, Tensor]) -> list[Update]:
    """One update, or two if idle rows step as well and must not be charged."""

    def update(formula: Formula, gradient: Gradient) -> Update:
        state = [plan.state[array.name] for array in formula.arrays[1:]]
        return Update(formula, [plan.variable, *state], gradient, scalars, plan.salt, plan.table)

    if isinstance(gradient, Rows) or gradient.used is None:
        return [update(plan.formula, gradient)]
    shares = {plan.formula: gradient.used, plan.formula.uncharged: ~gradient.used}
    return [
        update(
            formula, Dense(gradient.values, own if gradient.mask is None else own & gradient.mask)
        )
        for formula, own in shares.items()
    ]
