"""Tune eight optimizers on the study-hours data, print their ranking and write the figures."""

import argparse
import itertools
import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any

from jaxsgd import gallery


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxsgd", description=__doc__)
    parser.add_argument(
        "--output",
        default="jaxsgd-figures",
        metavar="FOLDER",
        help="where to write the figures (default: %(default)s)",
    )
    folder = pathlib.Path(parser.parse_args(arguments).output).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        parser.error(f"cannot write to {folder} ({error.strerror}). Give --output another folder.")

    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    print(
        f"Tuning {len(gallery.METHODS)} optimizers on the complex study-hours set: "
        f"{len(gallery.RATES)} learning rates x {gallery.SEEDS} seeds x {gallery.EPOCHS} epochs.\n"
        f"A step of GD sees every row; a step of the others sees {gallery.BATCH_SIZE}.\n",
        flush=True,
    )
    result = gallery.tune()
    print(f"{result.compare(gallery.METRIC)}\n\nWriting figures to {folder}:", flush=True)
    sets = map(gallery.tutorial_figures, ("simple", "complex"))
    for name, ax in itertools.chain(gallery.tuned_figures(result), *sets):
        figure: Any = ax.figure
        figure.savefig(folder / f"{name}.png", dpi=120)
        plt.close(figure)
        print(f"  {name}.png", flush=True)


if __name__ == "__main__":
    main()
