"""Tune eight optimizers on the study-hours data, print their ranking and write the figures.

With --benchmark, set an optimizer of your own against tuned baselines on the suite instead.
"""

import argparse
import itertools
import pathlib
import pkgutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from jaxsgd import benchmark, gallery, plot


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxsgd", description=__doc__)
    parser.add_argument(
        "--output",
        default="jaxsgd-figures",
        metavar="FOLDER",
        help="where to write the figures (default: %(default)s)",
    )
    parser.add_argument(
        "--benchmark",
        nargs="+",
        metavar="FACTORY",
        help="the name to import a factory by, such as optax.lion or my_module:my_optimizer",
    )
    parser.add_argument("--problems", nargs="+", help="the problems of the suite to benchmark on")
    options = parser.parse_args(arguments)
    try:
        factories = {name: pkgutil.resolve_name(name) for name in options.benchmark or ()}
    except (ImportError, AttributeError, ValueError) as error:
        parser.error(f"cannot import the factory: {error}. Name it as module:function.")
    if options.problems and not factories:
        parser.error("--problems is for --benchmark.")
    folder = pathlib.Path(options.output).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        parser.error(f"cannot write to {folder} ({error.strerror}). Give --output another folder.")

    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    if factories:
        print(found := benchmark(factories, problems=options.problems))
        (folder / "table.tex").write_text(found.to_latex(), encoding="utf-8")
        _write(folder, [("profile", plot.profile(found)), ("scores", plot.comparison(found)[0])])
        return
    print(
        f"Tuning {len(gallery.METHODS)} optimizers on the complex study-hours set: "
        f"{len(gallery.RATES)} learning rates x {gallery.SEEDS} seeds x {gallery.EPOCHS} epochs.\n"
        f"A step of GD sees every row; a step of the others sees {gallery.BATCH_SIZE}.\n",
        flush=True,
    )
    result = gallery.tune()
    print(result.compare(gallery.METRIC))
    sets = map(gallery.tutorial_figures, ("simple", "complex"))
    _write(folder, itertools.chain(gallery.tuned_figures(result), *sets))


def _write(folder: pathlib.Path, figures: Iterable[tuple[str, Any]]) -> None:
    import matplotlib.pyplot as plt

    print(f"\nWriting figures to {folder}:", flush=True)
    for name, ax in figures:
        figure: Any = ax.figure
        figure.savefig(folder / f"{name}.png", dpi=120)
        plt.close(figure)
        print(f"  {name}.png", flush=True)


if __name__ == "__main__":
    main()
