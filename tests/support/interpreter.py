"""Runs the GPU kernel on the CPU in Triton's interpreter, and watches each load and store.

It sees an access outside the launch's tensors, and one program touching what another writes. It
can't see a race between the warps of one program.
"""

import types

import numpy as np


class Watch:
    """The accesses of one launch."""

    def __init__(self):
        self.tensors = []
        self.begin()

    def begin(self):
        self.loads, self.stores, self.trips = [], [], {}

    def note(self, accesses, program, pointers, mask):
        mask = np.broadcast_to(mask.data != 0, pointers.data.shape)
        addresses = pointers.data[mask].astype("int64")
        size = pointers.get_element_ty().primitive_bitwidth // 8
        is_inside = np.zeros(len(addresses), bool)
        for start, end in self.extents:
            is_inside |= (addresses >= start) & (addresses + size <= end)
        assert is_inside.all(), "out of bounds"
        self.trips[program] = self.trips.get(program, 0) + 1
        accesses.append((addresses, np.full(len(addresses), hash(program))))

    def end(self):
        if not self.stores:
            return
        written, writers = map(np.concatenate, zip(*self.stores, strict=True))
        order = np.argsort(written)
        written, writers = written[order], writers[order]
        assert (np.diff(written) != 0).all(), "a race: written twice"
        read, readers = map(np.concatenate, zip(*self.loads, strict=True))
        if len(written):
            at = np.searchsorted(written, read).clip(max=len(written) - 1)
            assert not ((written[at] == read) & (writers[at] != readers)).any(), "a race"


watch = Watch()


def install():
    import torch
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from keras_sparse_opt.gpu import emit, lanes
    from keras_sparse_opt.runtime.backend import current_backend
    from keras_sparse_opt_torch.engines.gpu import launch

    def in_numpy(function):
        def call(*values):
            result = function(*(value.handle.data for value in values))
            return tl.tensor(TensorHandle(result, values[0].handle.dtype), values[0].type)

        return call

    functions = {"pow": np.power, "exp": np.exp, "log": np.log}
    lanes.libdevice = types.SimpleNamespace(**{n: in_numpy(f) for n, f in functions.items()})
    gpu, _, *others = current_backend().engines
    gpu.device_type, current_backend().engines = "cpu", [gpu, *others]
    current_backend().storage.number = lambda scalar: scalar  # as on a card

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    add, upload, call = launch._Tasks.add, launch._Tasks.upload, emit.Launcher.__call__
    patch, patched = interpreter._patch_lang, set()

    def watched_load(builder, pointers, mask, *rest):
        watch.note(watch.loads, builder.grid_idx, pointers, mask)
        return load(builder, pointers, mask, *rest)

    def watched_store(builder, pointers, value, mask, *rest):
        watch.note(watch.stores, builder.grid_idx, pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    def typed(builder, left, right, function, binary=InterpreterBuilder.binary_op):
        """The interpreter gives a comparison its operands' type, and so broadcasts it wrongly."""
        result = binary(builder, left, right, function)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def watched_add(tasks, update, arrays):
        add(tasks, update, arrays)
        tasks.held += arrays

    def watched_upload(tasks, into=None):
        watch.tensors = tasks.held
        return upload(tasks, into)

    def patch_once(function):
        """The interpreter patches the whole language anew at each call inside a kernel."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def watched_call(launcher, programs, *arguments, **options):
        tensors = [*watch.tensors, *(a for a in arguments if isinstance(a, torch.Tensor))]
        watch.extents = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors]
        watch.begin()
        patched.clear()
        with np.errstate(all="ignore"):  # lanes that are masked out divide by zero
            call(launcher, programs, *arguments, **options)
        watch.end()

    InterpreterBuilder.binary_op = typed
    InterpreterBuilder.create_masked_load = watched_load
    InterpreterBuilder.create_masked_store = watched_store
    launch._Tasks.add, launch._Tasks.upload = watched_add, watched_upload
    emit.Launcher.__call__, interpreter._patch_lang = watched_call, patch_once
