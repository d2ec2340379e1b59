"""How far does each architecture's gradient reach before any training?

`python experiments/untrained_reach.py` takes about 10 seconds on 2 cores.
"""

import argparse

import keras

import keras_gates as kg

MODELS = ["rnn", "rnn-sigmoid", "irnn", "lstm", "lstm-chrono", "gru", "lmu"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=300)
    parser.add_argument("--figure", default="untrained_reach.png")
    arguments = parser.parse_args()

    task = kg.load_task("adding", length=arguments.length)
    x, _ = task.sample()
    reaches = {}
    for name in MODELS:
        keras.utils.set_random_seed(0)
        reach = reaches[name] = kg.measure_reach(kg.build_model(name, task.codec.shape, 64), x)
        print(f"{name:12} {reach.regime:10} {'≥' * reach.censored}{reach.steps}")
    kg.plot_reach(reaches, title="Reach before training").savefig(arguments.figure)


if __name__ == "__main__":
    main()
