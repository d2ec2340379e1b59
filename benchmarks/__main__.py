"""Run the benchmarks and print them as Markdown."""

import argparse

from benchmarks import costs, speed

SECTIONS = {
    section.__name__: section
    for section in (
        *(speed.design, speed.fit, speed.loop, speed.eager, speed.predict, speed.stream),
        *(speed.backends, costs.rate, costs.hooks, costs.cells, costs.memory, costs.scale),
        *(costs.measuring, costs.pipeline),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--seed", type=int, default=2027, help="draws the shapes; tune on others")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments.seed)
