"""Crashes, full disks, damaged files and mistakes. None of it differs between backends."""

import errno
import json
import os
import resource
import shutil
import warnings
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from runs import SIZE, X, assert_state, files_in, is_whole, model_of, state_of, train

import keras_sparse_opt as kso
from helpers import finish, start_python
from keras_sparse_opt.checkpoints import files
from keras_sparse_opt.checkpoints.directory import checksum_of
from twins import adamw

pytestmark = pytest.mark.only("torch")


def adagrad(**options):
    return model_of(kso.Adagrad(0.1), **options)


@pytest.fixture
def saved(tmp_path):
    """A writer with a chain of three, and the state at each step."""
    checkpoints, states = kso.Checkpoints(run := adagrad(), tmp_path), {}
    for step in range(3):
        train(run, step)
        states[checkpoints.save()] = state_of(run)
    return checkpoints, states


def restored(directory):
    step = kso.Checkpoints(model := adagrad(seed=5), directory).restore()
    return step, model


def flip(path, share):
    data = bytearray(path.read_bytes())
    data[int(share * len(data))] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "flip": flip,
    "truncate": lambda path, share: os.truncate(path, int(share * path.stat().st_size)),
    "remove": lambda path, share: path.unlink(),
}


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_gives_an_earlier_state_or_an_untouched_model(kind, place, saved, tmp_path, recwarn):
    path, model = files_in(tmp_path)[place], adagrad(seed=5)
    warnings.simplefilter("always")
    data, _ = path.read_bytes(), train(model, 9)
    for share in (0, *np.random.default_rng(place).random(4), 0.99999):
        path.write_bytes(data), DAMAGE[kind](path, share), recwarn.clear()
        before, checkpoints = state_of(model), kso.Checkpoints(model, tmp_path)
        if place:
            assert checkpoints.restore() == place
            said = " ".join(str(each.message) for each in recwarn)
            assert ("step 3 is damaged" in said) == ((kind, place) != ("remove", 2))
        else:
            with pytest.raises(ValueError, match=r"step 3 is damaged.*step 2 is damaged"):
                checkpoints.restore()
        assert_state(model, saved[1][place] if place else before)


def test_a_writer_builds_on_no_file_that_was_touched(saved, tmp_path):
    flip(files_in(tmp_path)[0], 0.5)
    train(saved[0].model, 3), saved[0].save()
    assert is_whole(files_in(tmp_path)[-1])
    assert_state(restored(tmp_path)[1], state_of(saved[0].model))


def test_a_file_of_another_run_is_no_parent(saved, tmp_path):
    other = kso.Checkpoints(adagrad(seed=3), tmp_path / "other")
    train(other.model, 7), other.save(), files_in(tmp_path)[0].unlink()
    shutil.copy(files_in(tmp_path / "other")[0], tmp_path)
    with pytest.warns(UserWarning, match="which is gone"):
        assert restored(tmp_path)[0] == 1


@pytest.mark.parametrize("is_base", [False, True])
def test_a_full_disk_loses_nothing(is_base, saved, tmp_path):
    (checkpoints, states), limits = saved, resource.getrlimit(resource.RLIMIT_FSIZE)
    run, before = checkpoints.model, sorted(tmp_path.iterdir())
    if is_base:
        run.set_weights([each + 1 for each in run.get_weights()])
    for room in (0, 1000, 5000, 200_000 if is_base else 9000):
        train(run, 3 + room % 7)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                checkpoints.save()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sorted(tmp_path.iterdir()) == before
    assert_state(restored(tmp_path)[1], states[3])
    assert checkpoints.save() == 7 and is_whole(files_in(tmp_path)[-1]) == is_base
    assert_state(restored(tmp_path)[1], state_of(run))


@pytest.mark.heavy
def test_killed_at_random_points_of_a_save(tmp_path):
    script = """if True:
        import os, random, signal, sys, time, warnings
        import numpy as np, keras_sparse_opt as kso
        from runs import model_of, state_of

        def step(model, number):
            rows = kso.RowGradient(np.arange(300) * 19 + number % 19, np.ones((300, 8), "float32"))
            model.optimizer.apply([rows, np.ones((8, 1), "float32"), np.ones(1, "float32")])

        warnings.simplefilter("error", UserWarning)
        random.seed(0)
        run, twin, count, partial = model_of(kso.Adagrad(0.1)), model_of(kso.Adagrad(0.1)), 1, 0
        twin.optimizer.build(twin.weights), step(twin, 0)
        kso.Checkpoints(twin, sys.argv[1]).save()
        for turn in range(30):
            read, write = os.pipe()
            if not (child := os.fork()):
                checkpoints = kso.Checkpoints(run, sys.argv[1], keep=1)
                for number in range(checkpoints.restore(), 10**6):
                    step(run, number), os.write(write, b"."), checkpoints.save()
            os.close(write)
            for _ in range(1 + turn % 2):  # every other child finishes a save, however slow
                os.read(read, 1)
            time.sleep(random.random() * 0.1)
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            partial += os.path.exists(sys.argv[1] + "/kso-partial")
            latest = kso.Checkpoints(run, sys.argv[1]).restore()
            assert latest >= count
            for number in range(count, count := latest):
                step(twin, number)
            assert all((a == b).all() for a, b in zip(state_of(run), state_of(twin)))
        assert partial > 3 and count > 15, (partial, count)
    """
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{script}"
    finish(start_python("-c", script, tmp_path, OMP_NUM_THREADS="1"))


