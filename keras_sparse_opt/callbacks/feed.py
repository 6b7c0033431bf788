"""Stands between Keras's `fit` and its data, to tell that data from other data and to skip some.

`fit` takes its data in *calls*: the first and last numbers of some batches, and those batches, in a
list or from an iterator. A *sweep* is one pass over the data, which is one epoch unless
`steps_per_epoch` spreads it over several.
"""

import base64
import contextlib
import dataclasses
import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np
import xxhash

from keras_sparse_opt.core import interrupts
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.patches import Patches

Call: TypeAlias = tuple[int, int, Any]

_FEED = "_keras_sparse_opt_feed"


@dataclasses.dataclass
class Progress:
    """The manifest's `fit`. docs/checkpoints.md describes the fields."""

    run: str | None = None
    first_epoch: int | None = None
    epoch: int = 0
    batch: int = 0
    layout: list[int | None] | None = None
    is_spent: bool = False
    logs: dict[str, float] = dataclasses.field(default_factory=dict)
    arrays: str | None = None
    first_batch: str | None = None
    sweep: dict[str, Any] | None = None
    random: list[Any] | None = None

    def __str__(self) -> str:
        return f"batch {self.batch} of epoch {self.epoch + 1}"


def random_state() -> list[Any]:
    """Returns that of Python's, NumPy's and the framework's global generators, for JSON."""
    version, words, gauss = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    twister = numpy["state"] if numpy["bit_generator"] == "MT19937" else {"key": [], "pos": 0}
    parts = [np.array(each, "<u4").tobytes() for each in (words, twister["key"])]
    parts.append(current_backend().storage.random_state())
    return [version, gauss, twister["pos"], *(base64.b64encode(each).decode() for each in parts)]


def set_random_state(state: list[Any]) -> None:
    version, gauss, position, *texts = state
    words, key, framework = map(base64.b64decode, texts)
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
    if key:
        np.random.set_state(("MT19937", np.frombuffer(key, np.uint32), position, 0, 0.0))
    current_backend().storage.set_random_state(framework)


class _Fed:
    """A mixin for Keras's iterator over an epoch."""

    def __iter__(self) -> Iterator[Call]:
        return vars(self)[_FEED].calls()

    def keras_calls(self: Any) -> Iterator[Call]:
        return iter(super().__iter__().__next__, None)  # type: ignore[misc]


