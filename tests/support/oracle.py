"""The rules in float64 NumPy, written from their equations and apart from the library.

Each takes (w, s, g, h): the weights, a dict of state that it updates, the summed gradient and the
hyperparameters, among them the rate `lr` and the step `t`. It returns the new weights.
"""

import copy
import types

import numpy as np


def ema(old, new, decay):
    return old + (1 - decay) * (new - old)


def soft(x, threshold):
    return np.sign(x) * np.maximum(np.abs(x) - threshold, 0)


def second_moment(g, h):
    return (g**2).mean(tuple(range(1, g.ndim)), keepdims=True) if h.row_wise else g**2


def keras_momentum(w, s, g, h):
    if "momentum" not in s:
        return w - h.lr * g
    s["momentum"] = h.momentum * s["momentum"] - h.lr * g
    return w + (h.momentum * s["momentum"] - h.lr * g if h.nesterov else s["momentum"])


def momentum(w, s, g, h):
    s["accumulator"] = a = h.momentum * s["accumulator"] + g
    return w - h.lr * (g + h.momentum * a if h.nesterov else a)


def proximal_sgd(w, s, g, h):
    return soft(w - h.lr * g, h.lr * h.l1) / (1 + h.lr * h.l2)


def adagrad(w, s, g, h):
    s["accumulator"] = s["accumulator"] + h.update_slots * second_moment(g, h)
    return w - h.lr * g / np.sqrt(s["accumulator"] + h.epsilon)


def proximal_adagrad(w, s, g, h):
    s["accumulator"] = s["accumulator"] + g**2
    eta = h.lr / np.sqrt(s["accumulator"])
    by = {"adaptive": eta, "constant": h.lr}[h.shrinkage]
    return soft(w - eta * g, by * h.l1) / (1 + by * h.l2)


def adagrad_da(w, s, g, h):
    s["gradient_sum"] = s["gradient_sum"] + g
    s["squared_accumulator"] = q = s["squared_accumulator"] + g**2
    return -h.lr * soft(s["gradient_sum"], h.l1 * h.t) / (h.l2 * h.t * h.lr + np.sqrt(q))


def ftrl(w, s, g, h):
    p, old = -h.learning_rate_power, s["accumulator"]
    s["accumulator"] = a = old + g**2
    pull = g + 2 * h.l2_shrinkage_regularization_strength * w
    s["linear"] = s["linear"] + pull - (a**p - old**p) * w / h.lr
    return -soft(s["linear"], h.l1) / (a**p / h.lr + 2 * (h.l2 + h.beta / (2 * h.lr)))


def adadelta(w, s, g, h):
    s["accumulated_grad"] = a = ema(s["accumulated_grad"], g**2, h.rho)
    d = g * np.sqrt((s["accumulated_delta_var"] + h.epsilon) / (a + h.epsilon))
    s["accumulated_delta_var"] = ema(s["accumulated_delta_var"], d**2, h.rho)
    return w - h.lr * d


def rmsprop(w, s, g, h):
    s["velocity"] = under_root = ema(s["velocity"], g**2, h.rho)
    if h.centered:
        s["average_gradient"] = ema(s["average_gradient"], g, h.rho)
        under_root = under_root - s["average_gradient"] ** 2
    p = h.lr * g / np.sqrt(under_root + h.epsilon)
    if h.momentum:
        s["momentum"] = p = h.momentum * s["momentum"] + p
    return w - p


def adam(w, s, g, h):
    s["momentum"] = m = ema(s["momentum"], g, h.beta_1)
    s["velocity"] = v = ema(s["velocity"], second_moment(g, h), h.beta_2)
    if h.amsgrad:
        s["velocity_hat"] = v = np.maximum(s["velocity_hat"], v)
    correction = np.sqrt(1 - h.beta_2**h.t) / (1 - h.beta_1**h.t)
    return w - h.lr * correction * m / (np.sqrt(v) + h.epsilon)


