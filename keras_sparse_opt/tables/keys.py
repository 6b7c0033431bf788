"""The id map for raw ids, which keeps a key for each row that is in use."""

import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import checks, interrupts, keras_internals, stock
from keras_sparse_opt.core.key_format import REFUSED, look_like_ids, may_be_hashes
from keras_sparse_opt.core.shards import is_local, shard_of
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_name, is_tensor_or_variable
from keras_sparse_opt.deferred.table import reset_rows
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.bags import Alarm
from keras_sparse_opt.runtime.patches import Patches, before_assign
from keras_sparse_opt.state.moving import Held, read_rows, row_writer
from keras_sparse_opt.state.table import TableState
from keras_sparse_opt.tables import calls
from keras_sparse_opt.tables.id_maps import Feature, Features, IdMap
from keras_sparse_opt.tables.key_table import KeyTable, is_padding, parts_for, shapes_for
from keras_sparse_opt.tables.pooling import laid_out_as
from keras_sparse_opt.tables.table import Table

MOST_KEYS = 2**29
_TICKED = "_keras_sparse_opt_ticked"
_SAMPLE = 16  # the keys of a batch that tell whether it has plain ids
_told_of_digits: "weakref.WeakSet[keras.Layer]" = weakref.WeakSet()


class Usage(NamedTuple):
    """How full a table for raw ids is, or one feature's part of it.

    Attributes:
        used: The rows that have a key.
        no_room: The keys that have been due a row, and found none.
        steps: The training steps that the layer has seen.
    """

    used: int
    capacity: int
    no_room: int
    steps: int


