"""Restores a model. All that may fail comes first, and the writes after it."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.checkpoints import holders, run_state
from keras_sparse_opt.checkpoints.chain import Chain, Copy
from keras_sparse_opt.checkpoints.changes import Position, Trail
from keras_sparse_opt.checkpoints.directory import Name
from keras_sparse_opt.checkpoints.inventory import Inventory
from keras_sparse_opt.checkpoints.locking import Lock, Write
from keras_sparse_opt.checkpoints.pending import SavedSteps
from keras_sparse_opt.core.shards import Shard, is_local
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.deferred.table import deferred_tables_of
from keras_sparse_opt.state.moving import LEAST_SLICE, bytes_of, copy_rows, row_writer, slices_of
from keras_sparse_opt.tables.table import tables_in

_FIX = (
    "Build and compile the model as the one that was saved. For the weights alone, restore before "
    "`compile`. To change a table's size, restore into the old model and call `kso.warm_start`."
)


@dataclasses.dataclass
class Copies:
    """A server's copies of the arrays of pending tables, as of the last of some files."""

    names: list[Name] = dataclasses.field(default_factory=list)
    arrays: dict[str, Copy] = dataclasses.field(default_factory=dict)


class Restore:
    """Checks the files that it will need, and compiles any catch-up. Only `write` changes a value.

    Attributes:
        kept: The rates that stay as they were compiled.
        quantized: The writes of the quantized layers that are no tables.
        sources: By folder, the checkpoint's own chain and those of the shards that are needed.
    """

    def __init__(
        self,
        model: keras.Model,
        chain: Chain,
        old: Position,
        copies: dict[str, Copies],
        lock: Lock,
    ) -> None:
        self.old, self.manifest, self.lock = old, chain.manifest, lock
        with lock.reading():
            self.inventory = inventory = Inventory(model, self.manifest)
            inventory.check(self.manifest, True, _FIX)
            for table in deferred_tables_of(model):
                table.before_access()
            self.kept = run_state.kept(model, inventory.names, self.manifest["starts"], chain.whole)
        self.quantized = inventory.floats.quantized(chain.whole)
        self.states = holders.saved_states(inventory.holders, self._listed_holders(), chain.whole)
        untouched, self.sources = functools.cache(self._untouched), dict[str, _Source]()
        for folder, each in {"": chain, **chain.shards(self._own_shard())}.items():
            facts = old.trails.get(folder, Trail()), untouched, copies.setdefault(folder, Copies())
            self.sources[folder] = _Source(inventory, each, *facts)

    def _own_shard(self) -> int | None:
        """Returns the number of the one shard that has this process's rows, if it is so."""
        inventory, forms = self.inventory, self.manifest["arrays"]
        saved = {name: form["split"] for name, form in forms.items() if "split" in form}
        ours = {name: form["split"] for name, form in inventory.split_forms().items()}
        is_own = all(is_local(inventory.variables[name]) for name in ours)
        return (
            next(iter(inventory.spread.values())).number if is_own and saved == ours != {} else None
        )

    def _listed_holders(self) -> Mapping[str, Any]:
        """Format 1 lists none, but it has all the state of a layer that saves only variables."""
        if self.manifest["holders"] is not None:
            return self.manifest["holders"]
        listed, names = {}, self.inventory.names
        for name, holder in self.inventory.holders._replace(optimizers={}).by_name().items():
            with contextlib.suppress(AttributeError, KeyError):
                entries, assets = holders.State.of(holder)
                if assets is None:
                    named = {key: names[id(value)] for key, value in entries.items()}
                    listed[name] = {"entries": named, "assets": False}
        return listed

    def _untouched(self) -> set[str]:
        """Returns the variables that are still as the latest save or restore left them."""
        inventory = self.inventory
        if not all(is_local(inventory.variables[name]) for name in inventory.spread):
            return set()  # JAX's processes write together, so none may leave out a write
        # A layer's own loading may write anything into its variables.
        weights = [weight for layer in inventory.holders.layers for weight in layer.weights]
        loaded = {inventory.names.get(id(weight)) for weight in weights}
        groups = [group for group in self._groups() if loaded.isdisjoint(group)]
        reading = self.lock.reading
        return {name for g in groups if not self.old.changes_of(g).scan(g, reading) for name in g}

    def _groups(self) -> list[dict[str, Variable]]:
        twinned = self.inventory.floats.twinned
        return [group for group in self.inventory.groups() if twinned.isdisjoint(group)]

    def write(self) -> Position:
        inventory, sources = self.inventory, self.sources.values()
        new = Position({folder: source.trail for folder, source in self.sources.items()})
        written = {name for source in sources for name in source.written()}
        kept = {n: c for n, c in self.old.changes.items() if written.isdisjoint(c.form)}
        writes = itertools.chain(self.quantized, *(each.writes(self.kept) for each in sources))
        with self.lock.writing(writes) as ready:
            self.old.trails, self.old.changes = {}, {}
            holders.load(inventory.model, self.states)  # first, as a layer may refuse
            for store, layout in (stores := inventory.stores(self.manifest)):
                store.before_restore(layout)
            for write, arguments in ready:
                write(*arguments)
            for store, layout in stores:
                store.after_restore(layout)
            for table in tables_in(inventory.model) if self.manifest["format"] == 1 else ():
                if table.id_map:
                    table.id_map.note_old_file(inventory.model)
        for group in self._groups():
            if (first := next(iter(group))) in kept:
                new.changes[first] = kept[first]
            else:
                new.changes_of(group).scan(group, self.lock.reading)
                new.changes[first].clear()
        return new


