import os
import subprocess
import sys

import pytest
from PIL import Image

from jaxsgd import gallery
from jaxsgd.__main__ import main


def test_the_command_ranks_eight_methods_and_writes_the_gallery_with_no_display(tmp_path):
    environment = os.environ | {"MPLBACKEND": "tkagg", "DISPLAY": ""}
    environment["PYTHONPATH"] = os.path.dirname(os.path.dirname(gallery.__file__))
    command = [sys.executable, "-W", "error", "-m", "jaxsgd"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    rows = [line.split() for line in done.stdout.splitlines() if "learning_rate=" in line]
    assert sorted(row[0] for row in rows) == sorted(gallery.METHODS)
    losses = [float(row[1]) for row in rows]
    assert losses == sorted(losses)
    assert 0.2399 <= losses[0] < losses[-1] < 0.245  # The optimum is 0.239916.
    assert "edge of its range" not in done.stdout

    figures = ("1-data", "2-losses", "3-surface", "4-stability", "5-fit")
    names = {f"{name}-{figure}" for name in ("simple", "complex") for figure in figures}
    names |= {"tuned-curves", "tuned-learning-rates", "tuned-comparison"}
    files = list((tmp_path / "jaxsgd-figures").iterdir())
    assert {file.stem for file in files} == names
    for file in files:
        with Image.open(file) as image:
            assert image.convert("L").getextrema() == (0, 255)


def test_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert "--output FOLDER" in capsys.readouterr().out


def test_a_folder_that_cannot_be_written_is_refused_before_any_training(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["--output", str(tmp_path / "file" / "figures")])
    printed = capsys.readouterr()
    assert f"cannot write to {tmp_path / 'file' / 'figures'}" in printed.err
    assert not printed.out
