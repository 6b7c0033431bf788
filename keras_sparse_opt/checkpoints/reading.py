"""Restores a model. All that may fail comes first, and the writes after it."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_sparse_opt.checkpoints import holders, run_state
from keras_sparse_opt.checkpoints.chain import Chain, Copy
from keras_sparse_opt.checkpoints.changes import Position
from keras_sparse_opt.checkpoints.directory import Name
from keras_sparse_opt.checkpoints.inventory import Inventory
from keras_sparse_opt.checkpoints.pending import SavedSteps
from keras_sparse_opt.core.tensors import Variable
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
        stale: The arrays that the checkpoint has with steps pending.
        caught_up: Those of them that `write` will bring up to date.
        kept: The rates that stay as they were compiled.
    """

    def __init__(self, inventory: Inventory, chain: Chain, old: Position, copies: Copies) -> None:
        self.inventory, self.chain, self.old = inventory, chain, old
        self.manifest = manifest = chain.manifest
        inventory.check(manifest, True, _FIX)
        for table in deferred_tables_of(inventory.model):
            table.before_access()
        is_server, forms = not inventory.optimizers, manifest["arrays"]
        self.kept = run_state.kept(
            inventory.model, inventory.names, manifest["starts"], chain.whole
        )
        self.states = holders.saved_states(inventory.holders, self._listed_holders(), chain.whole)
        tables = [table for table in manifest["pending"] if table["moves"] or not is_server]
        self.stale = [name for table in tables for name in table["arrays"]]
        known, is_same = self._untouched(), chain.links == old.chain
        if is_server and is_same and all(table["arrays"][0] in known for table in tables):
            tables, copies = [], Copies()  # the real ones stay as they are
        else:
            known = known & old.forms.keys() - set(self.stale)
        self.catch_ups = [SavedSteps(t, forms, chain.whole(t["history"])) for t in tables]
        self.caught_up = [name for table in tables for name in table["arrays"]]
        copied = copies.arrays if chain.names[: len(copies.names)] == copies.names else {}
        counts = dict.fromkeys(known, len(old.chain)) | dict.fromkeys(copied, len(copies.names))
        names = [*inventory.variables, *self.caught_up]
        self.arrays = {name: chain.array(name, counts.get(name, 0)) for name in names}
        copies.names, copies.arrays = [], {}  # in case the disk fills up
        copies.arrays = self._renewed(copied) if is_server else {}
        copies.names = list(chain.names)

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
        """The variables that are still as they were left at an earlier file of this chain."""
        old = self.old
        if not old.chain or self.chain.links[: len(old.chain)] != old.chain:
            return set()
        # A layer's own loading may write anything into its variables.
        loaded = {id(weight) for layer in self.inventory.holders.layers for weight in layer.weights}
        groups = [g for g in self.inventory.groups() if loaded.isdisjoint(map(id, g.values()))]
        return {name for group in groups if not old.changes_of(group).scan(group) for name in group}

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

    def write(self) -> Position:
        inventory, variables = self.inventory, self.inventory.variables
        forms = {n: form for n, form in self.manifest["arrays"].items() if n not in self.stale}
        new = Position(self.chain.links, forms)
        kept = {n: c for n, c in self.old.changes.items() if self._is_unwritten(c.form)}
        self.old.chain, self.old.changes = [], {}
        holders.load(inventory.model, self.states)  # first, as a layer may refuse
        for store, layout in (stores := inventory.stores(self.manifest)):
            store.before_restore(layout)
        for catch_up in self.catch_ups:
            self._write_caught_up(catch_up)
        for name, variable in variables.items():
            if name not in self.caught_up and name not in self.kept:
                self._write(name, variable)
        self.arrays.clear()
        self.chain.close()  # before the fingerprints take their memory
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

    def _is_unwritten(self, names: Iterable[str]) -> bool:
        arrays = [self.arrays.get(name) for name in names]
        return all(array and array.base is None and not array.updates for array in arrays)

    def _write(self, name: str, variable: Variable) -> None:
        if (array := self.arrays[name]).base is not None:
            return copy_rows(array, variable)
        write = row_writer(variable)
        for ids, values in array.updated_rows():
            write(ids, values)

    def _write_caught_up(self, catch_up: SavedSteps) -> None:
        names, variables = catch_up.saved["arrays"], self.inventory.variables
        arrays = [self.arrays[name] for name in names]
        writers = {at: row_writer(variables[n]) for at, n in enumerate(names) if n in variables}
        for rows in slices_of(arrays[0].shape[0], arrays[0].row_bytes):
            catch_up(values := [array[rows] for array in arrays], rows.start)
            for place, write in writers.items():
                write(np.arange(rows.start, rows.stop), values[place])