class _Source:
    """The part of a restore that one chain gives.

    Attributes:
        trail: What the model will be equal to. An array that has steps pending isn't in that.
        caught_up: The arrays that `write` will bring up to date.
    """

    def __init__(
        self,
        inventory: Inventory,
        chain: Chain,
        old: Trail,
        untouched: Callable[[], set[str]],
        copies: Copies,
    ) -> None:
        self.chain, manifest, is_server = chain, chain.manifest, not inventory.optimizers
        self.forms = forms = {n: f for n, f in manifest["arrays"].items() if "split" not in f}
        self.tables, names = inventory.floats.tables, forms.keys() - inventory.floats.twinned
        self.variables = {name: each for name, each in inventory.variables.items() if name in names}
        tables = [table for table in manifest["pending"] if table["moves"] or not is_server]
        stale = {name for table in tables for name in table["arrays"]}
        self.trail = Trail(chain.links, {n: form for n, form in forms.items() if n not in stale})
        goes_on = old.chain and chain.links[: len(old.chain)] == old.chain
        known, is_same = untouched() if goes_on else set(), chain.links == old.chain
        if is_server and is_same and all(table["arrays"][0] in known for table in tables):
            tables, copies = [], Copies()  # the real ones stay as they are
        else:
            known = known & old.forms.keys() - stale
        self.catch_ups = [SavedSteps(t, forms, chain.whole(t["history"])) for t in tables]
        self.caught_up = [name for table in tables for name in table["arrays"]]
        copied = copies.arrays if chain.names[: len(copies.names)] == copies.names else {}
        counts = dict.fromkeys(known, len(old.chain)) | dict.fromkeys(copied, len(copies.names))
        needed = [*self.variables, *self.caught_up]
        self.arrays = {name: chain.array(name, counts.get(name, 0)) for name in needed}
        copies.names, copies.arrays = [], {}  # in case the disk fills up
        copies.arrays = self._renewed(copied) if is_server else {}
        copies.names = list(chain.names)

    def _renewed(self, copied: Mapping[str, Copy]) -> dict[str, Copy]:
        renewed = {}
        for name, array in self.arrays.items():
            if array.base is None and name in copied:
                renewed[name] = copied[name]
                renewed[name].update(array)
            elif name in self.caught_up:
                renewed[name] = Copy(array)
            else:
                continue
            array.base, array.updates = renewed[name], []
        return renewed

    def written(self) -> list[str]:
        return [name for name, each in self.arrays.items() if each.base is not None or each.updates]

    def writes(self, kept: set[str]) -> Iterator[Write]:
        """Reads each piece only when it is asked for."""
        for catch_up in self.catch_ups:
            names = catch_up.saved["arrays"]
            arrays = [self.arrays[name] for name in names]
            for rows in slices_of(arrays[0].shape[0], arrays[0].row_bytes):
                catch_up(values := [array[rows] for array in arrays], rows.start)
                for name, piece in zip(names, values, strict=True):
                    if name in self.variables:
                        yield from self._writes(name, np.arange(rows.start, rows.stop), piece)
        for name in (n for n in self.variables if n not in self.caught_up and n not in kept):
            array, variable = self.arrays[name], self.variables[name]
            if array.base is None:
                for places, piece in array.updated_rows():
                    yield from self._writes(name, places, piece)
            elif bytes_of(variable) <= LEAST_SLICE and not (
                "shard" in self.forms[name] or name in self.tables
            ):
                yield functools.partial(copy_rows, target=variable), (array[...],)
            else:
                for rows in slices_of(array.shape[0], array.row_bytes):
                    yield from self._writes(name, np.arange(rows.start, rows.stop), array[rows])
        self.arrays.clear()
        self.chain.close()  # before the fingerprints take their memory

    def _writes(self, name: str, places: np.ndarray, values: np.ndarray) -> Iterator[Write]:
        """Takes places in the saved array, and their values."""
        rows, table = Shard(*self.forms[name].get("shard", [0])).rows(places), self.tables.get(name)
        for variable, stored in (
            table.as_stored(values) if table else [(self.variables[name], values)]
        ):
            yield functools.partial(_write_rows, variable), (rows, stored)


def _write_rows(variable: Variable, rows: np.ndarray, values: np.ndarray) -> None:
    row_writer(variable)(rows, values)