def adamax(w, s, g, h):
    s["momentum"] = ema(s["momentum"], g, h.beta_1)
    s["norm"] = np.maximum(h.beta_2 * s["norm"], np.abs(g))
    return w - h.lr * s["momentum"] / ((1 - h.beta_1**h.t) * (s["norm"] + h.epsilon))


def nadam(w, s, g, h):
    h.past = [*getattr(h, "past", []), h.beta_1]  # each step's own, should it change
    u = np.array([*h.past, h.beta_1]) * (1 - 0.5 * 0.96 ** np.arange(1, h.t + 2))
    s["momentum"] = m = ema(s["momentum"], g, h.beta_1)
    s["velocity"] = v = ema(s["velocity"], g**2, h.beta_2)
    d = u[-1] * m / (1 - u.prod()) + (1 - u[-2]) * g / (1 - u[:-1].prod())
    return w - h.lr * d / (np.sqrt(v / (1 - h.beta_2**h.t)) + h.epsilon)


def lion(w, s, g, h):
    direction = np.sign(ema(s["momentum"], g, h.beta_1))
    s["momentum"] = ema(s["momentum"], g, h.beta_2)
    return w - h.lr * direction


def add_sign(w, s, g, h):
    s["momentum"] = ema(s["momentum"], g, h.beta)
    return w - h.lr * (h.alpha + h.sign_decay * np.sign(g * s["momentum"])) * g


def power_sign(w, s, g, h):
    s["momentum"] = ema(s["momentum"], g, h.beta)
    return w - h.lr * h.base ** (h.sign_decay * np.sign(g * s["momentum"])) * g


RULES = {
    "SGD": keras_momentum,
    "KerasMomentum": keras_momentum,
    "Momentum": momentum,
    "ProximalSGD": proximal_sgd,
    "Adagrad": adagrad,
    "RowwiseAdagrad": adagrad,
    "ProximalAdagrad": proximal_adagrad,
    "AdagradDA": adagrad_da,
    "Ftrl": ftrl,
    "Adadelta": adadelta,
    "RMSprop": rmsprop,
    "Adam": adam,
    "AdamW": adam,
    "RowwiseAdam": adam,
    "Adamax": adamax,
    "Nadam": nadam,
    "Lion": lion,
    "AddSign": add_sign,
    "PowerSign": power_sign,
}


_ADAPTIVE = {"initial_accumulator_value": 0.1, "epsilon": 1e-7}
_MOMENTS = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "amsgrad": False}

# For each rule: the documented defaults that it reads, and the state that it always has.
DEFAULTS = {
    keras_momentum: ({"momentum": 0.0, "nesterov": False}, []),
    momentum: ({"nesterov": False}, ["accumulator"]),
    proximal_sgd: ({}, []),
    adagrad: ({**_ADAPTIVE, "update_slots": True}, ["accumulator"]),
    proximal_adagrad: ({**_ADAPTIVE, "shrinkage": "adaptive"}, ["accumulator"]),
    adagrad_da: (_ADAPTIVE, ["gradient_sum", "squared_accumulator"]),
    ftrl: (
        {
            **_ADAPTIVE,
            "learning_rate_power": -0.5,
            "l2_shrinkage_regularization_strength": 0.0,
            "beta": 0.0,
        },
        ["accumulator", "linear"],
    ),
    adadelta: ({}, ["accumulated_grad", "accumulated_delta_var"]),
    rmsprop: ({"momentum": 0.0, "centered": False}, ["velocity"]),
    adam: (_MOMENTS, ["momentum", "velocity"]),
    adamax: (_MOMENTS, ["momentum", "norm"]),
    nadam: (_MOMENTS, ["momentum", "velocity"]),
    lion: ({}, ["momentum"]),
    add_sign: ({"lazy": False}, ["momentum"]),
    power_sign: ({"lazy": False}, ["momentum"]),
}