class Feed:
    """Gives one `fit` its calls.

    Each process has other data, so where there are several it keeps no digest and no random state.

    Attributes:
        first_batch: The digest of the first call.
        sweep: The number of the epoch in which the latest sweep began, from the first on, the
            random state then, and the digest of its first call.
        on_spent: If it is set, it is called once should the next call turn out to be none.
    """

    @classmethod
    def of(cls, fit: dict[str, Any]) -> "Feed":
        """Takes the local variables of `fit`. Two callbacks share one."""
        return vars(fit["epoch_iterator"]).get(_FEED) or cls(fit)

    def __init__(self, fit: dict[str, Any]) -> None:
        self._iterator, self._model = fit["epoch_iterator"], fit["self"]
        self._callbacks, self._latest = fit["callbacks"], list[Any]()
        self.length: int | None = fit["epoch_iterator"].num_batches
        self.is_alone = not current_backend().replicas.spans_processes(fit["self"].weights[0])
        self.first_batch: str | None = None
        self.sweep: dict[str, Any] | None = None
        self.on_spent: Callable[[], object] | None = None
        self._epochs = itertools.count()
        self._begun: Iterator[Call] | None = None
        self._expected: dict[str, Any] | None = None
        self._resumed: tuple[Progress, Callable[[], None]] | None = None
        self._patches = Patches()
        self._patches.set(self._iterator, _FEED, self)
        self._patches.extend(self._iterator, _Fed)

    def close(self) -> None:
        """Lets go of Keras's iterator, so that the data are freed when `fit` returns."""
        self._patches.undo()

    def digest_of_arrays(self) -> str | None:
        """Returns one that no order of the examples changes, or `None` for a stream."""
        if (arrays := internals.arrays_of(self._iterator)) is None or not self.is_alone:
            return None
        numbers = (each for each in _on_host(arrays) if each.dtype.kind in "biuf")
        sums = [(a.shape, int(a.view(f"u{a.itemsize}").sum(dtype="uint64"))) for a in numbers]
        return xxhash.xxh3_64_hexdigest(repr(sums).encode())

    def begins_as(self, saved: Progress) -> bool:
        """Whether the first batch is that of the saved `fit`. It is kept for the first epoch."""
        if not self._begun:
            self._expected, calls = saved.sweep, self._epoch()
            self._begun = itertools.chain(list(itertools.islice(calls, 1)), calls)
            self._expected = None
        return self.first_batch is not None and self.first_batch == saved.first_batch

    def resume(self, saved: Progress, before_step: Callable[[], None]) -> None:
        """Has the first epoch leave out all that the saved `fit` trained on."""
        self._resumed, self._expected = (saved, before_step), saved.sweep

    def calls(self) -> Iterator[Call]:
        """Yields those of the next epoch."""
        resumed, self._resumed = self._resumed, None
        calls = self._resumed_epoch(*resumed) if resumed else self._epoch()
        for call in calls:
            # Ctrl-C inside a step could leave it half done, and on JAX the model without values.
            with interrupts.held_back(gives_way=True):
                yield call
            while on_spent := self.on_spent:
                self.on_spent = None
                if (following := self._first_from(0, calls)) is None:
                    on_spent()
                    return
                with interrupts.held_back(gives_way=True):
                    yield following

    def _epoch(self) -> Iterator[Call]:
        if begun := self._begun:
            self._begun = None
            yield from begun
            return
        number, expected = next(self._epochs), self._expected
        if not (self.is_alone and internals.starts_afresh(self._iterator)):
            yield from self._iterator.keras_calls()
            return
        if expected and expected["epoch"] == number:
            set_random_state(expected["random"])
        state, calls = random_state(), self._iterator.keras_calls()
        if first := self._first_from(0, calls):
            digest = _digest(self._latest)
            self.sweep = {"epoch": number, "random": state, "first_batch": digest}
            self.first_batch = self.first_batch or digest
            yield first
            yield from calls

    def _first_from(self, batch: float, calls: Iterable[Call]) -> Call | None:
        """Reads the calls up to the one that has that batch, and returns it with its data."""
        with self._iterator.catch_stop_iteration():
            for first, last, data in calls:
                is_list = isinstance(data, list)
                count = None if is_list else internals.items_in_a_call(self._iterator)
                self._latest = list(itertools.islice(data, count))
                if not self._latest:
                    raise StopIteration  # as `train_function` would
                if last >= batch:
                    return first, last, self._latest if is_list else iter(self._latest)
        return None

    def _resumed_epoch(self, saved: Progress, before_step: Callable[[], None]) -> Iterator[Call]:
        for _ in range(saved.first_epoch or 0, saved.epoch):
            self._replay_epoch()
        calls = self._epoch()
        has_more = not saved.batch or self._first_from(saved.batch - 1, calls)
        digests = [each["first_batch"] for each in (self.sweep, saved.sweep) if each]
        if saved.batch and len(set(digests)) > 1:
            warnings.warn(
                "The data don't come as they did before the interruption, so the batches that are "
                "skipped aren't those that were trained on. If these are other data, give each "
                "`fit` a name with `Checkpoint(..., run=...)`. Otherwise seed the shuffle.",
                stacklevel=2,
            )
        if saved.random and self.is_alone:
            set_random_state(saved.random)
        before_step()
        if first := has_more and self._first_from(0, calls):
            yield first
            yield from calls
        else:
            yield from self._end_of_epoch(saved.logs)

    def _replay_epoch(self) -> None:
        """Goes through an earlier epoch, as the data's order may follow from those before."""
        iterator, calls = self._iterator, self._epoch()
        is_plain = iterator.steps_per_execution == 1 and not iterator.steps_per_epoch
        if not (is_plain and self.length):
            self._first_from(math.inf, calls)
        elif self._first_from(0, calls):  # which draws the epoch's order
            internals.end_epoch_unread(iterator)

    def _end_of_epoch(self, logs: dict[str, float]) -> Iterator[Call]:
        """An epoch that has no batch left still gets its validation and its callbacks."""
        model, callbacks = self._model, self._callbacks
        until_its_end, for_one_call = Patches(), Patches()

        def with_logs(method: Any, epoch: int, given: dict[str, Any]) -> None:
            until_its_end.undo()
            given.update(logs)
            method(epoch, given)

        def take_state(method: Any, **options: Any) -> Any:
            state = method(**options)
            for_one_call.set(model, "train_function", lambda state, _: ({}, state))
            return state

        until_its_end.wrap(callbacks, "on_epoch_end", with_logs)
        if hasattr(model, internals.TAKE_JAX_STATE):  # that trainer fails on an epoch of no call
            for_one_call.wrap(model, internals.TAKE_JAX_STATE, take_state)
            for name in ("on_train_batch_begin", "on_train_batch_end"):
                for_one_call.set(callbacks, name, lambda *arguments: None)
            try:
                yield 0, 0, None
            finally:
                for_one_call.undo()


def _digest(batches: list[Any]) -> str:
    digest = xxhash.xxh3_64()
    for array in _on_host(keras.tree.flatten(batches)):
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()


def _on_host(values: Iterable[Any]) -> Iterator[np.ndarray]:
    """Yields those that NumPy can take. A ragged batch, say, then counts by its labels."""
    for value in values:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            is_tensor = keras.ops.is_tensor(value)
            array = np.asarray(keras.ops.convert_to_numpy(value) if is_tensor else value)
            if array.ndim:
                yield array