def test_a_server_goes_on_when_its_files_are_removed_under_it(saved, tmp_path, monkeypatch):
    checkpoints, real = saved[0], kso.checkpoints.manager.Chain

    def overtaken(*given):
        monkeypatch.undo()
        checkpoints.model.set_weights([each + 1 for each in checkpoints.model.get_weights()])
        checkpoints.keep = 1
        checkpoints.save()
        return real(*given)

    monkeypatch.setattr(kso.checkpoints.manager, "Chain", overtaken)
    assert_state(restored(tmp_path)[1], state_of(checkpoints.model))


@pytest.mark.parametrize("reads", [0, 3, 5])
@pytest.mark.parametrize("step", [None, 3])
def test_and_when_that_fails_its_reads_as_over_nfs(reads, step, saved, tmp_path, monkeypatch):
    """The writer removes the chain at one of the server's reads, which all fail from then on."""
    writer, values, count = saved[0], files.File.values, iter(range(10**6))

    class Remote:
        def __init__(self, file, name):
            self.file, self.dataset = file, values(file, name)

        def __getitem__(self, rows):
            if next(count) == reads:
                writer.model.set_weights([each + 1 for each in writer.model.get_weights()])
                writer.keep = 1
                train(writer.model, 3), writer.save()
            if not (tmp_path / str(self.file.name)).exists():
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return self.dataset[rows]

    monkeypatch.setattr(files.File, "values", lambda *given: Remote(*given))
    reader = kso.Checkpoints(server := adagrad(seed=5), tmp_path)
    if step is None:
        assert reader.restore() == 4
    else:
        server.optimizer.build(server.weights)
        before = state_of(server)
        with pytest.raises(ValueError, match="step 4" if reads else r"\[4\].*step=3"):
            reader.restore(step)
        if not reads:  # it had yet to write
            return assert_state(server, before)
    assert_state(server, state_of(writer.model))


def test_a_copied_file_outlasts_any_change_to_the_original(saved, tmp_path):
    directory = saved[0]._directory
    file = files.File(directory, directory.names()[1], is_copied=True)
    os.truncate(files_in(tmp_path)[0], 0)
    np.testing.assert_array_equal(file.values("weights/0")[()], saved[1][1][0])


def test_a_second_writer_is_refused(saved, tmp_path):
    first, second = saved[0], kso.Checkpoints(adagrad(), tmp_path)
    with pytest.raises(RuntimeError, match=r"one writer.*still open"):
        second.save()
    second.restore(), second.save()  # in one process, it may take the run over
    with pytest.raises(RuntimeError, match="still open"):
        first.save()
    second.close()
    with pytest.raises(RuntimeError, match="a save by another"):
        first.save()
    assert len(files_in(tmp_path)) == 4
    kso.Checkpoints(adagrad(), tmp_path).save(), kso.Checkpoints(adagrad(), tmp_path).save()


@pytest.mark.heavy
def test_so_is_one_in_another_process(saved, tmp_path):
    script = f"""if True:
        import sys, pytest, keras_sparse_opt as kso
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from runs import model_of
        checkpoints = kso.Checkpoints(model_of(kso.Adagrad()), sys.argv[1])
        assert checkpoints.restore() == 3
        pytest.raises(RuntimeError, checkpoints.save).match("one writer")
    """
    finish(start_python("-c", script, tmp_path))


def frozen_head():
    model = model_of()
    model.layers[-1].trainable = False
    model.compile(kso.Adagrad(), "mse")
    return model


OTHERS = {
    r"\(6002, 8\)\. Received: .*\(6001, 8\)": lambda: adagrad(size=SIZE + 1),
    "Expected: 1 weights. Received: 3": lambda: keras.Sequential(adagrad().layers[:1]),
    "the features": lambda: model_of(size=2 * SIZE, pooled="stacked"),
    r"\['LazyAdam'\]. Received: that of \['Adagrad'\]": lambda: model_of(kso.LazyAdam()),
    "keras.optimizers.Adagrad": lambda: model_of("adagrad"),
    "no 'last_charged' of shape": lambda: model_of(kso.Adagrad(table_l2=0.1)),
    "Nothing here takes the file's 'accumulator'": frozen_head,
}


@pytest.mark.parametrize("message", OTHERS)
def test_another_model_is_refused_and_left_as_it_was(message, saved, tmp_path):
    if (model := OTHERS[message]()).name != "bags":
        model(X)
    if "features" in message:
        layer = kso.layers.EmbeddingCollection([SIZE - 1, 1], 8)
        model = keras.Sequential([keras.Input((2,), dtype="int32"), layer, keras.layers.Dense(1)])
    before = model.get_weights()
    with pytest.raises(ValueError, match=f"another model.*{message}"):
        kso.Checkpoints(model, tmp_path).restore()
    np.testing.assert_equal(model.get_weights(), before)