class Keys(IdMap):
    """Finds each key's row, and in training admits new keys. Others get a fallback row.

    Attributes:
        layout: The features' parts of the table. A layer for one feature has one, whose name is 0.
    """

    id_shape = (2,)

    def __init__(self, layout: Features, min_count: int, is_stacked: bool) -> None:
        self.layout = layout
        self.min_count = checks.at_least(1, REFUSED - 1)("min_count", min_count)
        if sum(dict(zip(layout.starts, layout.sizes, strict=True)).values()) > MOST_KEYS:
            raise ValueError(
                f"Expected capacities of at most 2**29 in all. Received: {list(layout.sizes)}. "
                "Split the features between two layers."
            )
        super().__init__(layout.total + 1, layout if is_stacked else None)

    def build(self, layer: keras.Layer) -> None:
        dtype, self.layer = current_backend().storage.narrow_integer, layer
        options = {"initializer": "zeros", "dtype": dtype, "trainable": False}
        for name, shape in shapes_for(parts := parts_for(self.layout, self.min_count)).items():
            self.variables.append(layer.add_weight(shape=shape, name=name, **options))
        no_room = Alarm(
            f"A key has found no room in `{type(layer).__name__}` '{layer.name}', and uses the "
            "shared row. Free rows with `kso.evict`, or move to more with `kso.warm_start`.",
            lambda count: count > 0,
        )
        self._plain_ids = Alarm(
            f"Expected keys for '{layer.name}'. Received: a batch that looks like pairs of plain "
            "ids, so each pair would be one id. Pass the ids through `kso.keys`.",
            look_like_ids,
        )
        keys, last_used, counts, totals = self.variables
        self.table = KeyTable(keys, last_used, counts, totals, parts, self.min_count, no_room)
        self._owners = tuple(map(self.table.part_at, map(self.layout.rows_of, self.layout.names)))
        before_assign(Patches(), keys, self._before_new_keys)

    def _before_new_keys(self, keys: Any) -> None:
        """Resets the rows that `set_weights` takes from their keys, so no later key inherits."""
        variable, backend, table = self.table.keys, current_backend(), Table(self.layer)
        is_held = backend.control.is_tracing(variable) or not backend.storage.is_current(variable)
        if is_held or np.shape(keys) != variable.shape:
            return
        old = variable.numpy() if is_local(variable) else read_rows(variable)
        new = ops.convert_to_numpy(keys)[: len(old)]
        if not (rows := np.flatnonzero(old.any(axis=1) & (old != new).any(axis=1))).size:
            return
        is_freed, shard = ~new[rows].any(axis=1), shard_of(variable)
        rows = shard.rows(rows) if shard else rows
        # A stock optimizer can be found only by way of the model whose weights are being set.
        callers = {id(each): each for each in keras_internals.callers("self")}.values()
        optimizers = [m.optimizer for m in callers if isinstance(m, keras.Model) and m.compiled]
        for state in table.states(list(filter(None, optimizers))):
            # State that has just been restored is that of the new keys.
            count = keras_internals.step_count(state.optimizer)
            is_ours = isinstance(state, TableState)
            is_stale = is_ours and getattr(state, "restored_at", None) != count
            due = rows if is_stale else rows[is_freed]
            if due.size and (is_ours or stock.initial_values(state.optimizer, [""])):
                table.reset_rows(due, [state])

    # Look-ups

    def check(self, ids: Any, size: int, is_pooled: bool) -> None:
        is_tensor = hasattr(ids, "shape") and hasattr(ids, "dtype")
        dtype, shape = dtype_name(ids), tuple(ids.shape) if is_tensor else ()
        if dtype != "int32" or len(shape) < 2 + is_pooled or shape[-1] != 2:
            received = f"{dtype} of shape {shape}" if is_tensor else f"a {type(ids).__name__}"
        elif isinstance(ids, np.ndarray) and look_like_ids(ids.reshape(-1, 2)[:_SAMPLE]):
            received = "pairs of plain ids"
        else:
            return
        raise ValueError(
            f"Expected keys: int32 of shape (batch, ..., {'bag, ' * is_pooled}2). Received: "
            f"{received}. Pass the ids through `kso.keys`, and give the model a "
            '`keras.Input(..., dtype="int32")`.'
        )

    def rows_of(self, ids: Tensor, training: Any) -> Tensor:
        def rows_of(keys: Tensor) -> Tensor:
            return self._rows_of(keys, self._owners_of(keys, self._owners), training)

        return laid_out_as(ids, Table(self.layer).beside(rows_of, ids))

    def rows_of_each(self, lists: Sequence[Tensor], training: Any) -> Sequence[Tensor]:
        """Looks all the features up in one call, so that those which are shared count together."""
        pairs = zip(lists, self._owners, strict=True)
        owners = [self._owners_of(keys, (owner,)) for keys, owner in pairs]
        joined = None if owners[0] is None else ops.concatenate(owners)
        rows = self._rows_of(ops.concatenate(lists), joined, training)
        ends = itertools.accumulate((ops.shape(keys)[0] for keys in lists), initial=0)
        return [rows[start:end] for start, end in itertools.pairwise(ends)] if lists[1:] else [rows]

    def _owners_of(self, keys: Tensor, owners: tuple[int, ...]) -> Tensor | None:
        """Returns each key's part in a vector, from one for all or for each place of axis 1."""
        if len(self.table.parts) == 1:
            return None
        backend, shape = current_backend(), ops.shape(keys)[:-1]
        column = backend.storage.like(owners, keys).reshape(-1, *[1] * (len(shape) - 2))
        return backend.bags.flat(ops.broadcast_to(column, shape))

    def _rows_of(self, keys: Tensor, owners: Tensor | None, training: Any) -> Tensor:
        backend, layer, keys = current_backend(), self.layer, ops.reshape(keys, (-1, 2))
        if trains := bool(training and Table(layer).is_trained):
            if backend.replicas.see_different_batches() and not shard_of(self.table.keys):
                raise NotImplementedError(
                    f"Expected one copy of `{type(layer).__name__}` '{layer.name}' in training. "
                    "Received: several replicas, which would each admit other keys. On torch, pass "
                    "`sharded=True`. Otherwise train it on one device, or freeze it."
                )
            calls.check_runs_once(layer)
        rows = self.table.rows_of(keys, owners, trains, trains and self._is_first_in_its_pass())
        return backend.bags.after_check(rows, keys[:_SAMPLE], self._plain_ids) if training else rows

    def _is_first_in_its_pass(self) -> bool:
        """Several features may share the layer."""
        if (running := keras_internals.forward_pass()) is None:
            return True
        seen = vars(running).setdefault(_TICKED, [])
        seen.append(id(self))
        return seen.count(id(self)) == 1

    def is_in_use(self, rows: Tensor) -> Tensor:
        return ~is_padding(self.table.keys_at(rows)) | ops.equal(rows, self.size - 1)

    def ids_of(self, rows: Tensor) -> Tensor:
        return self.table.keys_at(rows)

    def checked_result(self, result: Tensor, training: Any) -> Tensor:
        if training is None and Table(self.layer).is_trained:
            what = f"`{type(self.layer).__name__}` '{self.layer.name}'"
            return calls.on_gradient(result, functools.partial(_refuse_gradient, what))
        return result

    # The keys that it holds

    def row_arrays(self) -> list[Variable]:
        return self.variables[:2]

    def steps_seen(self) -> int:
        return int(read_rows(self.table.totals)[0])

    def used_rows(self, feature: Feature | None = None, until: int = 2**31) -> np.ndarray:
        """Returns the rows that have a key, and were last used in step `until` or before."""
        rows = range(self.size - 1) if feature is None else self.layout.rows_of(feature)
        keys, ages = Held(self.table.keys), Held(self.table.last_used)
        part = slice(keys.shard.count_below(rows.start), keys.shard.count_below(rows.stop))
        stored = keys[part]
        places = np.flatnonzero(stored[:, 0] | stored[:, 1]) + part.start
        found = keys.shard.rows(places[ages[places].astype("int64") <= until])
        if keys.shard.shards == 1:
            return found
        return np.unique(np.concatenate(current_backend().shards.gathered(found)[0]))

    def _totals(self) -> list[int]:
        """Returns `KeyTable.totals`, and gives any warning that a step couldn't."""
        if any((totals := read_rows(self.table.totals).tolist())[1:]):
            self.table.alarm.warn()
        return totals

    def usage(self, feature: Feature) -> Usage:
        used, capacity = len(self.used_rows(feature)), len(self.layout.rows_of(feature))
        return Usage(used, capacity, self.no_room(feature), self._totals()[0])

    def no_room(self, feature: Feature) -> int:
        part = self.table.part_at(self.layout.rows_of(feature))
        return int(read_rows(self.table.totals)[1 + part])

    def items(self, feature: Feature) -> tuple[np.ndarray, np.ndarray]:
        rows = self.used_rows(feature)
        return read_rows(self.table.keys, rows).astype("int32"), Table(self.layer).export_rows(rows)

    def idle_rows(self, idle_steps: int | None, max_load: float | None = None) -> np.ndarray:
        """Returns the rows that have missed that many steps, or are the idlest beyond that load."""
        steps, found = self._totals()[0], []
        if idle_steps is not None:
            found.append(self.used_rows(until=steps - idle_steps))
        for feature, *_ in () if max_load is None else self.layout.groups:
            rows, capacity = self.used_rows(feature), len(self.layout.rows_of(feature))
            if (excess := len(rows) - math.floor(round(capacity * (max_load or 0), 6))) > 0:
                ages = read_rows(self.table.last_used, rows)
                found.append(rows[np.argsort(ages, kind="stable")[:excess]])
        return np.unique(np.concatenate([np.zeros(0, "int64"), *found]))

    def set_items(self, feature: Feature, keys: Any, vectors: Any) -> None:
        table, part = Table(self.layer), self.layout.rows_of(feature)
        keys, vectors = self._checked_items(keys, vectors)
        rows, counts = self.table.admitted(part, keys)
        stored = table.as_stored(vectors) if len(rows) else []
        with interrupts.held_back():
            for variable, values in stored:
                states = [state for state in table.states([]) if state.variable is variable]
                reset_rows(variable, rows, states, values)
            row_writer(self.table.keys)(rows, keys)
            row_writer(self.table.last_used)(rows, self.steps_seen())
            row_writer(self.table.counts)(counts, 0)

    def _checked_items(self, *given: Any) -> tuple[np.ndarray, np.ndarray]:
        keys, vectors = (
            ops.convert_to_numpy(each) if is_tensor_or_variable(each) else each for each in given
        )
        self.check(keys, self.size, False)
        vectors, shape = np.asarray(vectors), (len(keys), self.layer.output_dim)
        distinct = len(np.unique(np.ascontiguousarray(keys).view("int64")))
        if keys.ndim != 2 or vectors.shape != shape or vectors.dtype.kind not in "biufV":
            received = f"keys of shape {keys.shape}, and {vectors.dtype} of shape {vectors.shape}"
        elif distinct < len(keys) or not keys.any(axis=1).all():
            received = "a repeated key" if distinct < len(keys) else "the padding key"
        elif not np.isfinite(vectors).all():
            received = "a number that isn't finite"
        else:
            return np.ascontiguousarray(keys), vectors
        raise ValueError(
            f"Expected distinct keys of shape (n, 2), and for each a vector of {shape[1]} numbers. "
            f"Received: {received}. Nothing was written."
        )

    def rows_from(self, old: "Keys") -> np.ndarray | None:
        if self.layout == old.layout:
            return None
        rows = np.full(self.size, -1, "int32")
        for new, source in self.layout.sources_in(old.layout):
            rows[new.start : new.stop] = (
                np.arange(source.start, source.stop)
                if len(new) == len(source)
                else old.table.rehashed(source, len(new))
            )
            rows[new.stop] = source.stop
        return rows

    def follow_move(self, old: "Keys") -> None:
        pairs = self.layout.sources_in(old.layout)
        sources = {self.table.part_at(new): old.table.part_at(source) for new, source in pairs}
        self.table.take_counts(old.table, sources)

    # Saving

    def entries(self) -> dict[str, np.ndarray]:
        """A file that lacks `key_format` has hashed strings of digits."""
        return {**super().entries(), "key_format": np.array(2)}

    def note_old_file(self, model: keras.Layer) -> None:
        if model not in _told_of_digits and may_be_hashes(Held(self.table.keys)[...]):
            _told_of_digits.add(model)
            warnings.warn(
                f"The keys of '{self.layer.name}' were saved by version 0.3, in which '7' and 7 "
                "were two ids. If it was trained on strings of digits, get its keys from "
                '`kso.keys(..., digits="text")`, or those ids will all count as new.',
                stacklevel=2,
            )


def _refuse_gradient(layer: str) -> None:
    raise ValueError(
        f"Expected `training` for {layer}, which admits keys only in training. "
        f"Received: a gradient through a call that had none. {calls.PASS_TRAINING} To train its "
        "rows and admit no keys, pass `training=False`."
    )
