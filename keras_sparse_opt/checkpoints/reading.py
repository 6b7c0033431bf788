"""Restores a model. All that may fail comes first, and the writes after it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_sparse_opt.checkpoints import holders, run_state
from keras_sparse_opt.checkpoints.chain import Chain, Copy
from keras_sparse_opt.checkpoints.changes import Position, Trail
from keras_sparse_opt.checkpoints.directory import Name
from keras_sparse_opt.checkpoints.inventory import Inventory
from keras_sparse_opt.checkpoints.pending import SavedSteps
from keras_sparse_opt.core.shards import Shard, is_local
from keras_sparse_opt.deferred.table import deferred_tables_of
from keras_sparse_opt.state.moving import copy_rows, row_writer, slices_of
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
        sources: By folder, the checkpoint's own chain and those of the shards that are needed.
    """

    def __init__(
        self, inventory: Inventory, chain: Chain, old: Position, copies: dict[str, Copies]
    ) -> None:
        self.inventory, self.old, self.manifest = inventory, old, chain.manifest
        inventory.check(self.manifest, True, _FIX)
        for table in deferred_tables_of(inventory.model):
            table.before_access()
        self.kept = run_state.kept(
            inventory.model, inventory.names, self.manifest["starts"], chain.whole
        )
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
        loaded = {inventory.names[id(weight)] for weight in weights}
        groups = [group for group in inventory.groups() if loaded.isdisjoint(group)]
        return {name for g in groups if not self.old.changes_of(g).scan(g) for name in g}

    def write(self) -> Position:
        inventory, sources = self.inventory, self.sources.values()
        new = Position({folder: source.trail for folder, source in self.sources.items()})
        written = {name for source in sources for name in source.written()}
        kept = {n: c for n, c in self.old.changes.items() if written.isdisjoint(c.form)}
        self.old.trails, self.old.changes = {}, {}
        holders.load(inventory.model, self.states)  # first, as a layer may refuse
        for store, layout in (stores := inventory.stores(self.manifest)):
            store.before_restore(layout)
        for source in sources:
            source.write(self.kept)
        for group in inventory.groups():
            if (first := next(iter(group))) in kept:
                new.changes[first] = kept[first]
            else:
                new.changes_of(group).scan(group)
                new.changes[first].clear()
        for store, layout in stores:
            store.after_restore(layout)
        for table in tables_in(inventory.model) if self.manifest["format"] == 1 else ():
            if table.id_map:
                table.id_map.note_old_file(inventory.model)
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
        self.variables = {name: each for name, each in inventory.variables.items() if name in forms}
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
        names = [*self.variables, *self.caught_up]
        self.arrays = {name: chain.array(name, counts.get(name, 0)) for name in names}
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

    def write(self, kept: set[str]) -> None:
        for catch_up in self.catch_ups:
            self._write_caught_up(catch_up)
        for name in self.variables:
            if name not in self.caught_up and name not in kept:
                self._write(name)
        self.arrays.clear()
        self.chain.close()  # before the fingerprints take their memory

    def _writer(self, name: str) -> Callable[[np.ndarray, np.ndarray], None]:
        """Returns a function that takes places in the saved array, and their values."""
        shard, write = Shard(*self.forms[name].get("shard", [0])), row_writer(self.variables[name])
        return lambda places, values: write(shard.rows(places), values)

    def _write(self, name: str) -> None:
        array = self.arrays[name]
        if array.base is not None and "shard" not in self.forms[name]:
            return copy_rows(array, self.variables[name])
        write = self._writer(name)
        for places, values in array.updated_rows() if array.base is None else ():
            write(places, values)
        for rows in () if array.base is None else slices_of(array.shape[0], array.row_bytes):
            write(np.arange(rows.start, rows.stop), array[rows])

    def _write_caught_up(self, catch_up: SavedSteps) -> None:
        names = catch_up.saved["arrays"]
        arrays = [self.arrays[name] for name in names]
        writers = {at: self._writer(n) for at, n in enumerate(names) if n in self.variables}
        for rows in slices_of(arrays[0].shape[0], arrays[0].row_bytes):
            catch_up(values := [array[rows] for array in arrays], rows.start)
            for place, write in writers.items():
                write(np.arange(rows.start, rows.stop), values[place])
