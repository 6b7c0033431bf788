"""Watches the `tf.Variable`s of a table, whose every op first asks for their handle.

Whoever keeps that handle can read the table unseen, and so exposes it: the user, a graph that was
traced before we watched, or one that TensorFlow calls by itself, as `tf.data` does.
"""

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_sparse_opt.core import causes, keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.runtime.guard import Deferred, Guard, is_stored
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt_tensorflow import graphs
from keras_sparse_opt_tensorflow.graphs import current_notes, traces_of
from keras_sparse_opt_tensorflow.internals import eager_mode, is_in_callback, is_saving, untaped
from keras_sparse_opt_tensorflow.storage import copies_of

_HELD = Cause(
    "a graph that was traced before `kso.attach`, or other code, holds its handle and could read "
    "it at any time",
    "Attach the model before you trace or take that",
    "large",
)
_TAKEN = Cause(
    "its `handle` has been taken, and could read it at any time",
    "Give ops the variable itself",
    "large",
)
_IN_DATASET = Cause(
    "a `tf.data` pipeline or a wrapped function reads it, at times that we aren't told of",
    "Look the rows up in the model",
    "large",
)

_WATCH = "_keras_sparse_opt_watch"
_PASSING_ON = ("handle", "_handle")
# These ask for the handle only to tell which variable it is, or where.
_IDENTIFYING = frozenset(
    """
    _var_key _handle_or_self watch watch_variable variable_accessed device graph
    """.split()  # noqa: SIM905
)
_LIBRARIES = ("tensorflow.", "keras.", "keras_sparse_opt", "tf2onnx.")
_SELF_CALLING = (
    "tensorflow.python.data.ops.structured_function",
    "tensorflow.python.eager.wrap_function",
)


class Watch:
    """The guard's record of one variable, which all its copies share.

    Attributes:
        table: The one that it belongs to, while that defers its steps.
        graphs: Those that TensorFlow runs without telling us.
    """

    def __init__(self, held: Cause | None) -> None:
        self.table: Deferred | None = None
        self.held, self.graphs = held, weakref.WeakSet[tf.Graph]()

    @property
    def exposure(self) -> Cause | None:
        return self.held or (_IN_DATASET if len(self.graphs) else None)

    def handle_wanted(self, frame: Any) -> None:
        if self.table and is_stored(self.table):
            return
        is_public = False
        while frame.f_code.co_name in _PASSING_ON:
            frame, is_public = frame.f_back, True
        if not frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            self.held = self.held or (_TAKEN if is_public else None)
        elif frame.f_code.co_name in _IDENTIFYING:
            return
        self.before_access()

    def before_access(self) -> None:
        table, notes = self.table, None if is_saving() else current_notes()
        if notes and table not in notes.steps:
            notes.reads.add(self)
        if notes and keras_internals.is_called_from(*_SELF_CALLING):
            graph = tf.compat.v1.get_default_graph()
            while graph.outer_graph.building_function:
                graph = graph.outer_graph
            self.graphs.add(graph)
        if table:
            table.before_access()
            if self.exposure and not table.exposure:
                table.set_exposure(self.exposure)
                traces_of(table).retrace()


class _Watched:
    @property
    def _handle(self) -> tf.Tensor:
        attributes = vars(self)
        if watch := attributes.get(_WATCH):
            watch.handle_wanted(sys._getframe(1))
        return attributes["_handle"]

    def _lazy_read(self, op: Any) -> Any:
        """Keeps an assignment from returning an unwatched variable with the same handle."""
        return self if tf.executing_eagerly() else super()._lazy_read(op)  # type: ignore[misc]


class TensorFlowGuard(Guard):
    blindness = None

    def __init__(self) -> None:
        graphs.install()

    def watch(self, variable: Variable, table: Deferred | None, patches: Patches) -> None:
        copies = copies_of(variable)

        def install(patches: Patches) -> None:
            watch = Watch(_HELD if _is_held(copies) else None)
            for each in copies:
                patches.set(each, _WATCH, watch)
                patches.extend(each, _Watched)
            watch.before_access()  # a graph that is being traced has made it

        patches.share(copies[0], _WATCH, install)
        if table:
            patches.set(_watch_of(variable), "table", table)

    def exposure(self, table: Deferred) -> Cause | None:
        return next(filter(None, (_watch_of(each).exposure for each in table.guarded)), None)

    def obstacle(self, table: Deferred) -> Cause | None:
        if (cause := super().obstacle(table)) or (notes := current_notes()) is None:
            return cause
        notes.needs_lock = True
        return None if notes.claim(table) else causes.READ_IN_STEP

    def make_current(self, table: Deferred) -> None:
        if is_saving() or (notes := current_notes()) is None:
            _refuse_deadlock(table)
            table.catch_up()
        elif table not in notes.steps:
            notes.reads.add(_watch_of(table.variable))
        elif (place := _place_in_graph(table)) not in notes.current:
            notes.current.add(place)
            notes.needs_lock = True
            with untaped():
                table.trace_catch_up()

    @contextlib.contextmanager
    def catching_up(self, table: Deferred) -> Iterator[None]:
        with super().catching_up(table), eager_mode(), traces_of(table).between_steps():
            yield


def _watch_of(variable: Variable) -> Watch:
    return vars(copies_of(variable)[0])[_WATCH]


def _is_held(copies: list[tf.Variable]) -> bool:
    """Whether more than its variable refers to a handle. A dropped graph does until collected."""

    def is_referred_to() -> bool:
        return any(sys.getrefcount(vars(each)["_handle"]) > 2 for each in copies)

    if tf.inside_function() or not is_referred_to():
        return False
    gc.collect()
    return is_referred_to()


def _place_in_graph(table: Deferred) -> tuple[Any, ...]:
    replica = tf.distribute.get_replica_context()
    number = replica and tf.get_static_value(replica.replica_id_in_sync_group)
    return tf.compat.v1.get_default_graph(), str(number), table


def _refuse_deadlock(table: Deferred) -> None:
    """A catch-up waits for the running step, which may be waiting for the caller."""
    running = [g for g in traces_of(table).running if is_in_callback()]
    if any(map(graphs.calls_python, running)):
        raise ValueError(
            f"Expected no read of '{path_of(table.variable)}' from Python while a compiled step "
            "defers its rows. Received: one from a `tf.py_function` or a generator that the step "
            "may be waiting for. Pass the table to that function as an argument."
        )
