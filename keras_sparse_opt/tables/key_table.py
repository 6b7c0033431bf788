"""Gives keys their rows. This is the form in tensor ops, and `cpu/key_kernel.py` the quicker one.

A key may stand in either of two buckets, and its place among all is its row.
"""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_sparse_opt.core import pooled
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.key_format import BUCKET, COUNTS, FINGERPRINTS, REFUSED, TABULATION
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.cpu.call import Operands, Result
from keras_sparse_opt.cpu.engine import CpuEngine
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.bags import Alarm
from keras_sparse_opt.runtime.engine import forced_path
from keras_sparse_opt.state.moving import copy_rows, read_rows, slices_of

_SMALLEST_FOR_THE_KERNEL = 2**12
_LEAST_COUNTS = 2**10
_MOST = 2**31 - 1


def shapes_for(capacity: int, min_count: int) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the key table's four variables."""
    counts = 2 ** ((3 * capacity if min_count > 1 else capacity // 4).bit_length() - 1)
    return {
        "keys": (-(-capacity // BUCKET) * BUCKET, 2),
        "last_used": (capacity,),
        "counts": (int(max(counts, _LEAST_COUNTS)),),
        "totals": (2,),
    }


class KeyTable(NamedTuple):
    """A layer's variables of integers, with its arguments.

    Attributes:
        keys: Each row's, or zeros if it is free.
        last_used: For each row, the step that last looked it up.
        counts: Those of keys that have no row. One in a full bucket may give way to another.
        totals: The training steps so far, and the keys that have found no room.
        alarm: For the second of those.
    """

    keys: Variable
    last_used: Variable
    counts: Variable
    totals: Variable
    min_count: int
    alarm: Alarm

    @property
    def capacity(self) -> int:
        return self.last_used.shape[0]

    def rows_of(self, keys: Tensor, trains: bool, ticks: bool) -> Tensor:
        """Returns each key's row: -1 for padding, and `capacity` for one that has none.

        Args:
            ticks: It is the first call in its training step.
        """
        backend, variables = current_backend(), list(self[: 4 if trains else 1])
        if engine := self._kernel_for(variables, keys, trains):
            from keras_sparse_opt.cpu.key_kernel import KeyCall

            call = KeyCall(self.capacity, self.min_count, ticks, self.alarm.warn)
            result = Result(ops.shape(keys)[:1], "int32")
            return engine.call(call, Operands(variables, [keys], [], []), result, trains)
        if not trains:
            return self._or_shared(keys, self._find(keys))
        clock, no_room = ops.unstack(self._read(self.totals))
        clock = clock + int(ticks)
        if keys.shape[0] != 0:
            no_room = no_room + ops.minimum(self._admit(keys, clock), _MOST - no_room)
        rows = self._find(keys)
        self._write(self.last_used, rows, rows >= 0, ops.broadcast_to(clock, ops.shape(rows)))
        self.totals.assign(ops.stack([clock, no_room]))
        return backend.bags.after_check(self._or_shared(keys, rows), no_room, self.alarm)

    def _kernel_for(
        self, variables: list[Variable], keys: Tensor, trains: bool
    ) -> CpuEngine | None:
        backend, forced = current_backend(), forced_path()
        is_wanted = forced == "fused" or (
            forced in ("auto", "dense") and self.capacity >= _SMALLEST_FOR_THE_KERNEL
        )
        if not is_wanted or dtype_of(self.keys) != "int32" or backend.bags.needs_plain_ops():
            return None
        engines = [engine for engine in backend.engines if isinstance(engine, CpuEngine)]
        return next((e for e in engines if not e.out_of_reach(variables, keys, trains)), None)

    def _or_shared(self, keys: Tensor, rows: Tensor) -> Tensor:
        return ops.where(_is_padding(keys), -1, ops.where(rows < 0, self.capacity, rows))

    def _read(self, variable: Variable) -> Tensor:
        return ops.cast(current_backend().storage.read(variable), "int32")

    def _write(self, variable: Variable, ids: Tensor, is_chosen: Tensor, values: Tensor) -> None:
        values = ops.cast(values, dtype_of(variable))
        rows = Rows(ops.where(is_chosen, ids, variable.shape[0]), values)
        current_backend().rows.scatter(variable, rows, values)

    def _buckets(self, variable: Variable, buckets: Tensor) -> Tensor:
        whole = current_backend().storage.read(variable)
        whole = ops.reshape(whole, (-1, BUCKET, *variable.shape[1:]))
        return ops.cast(current_backend().rows.take(whole, buckets), "int32")

    def _places(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the 2 x 16 rows where each key may stand, and the keys that stand there."""
        hashes, count = _hashes(keys), self.keys.shape[0] // BUCKET
        divided = current_backend().rows.divided
        first, step = divided(hashes[:, 0], count)[1], divided(hashes[:, 1], count - 1 or 1)[1]
        buckets = ops.stack([first, divided(first + 1 + step, count)[1]], axis=1)
        rows = ops.expand_dims(buckets * BUCKET, -1) + ops.arange(0, BUCKET, dtype="int32")
        return rows, self._buckets(self.keys, buckets)

    def _find(self, keys: Tensor) -> Tensor:
        """Returns each key's row, or -1."""
        if keys.shape[0] == 0:
            return keys[:, 0]
        rows, found = self._places(keys)
        low, high = (ops.reshape(keys[:, half], (-1, 1, 1)) for half in (0, 1))
        is_own = ops.logical_and(ops.equal(found[..., 0], low), ops.equal(found[..., 1], high))
        return ops.where(_is_padding(keys), -1, ops.max(ops.where(is_own, rows, -1), axis=(1, 2)))

    def _admit(self, keys: Tensor, clock: Tensor) -> Tensor:
        """Counts the keys that have no row, and admits those that are due. Returns the refusals."""
        for half in (0, 1):
            keys = ops.take(keys, ops.argsort(keys[:, half]), axis=0)
        is_first = ops.any(ops.not_equal(keys, ops.roll(keys, 1, axis=0)), axis=1)
        is_first = is_first | ops.equal(pooled.positions(keys), 0)
        sights = _sum_over_run(is_first, ops.ones_like(keys[:, 0]))
        is_new = is_first & ~_is_padding(keys) & (self._find(keys) < 0)

        hashes, places = _hashes(keys), ops.arange(BUCKET, dtype="int32")
        bucket = hashes[:, 2] % (self.counts.shape[0] // BUCKET)
        fingerprint = hashes[:, 3] % FINGERPRINTS
        entries = self._buckets(self.counts, bucket)
        is_own = ops.equal(entries // COUNTS, fingerprint[:, None]) & (entries > 0)
        before = ops.max(ops.where(is_own, entries % COUNTS, 0), axis=1)
        is_due = is_refused = is_new & (before + sights >= self.min_count)
        for _ in range(2):  # a key that the others leave no place for then tries its other bucket
            is_refused = self._claim(keys, is_refused)

        is_counted = is_refused | (is_new & ~is_due)
        rank = _ranks(bucket, is_counted & ops.equal(before, 0))
        free = _nth(ops.equal(entries, 0), places, rank)
        place = ops.where(free < 0, (fingerprint + clock % BUCKET) % BUCKET, free)
        place = ops.where(before > 0, ops.max(ops.where(is_own, places, 0), axis=1), place)
        count = fingerprint * COUNTS + ops.where(
            is_refused, REFUSED, ops.minimum(before + sights, REFUSED)
        )
        is_written = is_counted | (is_new & (before > 0))
        self._write(
            self.counts, bucket * BUCKET + place, is_written, ops.where(is_counted, count, 0)
        )
        return ops.sum(ops.cast(is_refused & (before < REFUSED), "int32"))

    def _claim(self, keys: Tensor, is_due: Tensor) -> Tensor:
        """Distinct keys take the free places of their emptier buckets in turn. Returns the rest."""
        rows, found = self._places(keys)
        is_free = _is_padding(found) & (rows < self.capacity)
        room = ops.sum(ops.cast(is_free, "int32"), axis=2)
        is_second = room[:, 1:] > room[:, :1]
        rows, is_free = (ops.where(is_second, each[:, 1], each[:, 0]) for each in (rows, is_free))
        row = _nth(is_free, rows, _ranks(rows[:, 0], is_due))
        self._write(self.keys, row, is_due & (row >= 0), keys)
        return is_due & (row < 0)

    def rows_from(self, old: "KeyTable") -> np.ndarray | None:
        """Returns each row's place in the old table or -1, such that this one finds those keys."""
        from keras_sparse_opt.cpu.key_kernel import KeyCall

        if self.capacity == old.capacity:
            return None
        scratch = [np.zeros(variable.shape, "int32") for variable in self[:4]]
        sources = np.full(self.capacity + 1, -1, "int32")
        call, lost, count = KeyCall(self.capacity, 1, False, lambda: None), 0, 0
        for part in slices_of(old.capacity, 8):
            keys = np.array(read_rows(old.keys, part), "int32")
            used = np.flatnonzero(keys.any(axis=1))
            call.on_arrays([*scratch, keys[used], rows := np.empty(len(used), "int32")])
            sources[rows] = used + part.start
            lost, count = lost + int((rows == self.capacity).sum()), count + len(used)
        if lost:
            raise ValueError(
                f"Expected room for the source's {count:,} keys. Received: a capacity of "
                f"{self.capacity:,}, which leaves out {lost:,}. Nothing was written. Give it a "
                "quarter more rows than there are keys, or evict some first."
            )
        sources[-1] = old.capacity
        return sources

    def take_counts(self, old: "KeyTable") -> None:
        """Takes over the steps so far, and the counts of the keys that have no row."""
        copy_rows(old.totals, self.totals)
        # A hash's bucket among more has the same remainder, so the counts are just repeated.
        copy_rows(np.resize(read_rows(old.counts), self.counts.shape), self.counts)


def _is_padding(keys: Tensor) -> Tensor:
    return ops.logical_and(ops.equal(keys[..., 0], 0), ops.equal(keys[..., 1], 0))


def _hashes(keys: Tensor) -> Tensor:
    """Runtimes differ on how they divide a negative number, so the sign bit is taken off first."""
    is_negative = keys < 0
    rest = ops.where(is_negative, ops.minimum(keys, -1) + _MOST + 1, keys)
    parts = []
    for _ in range(3):
        rest, byte = current_backend().rows.divided(rest, 256)
        parts.append(byte)
    parts.append(rest + 128 * ops.cast(is_negative, "int32"))
    places = ops.reshape(ops.stack(parts, axis=2), (-1, 8)) + 256 * ops.arange(0, 8, dtype="int32")
    return ops.sum(current_backend().rows.take(ops.convert_to_tensor(TABULATION), places), axis=1)


def _sum_over_run(is_first: Tensor, values: Tensor) -> Tensor:
    runs = ops.cumsum(ops.cast(is_first, "int32")) - 1
    return ops.take(current_backend().rows.sum_into(values, runs, ops.shape(runs)[0]), runs, axis=0)


def _ranks(groups: Tensor, is_chosen: Tensor) -> Tensor:
    """Numbers the chosen members of each group from 0."""
    groups = ops.where(is_chosen, groups, -1)
    order, positions = ops.argsort(groups), pooled.positions(groups)
    groups = ops.take(groups, order, axis=0)
    is_first = ops.not_equal(groups, ops.roll(groups, 1, axis=0)) | ops.equal(positions, 0)
    ranks = positions - _sum_over_run(is_first, ops.where(is_first, positions, 0))
    return current_backend().rows.sum_into(ranks, order, ops.shape(order)[0])


def _nth(is_chosen: Tensor, values: Tensor, rank: Tensor) -> Tensor:
    """Returns each row's value at its `rank`th chosen place, or -1 if it has too few."""
    is_nth = is_chosen & ops.equal(
        ops.cumsum(ops.cast(is_chosen, "int32"), axis=1), rank[:, None] + 1
    )
    return ops.max(ops.where(is_nth, values, -1), axis=1)