def tables(*names, wrap=lambda layer, name: layer):
    ids, made = keras.Input((), dtype="int32"), []
    for name in names:
        made.append(wrap(keras.layers.Embedding(3, 2, name=name), name))
    return keras.Model(ids, keras.layers.Dense(1)(keras.layers.concatenate([t(ids) for t in made])))


def towers(*names):
    def tower(layer, name):
        return keras.Sequential(
            [keras.Input((), dtype="int32"), keras.layers.Embedding(3, 2)], name=name
        )

    return tables(*names, wrap=tower)


@pytest.mark.parametrize("make", [tables, towers])
@pytest.mark.parametrize("names", [("user", "item"), ("table_1", "table_2")])
def test_tables_in_another_order_are_refused(make, names, tmp_path):
    kso.Checkpoints(model := make(*names), tmp_path).save()
    with pytest.raises(ValueError, match=f"Expected: '{names[1]}/.*Received: '{names[0]}/"):
        kso.Checkpoints(make(*names[::-1]), tmp_path).restore()
    for same in (make(*names), make("renamed", names[1]), make(None, None)):
        kso.Checkpoints(same, tmp_path).restore()
        np.testing.assert_equal(same.get_weights(), model.get_weights())


def test_another_models_run_is_not_written_over(saved, tmp_path):
    saved[0].close()
    with pytest.raises(ValueError, match="Use another directory"):
        kso.Checkpoints(adagrad(size=9), tmp_path, keep=1).save()
    assert saved[0].save() == 3


def rewrite(path, change):
    """As another writer might have made it, with a checksum that fits."""
    with h5py.File(path, "r+") as file:
        manifest = json.loads(file["manifest"][()].tobytes())
        change(manifest), file.__delitem__("manifest")
        file["manifest"] = np.frombuffer(json.dumps(manifest).encode(), "u1")
    with path.open("rb") as file:
        path.rename(path.with_name(f"{path.name[:-19]}{checksum_of(file)}.h5"))


def test_a_later_format_is_refused(saved, tmp_path):
    saved[0].close(), rewrite(files_in(tmp_path)[-1], lambda fields: fields.update(format=3))
    for method in (kso.Checkpoints.restore, kso.Checkpoints.save):
        with pytest.raises(ValueError, match=r"in format 3\. Upgrade"):
            method(kso.Checkpoints(adagrad(), tmp_path))


def test_a_saved_catch_up_stays_inside_its_arrays(tmp_path):
    def change(manifest):
        next(node for node in manifest["pending"][0]["nodes"] if node[0] == "load")[4] = 9

    train(run := model_of(adamw(), True), 0), kso.Checkpoints(run, tmp_path).save()
    rewrite(files_in(tmp_path)[0], change)
    with pytest.raises(ValueError, match="reads outside"):
        kso.Checkpoints(model_of(), tmp_path).restore()


def test_a_file_holds_numbers_and_json_alone(saved, tmp_path):
    for path in files_in(tmp_path):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            arrays = [file[name] for name in names if isinstance(file[name], h5py.Dataset)]
            assert len(arrays) > 8 and {array.dtype.kind for array in arrays} <= set("fiu")
            assert json.loads(file["manifest"][()].tobytes())["format"] == 2


def unbuilt():
    model = keras.Sequential([keras.layers.Dense(1)])
    return kso.Checkpoints(model, "run").save()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kso.Checkpoints(kso.Adagrad(), "run"), "keras.Model"),
        (lambda: kso.Checkpoints(adagrad(), "gs://bucket/run"), "mounted"),
        (lambda: kso.Checkpoints(adagrad(), Path("gs://bucket") / "run"), "mounted"),
        (lambda: kso.callbacks.Checkpoint(Path("s3://"), 5), "mounted"),
        (lambda: kso.callbacks.Checkpoint("run", 5, run=3), "`run` must be a string"),
        (lambda: kso.Checkpoints(adagrad(), "run").save("day"), "must be a dict"),
        (lambda: kso.Checkpoints(adagrad(), "run").save({"day": Path()}), "only numbers"),
        (lambda: kso.Checkpoints(adagrad(), "run").save({1: 2}), "keys are strings"),
        (lambda: kso.Checkpoints(adagrad(), "run").save({"a": "a" * 2**16}), "65,536 bytes"),
        (lambda: kso.Checkpoints(adagrad(), "run", keep=0), "keep"),
        (lambda: kso.Checkpoints(adagrad(), "run").restore(2), "step=2"),
        (lambda: kso.callbacks.Checkpoint("run", "epoch"), "every"),
        (lambda: kso.callbacks.Checkpoint(None, 5), "directory"),
        (unbuilt, "keras.Input"),
    ],
)
def test_bad_input(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        call()
    assert list(tmp_path.iterdir()) == []
