"""Gives keys their rows. This is the form in tensor ops, and `cpu/key_kernel.py` the quicker one.

The table has a *part* for each feature, or group of shared ones, with a fallback row after it. A
key may stand in either of two buckets of its part, and its place among all is its row.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_sparse_opt.core import pooled
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.key_format import BUCKET, COUNTS, FINGERPRINTS, REFUSED, TABULATION
from keras_sparse_opt.core.shards import is_local, shard_of, whole_shape
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.cpu.call import Operands, Result
from keras_sparse_opt.cpu.engine import CpuEngine
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.bags import Alarm
from keras_sparse_opt.runtime.engine import forced_path
from keras_sparse_opt.state.moving import copy_rows, read_rows, row_writer, slices_of
from keras_sparse_opt.tables.id_maps import Features

_LEAST_COUNTS = 2**10
_MOST = 2**31 - 1


def parts_for(features: Features, min_count: int) -> np.ndarray:
    """Returns `KeyTable.parts`. A row has 1.5 to 3 counts, or under 1 without a `min_count`."""
    starts, sizes = zip(
        *dict(zip(features.starts, features.sizes, strict=True)).items(), strict=True
    )
    wanted = [max(3 * size if min_count > 1 else size // 4, _LEAST_COUNTS) for size in sizes]
    counts = np.array([2 ** (each.bit_length() - 1) for each in wanted])
    return np.stack([starts, sizes, counts.cumsum() - counts, counts], axis=1)


def shapes_for(parts: np.ndarray) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the key table's four variables."""
    rows, counts = parts[-1].reshape(2, 2).sum(axis=1).tolist()
    keys = -(-rows // BUCKET) * BUCKET
    return {
        "keys": (keys, 2),
        "last_used": (rows,),
        "counts": (counts,),
        "totals": (1 + len(parts),),
    }


class KeyTable(NamedTuple):
    """A layer's variables of integers, with its arguments.

    In its methods, `owners` has the part of each key. It is `None` if there is just one.

    Attributes:
        keys: Each row's, or zeros if it is free.
        last_used: For each row, the step that last looked it up.
        counts: The sights of keys that have no row. One in a full bucket may give way to another.
        totals: The training steps so far, and then each part's keys that have found no room.
        parts: For each, its first row, its capacity, its first count and its number of counts.
        alarm: For the first key that finds no room.
    """

    keys: Variable
    last_used: Variable
    counts: Variable
    totals: Variable
    parts: np.ndarray
    min_count: int
    alarm: Alarm

    def rows_of(self, keys: Tensor, owners: Tensor | None, trains: bool, ticks: bool) -> Tensor:
        """Returns each key's row: -1 for padding, and its part's fallback row if it has none.

        Args:
            ticks: It is the first call in its training step.
        """
        variables = list(self[: 4 if trains else 1])
        if engine := self._kernel_for(variables, keys, trains):
            from keras_sparse_opt.cpu.key_kernel import KeyCall

            call = KeyCall(self.parts, self.min_count, ticks, self.alarm.warn)
            operands = Operands(variables, [keys] if owners is None else [keys, owners], [], [])
            return engine.call(call, operands, [Result(ops.shape(keys)[:1], "int32")], trains)[0]
        if is_local(self.keys):
            return self._from_homes(keys, owners, trains, ticks)
        return self._in_ops(keys, owners, None, trains, ticks)

    def _in_ops(
        self, keys: Tensor, owners: Tensor | None, sights: Tensor | None, trains: bool, ticks: bool
    ) -> Tensor:
        """`rows_of`, where each key stands for that many `sights`, or by default for one."""
        if not trains:
            return self._or_fallback(keys, owners, self._find(keys, owners))
        backend, totals = current_backend(), self._read(self.totals)
        clock, no_room = totals[0] + int(ticks), totals[1:]
        if keys.shape[0] != 0:
            refusals = self._admit(keys, owners, sights, clock)
            refusals = backend.shards.summed(refusals) if is_local(self.keys) else refusals
            no_room = no_room + ops.minimum(refusals, _MOST - no_room)

        def mark(rows: Tensor) -> None:
            self._write(self.last_used, rows, rows >= 0, ops.broadcast_to(clock, ops.shape(rows)))

        backend.shards.at_owners(self.last_used, rows := self._find(keys, owners), mark)
        self.totals.assign(ops.concatenate([ops.reshape(clock, (1,)), no_room]))
        rows = self._or_fallback(keys, owners, rows)
        return backend.bags.after_check(rows, ops.max(no_room), self.alarm)

    def _from_homes(self, keys: Tensor, owners: Tensor | None, trains: bool, ticks: bool) -> Tensor:
        """Sends each distinct key to the shard that has its count, which gets its row."""
        backend, has_parts = current_backend(), owners is not None

        def at_home(_: Tensor, sights: Tensor, low: Tensor, high: Tensor, parts: Tensor) -> Tensor:
            keys = ops.stack([low, high], axis=1)
            return self._in_ops(keys, parts if has_parts else None, sights, trains, ticks)

        at_home.__name__ += f" {trains}"
        order, is_first, keys, owners = _sorted(keys, owners)
        homes = ops.where(is_first & ~is_padding(keys), self._counted_at(keys, owners)[0], -1)
        sights = _sum_over_run(is_first, ops.ones_like(homes))
        given = sights, keys[:, 0], keys[:, 1], owners if has_parts else ops.zeros_like(homes)
        rows = backend.shards.at_owners(self.counts, homes, at_home, *given)
        rows = _sum_over_run(is_first, ops.where(is_first, rows, 0))
        return backend.rows.sum_into(rows, order, len(order))

    def keys_at(self, rows: Tensor) -> Tensor:
        """Returns the keys of a vector of rows: zeros for a free row, and for one outside."""
        backend, inside = current_backend(), ops.clip(rows, 0, whole_shape(self.keys)[0] - 1)

        def keys_at(rows: Tensor) -> Tensor:
            keys = backend.rows.take(backend.storage.read(self.keys), ops.maximum(rows, 0))
            return ops.cast(keys, "int32")

        keys = backend.shards.at_owners(self.keys, inside, keys_at)
        return ops.where(ops.equal(rows, inside)[:, None], keys, 0)

    def _kernel_for(
        self, variables: list[Variable], keys: Tensor, trains: bool
    ) -> CpuEngine | None:
        backend, forced = current_backend(), forced_path()
        is_wanted = forced not in ("native", "portable")
        is_possible = dtype_of(self.keys) == "int32" and not shard_of(self.keys)
        if not (is_wanted and is_possible) or backend.bags.needs_plain_ops():
            return None
        engines = [engine for engine in backend.engines if isinstance(engine, CpuEngine)]
        return next((e for e in engines if not e.out_of_reach(variables, keys, trains)), None)

    def _each(self, values: np.ndarray, owners: Tensor | None) -> Any:
        """Returns each key's value, from one for each part."""
        if owners is None:
            return int(values[0])
        return current_backend().rows.take(ops.convert_to_tensor(values.astype("int32")), owners)

    def _ends(self, owners: Tensor | None) -> Any:
        """Returns the end of each key's part, which is its fallback row."""
        return self._each(self.parts[:, 0] + self.parts[:, 1], owners)

    def _or_fallback(self, keys: Tensor, owners: Tensor | None, rows: Tensor) -> Tensor:
        return ops.where(is_padding(keys), -1, ops.where(rows < 0, self._ends(owners), rows))

    def _read(self, variable: Variable) -> Tensor:
        return ops.cast(current_backend().storage.read(variable), "int32")

    def _write(self, variable: Variable, ids: Tensor, is_chosen: Tensor, values: Tensor) -> None:
        values = ops.cast(values, dtype_of(variable))
        rows = Rows(ops.where(is_chosen, ids, variable.shape[0]), values)
        current_backend().rows.scatter(variable, rows, values)

    def _buckets(self, variable: Variable, firsts: Tensor) -> Tensor:
        """Returns the buckets that begin at some rows."""
        backend = current_backend()
        whole = ops.reshape(backend.storage.read(variable), (-1, BUCKET, *variable.shape[1:]))
        buckets = backend.rows.divided(ops.maximum(firsts, 0), BUCKET)[0]
        return ops.cast(backend.rows.take(whole, buckets), "int32")

    def _choices(self, keys: Tensor, owners: Tensor | None) -> Tensor:
        """Returns the first rows of each key's two buckets."""
        hashes, divided = _hashes(keys), current_backend().rows.divided
        counts = -(-self.parts[:, 1] // BUCKET)
        start, count, others = (
            self._each(each, owners)
            for each in (self.parts[:, 0] // BUCKET, counts, np.maximum(counts - 1, 1))
        )
        first, step = divided(hashes[:, 0], count)[1], divided(hashes[:, 1], others)[1]
        second = divided(first + 1 + step, count)[1]
        return BUCKET * ops.stack([start + first, start + second], axis=1)

    def _counted_at(self, keys: Tensor, owners: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns where each key's bucket among the counts begins, and its fingerprint."""
        hashes = _hashes(keys)
        first, buckets = (self._each(each // BUCKET, owners) for each in self.parts.T[2:])
        return BUCKET * (first + hashes[:, 2] % buckets), hashes[:, 3] % FINGERPRINTS

    def _find(self, keys: Tensor, owners: Tensor | None) -> Tensor:
        """Returns each key's row, or -1."""
        if keys.shape[0] == 0:
            return keys[:, 0]

        def search(firsts: Tensor, low: Tensor, high: Tensor) -> Tensor:
            found, low, high = self._buckets(self.keys, firsts), low[..., None], high[..., None]
            is_match = ops.equal(found[..., 0], low) & ops.equal(found[..., 1], high)
            return ops.max(ops.where(is_match, _places(), -1), axis=-1)

        firsts, at_owners = self._choices(keys, owners), current_backend().shards.at_owners
        places = at_owners(self.keys, firsts, search, keys[:, :1], keys[:, 1:])
        rows = ops.max(ops.where(places < 0, -1, firsts + places), axis=1)
        return ops.where(is_padding(keys), -1, rows)

    def _admit(
        self, keys: Tensor, owners: Tensor | None, sights: Tensor | None, clock: Tensor
    ) -> Tensor:
        """Counts the keys that have no row, and admits those that are due. Returns the refusals."""
        order, is_first, keys, owners = _sorted(keys, owners)
        sights = ops.ones_like(keys[:, 0]) if sights is None else ops.take(sights, order, axis=0)
        sights, places = _sum_over_run(is_first, sights), _places()
        is_new = is_first & ~is_padding(keys) & (self._find(keys, owners) < 0)

        bucket, fingerprint = self._counted_at(keys, owners)
        bucket = shard.places(bucket) if (shard := shard_of(self.counts)) else bucket
        entries = self._buckets(self.counts, bucket)
        is_match = ops.equal(entries // COUNTS, fingerprint[:, None]) & (entries > 0)
        before = ops.max(ops.where(is_match, entries % COUNTS, 0), axis=1)
        is_due = is_refused = is_new & (before + sights >= self.min_count)
        for _ in range(2):  # a key that the others leave no place for then tries its other bucket
            is_refused = self._claim(keys, owners, is_refused)

        is_counted = is_refused | (is_new & ~is_due)
        rank = _ranks(bucket, is_counted & ops.equal(before, 0))
        free = _nth(ops.equal(entries, 0), places, rank)
        place = ops.where(free < 0, (fingerprint + clock % BUCKET) % BUCKET, free)
        place = ops.where(before > 0, ops.max(ops.where(is_match, places, 0), axis=1), place)
        count = fingerprint * COUNTS + ops.where(
            is_refused, REFUSED, ops.minimum(before + sights, REFUSED)
        )
        is_written = is_counted | (is_new & (before > 0))
        self._write(self.counts, bucket + place, is_written, ops.where(is_counted, count, 0))
        refusals = ops.cast(is_refused & (before < REFUSED), "int32")
        if owners is None:
            return ops.sum(refusals)
        return current_backend().rows.sum_into(refusals, owners, len(self.parts))

    def _claim(self, keys: Tensor, owners: Tensor | None, is_due: Tensor) -> Tensor:
        """Distinct keys take the free places of their emptier buckets in turn. Returns the rest."""

        def free(firsts: Tensor, lengths: Tensor) -> Tensor:
            return is_padding(self._buckets(self.keys, firsts)) & (_places() < lengths[..., None])

        def room(firsts: Tensor, lengths: Tensor) -> Tensor:
            return ops.sum(ops.cast(free(firsts, lengths), "int32"), axis=-1)

        def take(firsts: Tensor, lengths: Tensor, low: Tensor, high: Tensor) -> Tensor:
            place = _nth(free(firsts, lengths), _places(), _ranks(firsts, firsts >= 0))
            is_taken = (firsts >= 0) & (place >= 0)
            self._write(self.keys, firsts + place, is_taken, ops.stack([low, high], axis=1))
            return place

        at_owners = current_backend().shards.at_owners
        firsts = ops.where(is_due[:, None], self._choices(keys, owners), -1)
        lengths = ops.minimum(ops.reshape(self._ends(owners), (-1, 1)) - firsts, BUCKET)
        rooms = at_owners(self.keys, firsts, room, lengths)
        is_second = rooms[:, 1] > rooms[:, 0]
        first, length = (ops.where(is_second, each[:, 1], each[:, 0]) for each in (firsts, lengths))
        return is_due & (at_owners(self.keys, first, take, length, keys[:, 0], keys[:, 1]) < 0)

    def rehashed(self, rows: range, capacity: int) -> np.ndarray:
        """Returns each row's place among a part's `rows` or -1, for a part of another capacity."""
        from keras_sparse_opt.cpu.key_kernel import KeyCall

        parts = parts_for(Features.of([capacity], ()), 1)
        scratch = [np.zeros(shape, "int32") for shape in shapes_for(parts).values()]
        sources = np.full(capacity + 1, -1, "int32")
        call, lost, count = KeyCall(parts, 1, False, lambda: None), 0, 0
        for some in (rows[each] for each in slices_of(len(rows), 8)):
            keys = np.array(read_rows(self.keys, slice(some.start, some.stop)), "int32")
            used = np.flatnonzero(keys.any(axis=1))
            call.on_arrays([*scratch, keys[used], places := np.empty(len(used), "int32")])
            sources[places] = used + some.start
            lost, count = lost + int((places == capacity).sum()), count + len(used)
        if lost:
            raise ValueError(
                f"Expected room for the source's {count:,} keys. Received: a capacity of "
                f"{capacity:,}, which leaves out {lost:,}. Nothing was written. Give it a "
                "quarter more rows than there are keys, or evict some first."
            )
        return sources[:-1]

    def admitted(self, rows: range, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Works out on a copy the rows that keys would get in a part, and the counts that end."""
        from keras_sparse_opt.cpu.key_kernel import KeyCall

        first, length = self.parts[self.part_at(rows), 2:].tolist()
        parts = np.array([[0, len(rows), 0, length]])
        stored, ages, counts, totals = (np.zeros(s, "int32") for s in shapes_for(parts).values())
        stored[: len(rows)] = read_rows(self.keys, slice(rows.start, rows.stop))
        counts[:] = before = np.array(read_rows(self.counts, slice(first, first + length)))
        places, call = np.empty(len(keys), "int32"), KeyCall(parts, 1, False, lambda: None)
        for some in slices_of(len(keys), 8):
            call.on_arrays([stored, ages, counts, totals, keys[some], places[some]])
        if lost := int((places == len(rows)).sum()):
            raise ValueError(
                f"Expected room for {len(keys):,} keys. Received: a capacity of {len(rows):,}, in "
                f"which {lost:,} of them find none. Nothing was written. Give it a quarter more "
                "rows than there will be keys, or evict some first."
            )
        return places + rows.start, np.flatnonzero(counts != before) + first

    def part_at(self, rows: range) -> int:
        return self.parts[:, 0].tolist().index(rows.start)

    def take_counts(self, old: "KeyTable", sources: Mapping[int, int]) -> None:
        """Takes over the steps so far, and each part's counts from its source, if it has one."""
        write, before = row_writer(self.counts), [*read_rows(old.totals).tolist(), 0]
        for part, (first, size) in enumerate(self.parts[:, 2:].tolist()):
            start, length = old.parts[sources.get(part, 0), 2:].tolist()
            for some in slices_of(size, 4):
                # A hash's bucket among more has the same remainder, so the counts just repeat.
                places = np.arange(some.start, some.stop)
                counts = read_rows(old.counts, start + places % length) if part in sources else 0
                write(first + places, counts)
        no_room = [before[sources.get(part, -2) + 1] for part in range(len(self.parts))]
        copy_rows(np.array([before[0], *no_room]), self.totals)


def is_padding(keys: Tensor) -> Tensor:
    return ops.logical_and(ops.equal(keys[..., 0], 0), ops.equal(keys[..., 1], 0))


def without_sign(words: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int32s' lower 31 bits, and the sign bit. Runtimes divide negative numbers unalike."""
    is_negative = words < 0
    rest = ops.where(is_negative, ops.minimum(words, -1) + _MOST + 1, words)
    return rest, ops.cast(is_negative, "int32")


def _hashes(keys: Tensor) -> Tensor:
    rest, sign = without_sign(keys)
    parts = []
    for _ in range(3):
        rest, byte = current_backend().rows.divided(rest, 256)
        parts.append(byte)
    parts.append(rest + 128 * sign)
    places = ops.reshape(ops.stack(parts, axis=2), (-1, 8)) + 256 * ops.arange(0, 8, dtype="int32")
    return ops.sum(current_backend().rows.take(ops.convert_to_tensor(TABULATION), places), axis=1)


def _places() -> Tensor:
    return ops.arange(0, BUCKET, dtype="int32")


def _sorted(keys: Tensor, owners: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the order that sorts keys by part, which are the first of their kind, and them."""
    keys = keys if owners is None else ops.concatenate([keys, owners[:, None]], axis=1)
    order = pooled.positions(keys)
    for column in range(keys.shape[1]):
        order = ops.take(order, ops.argsort(ops.take(keys[:, column], order, axis=0)), axis=0)
    keys = ops.take(keys, order, axis=0)
    is_first = ops.any(ops.not_equal(keys, ops.roll(keys, 1, axis=0)), axis=1)
    is_first = is_first | ops.equal(pooled.positions(keys), 0)
    return order, is_first, keys[:, :2], None if owners is None else keys[:, 2]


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
