"""Trains one recommender twice on MovieLens, with Keras's Adagrad and with ours."""

import keras
import movielens

import keras_sparse_opt as kso

ROWS, EPOCHS = 1_000_000, 3


def main() -> None:
    data = movielens.load(ROWS)
    print(f"Backend {keras.backend.backend()}: {len(data.y):,} MovieLens ratings (GroupLens).")
    print(f"Their features and crosses are hashed into a table of {ROWS:,} rows.")
    results = {}
    for name, library in (("keras.optimizers.Adagrad", keras.optimizers), ("kso.Adagrad", kso)):
        print(f"\n{name}")
        model, clock = movielens.recommender(ROWS), movielens.StepClock()
        model.compile(library.Adagrad(0.02, initial_accumulator_value=1e-5), "mse")
        model.fit(data.x, data.y, 1024, EPOCHS, shuffle=False, callbacks=[clock])
        results[name] = clock.milliseconds, data.rmse(model)
    print()
    model.optimizer.summary()

    print(f"\n{'':26}{'ms a step':>10}{'held-out RMSE':>16}")
    print(f"{'predict the mean':26}{'':>10}{data.baseline:>16.4f}")
    for name, (milliseconds, rmse) in results.items():
        print(f"{name:26}{milliseconds:>10.1f}{rmse:>16.4f}")
    (stock, _), (ours, _) = results.values()
    print(f"\nOn this run a step was {stock / ours:.1f} times as fast.")
    print("Keras's time depends much on the machine and its allocator: see docs/benchmarks.md.")
    if keras.backend.backend() == "tensorflow":
        print("The errors differ because here Keras squares each repeat of an id separately.")


if __name__ == "__main__":
    main()