# For `table_l2`: the state that keeps a weight moving, and the argument by which that fades.
MOTION = {
    **dict.fromkeys([keras_momentum, rmsprop], ("momentum", "momentum")),
    **dict.fromkeys([adam, adamax, nadam, lion], ("momentum", "beta_1")),
    momentum: ("accumulator", "momentum"),
    ftrl: ("linear", None),
    adagrad_da: ("gradient_sum", None),
}


def with_penalty(rule, w, s, g, h, charge, is_overdue):
    """The weights and gradient to step with, by docs/tables.md. It shrinks the motion in `s`."""
    key, fading = MOTION.get(rule, (None, None))
    inertia = getattr(h, fading) if fading and key in s else 0.0
    free, charged = (
        w + (rule(w, dict(s), each, copy.copy(h)) - w) / (1 - inertia) for each in (g, g + charge)
    )  # where the weight would come to rest
    share = (free - charged) / np.where(w == 0, np.inf, w)
    flings = is_overdue & ((share > 1) | ((free * w >= 0) & (charged * w < 0)))
    kept = np.where(flings, np.maximum(1 - share, 0), 1)
    if key in s:
        s[key] = s[key] * kept
    return w * kept, np.where(flings, g, g + charge)


class Oracle:
    """Follows one variable. It knows only the class's name and the arguments that a test chose."""

    def __init__(self, name, arguments, weights, table=True):
        self.rule, self.w = RULES[name], np.array(weights, "float64")
        defaults, names = DEFAULTS[self.rule]
        given = {"lazy": True, "clipvalue": 0, "clipnorm": 0, "weight_decay": 0}
        given.update({"table_l2": None, "frozen_rows": ()}, **{**defaults, **arguments})
        self.h = h = types.SimpleNamespace(**given, t=0, lr=given["learning_rate"])
        h.l1, h.l2 = (given.get(f"{n}_regularization_strength", 0.0) for n in ("l1", "l2"))
        h.row_wise = table and name.startswith("Rowwise")
        optional = {
            "momentum": self.rule in (keras_momentum, rmsprop) and h.momentum,
            "average_gradient": given.get("centered"),
            "velocity_hat": given.get("amsgrad"),
        }
        self.state, self.last_charged = {}, np.zeros(self.w.shape[:1])
        for key in [*names, *(key for key, is_on in optional.items() if is_on)]:
            initial = given.get("initial_accumulator_value", 0) if "accumulator" in key else 0
            per_row = h.row_wise and key != "momentum"
            shape = (len(self.w),) + (1,) * (self.w.ndim - 1) if per_row else self.w.shape
            self.state[key] = np.full(shape, initial, "float64")

    def step(self, ids, values):
        """One step on the rows named, or on all of them if the optimizer isn't lazy."""
        gradient = np.zeros_like(self.w)
        np.add.at(gradient, ids, values)
        self.dense_step(gradient, np.unique(ids) if self.h.lazy else Ellipsis, ids)

    def dense_step(self, gradient, rows=Ellipsis, used=()):
        h = self.h
        h.t += 1
        if len(h.frozen_rows):
            rows = np.setdiff1d(np.arange(len(self.w))[rows], h.frozen_rows)
        g = gradient[rows].astype("float64")
        if h.clipvalue:
            g = np.clip(g, -h.clipvalue, h.clipvalue)
        if h.clipnorm:
            g = g * h.clipnorm / max(np.linalg.norm(g.ravel()), h.clipnorm)
        state = {key: value[rows] for key, value in self.state.items()}
        w = self.w[rows] * (1 - h.lr * (h.weight_decay or 0))
        if h.table_l2:
            owed = np.where(np.isin(np.arange(len(self.w)), used), h.t - self.last_charged, 0)
            self.last_charged += owed
            owed = owed[rows].reshape(-1, *[1] * (w.ndim - 1))
            charge = 2 * h.table_l2 * owed * self.w[rows]
            w, g = with_penalty(self.rule, w, state, g, h, charge, owed > 1)
        self.w[rows] = self.rule(w, state, g, h)
        for key, value in state.items():
            self.state[key][rows] = value
