"""Run the Python blocks of each page, and check that the how-tos do what they say."""

import pathlib
import re
import struct
import sys
import textwrap
import types

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsgd as sg

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ["README.md", *sorted(x.relative_to(ROOT).as_posix() for x in ROOT.glob("docs/**/*.md"))]
SHORT = [
    "compare-optimizers",
    "flax-linen",
    "batch-size",
    "muon-and-schedule-free",
    "hypergradient",
    "tensorboard",
    "killed-run",
    "fine-tune",
    "cooldowns",
    "transfer",
    "double-descent",
    "grokking",
    "several-problems",
    "other-methods",
    "cross-validation",
]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each block, after enough blank lines that a traceback points into the page."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        yield "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])


def check_model(page):
    problem, run, key = page.problem, page.run, jax.random.key(0)
    rows, labels = val = problem.eval_data["val"]

    @jax.jit
    def accuracy(state, batch, key):
        return problem.metrics(run.params, state, batch, key)["accuracy"]

    # In inference mode a row's prediction depends on neither the key nor the other rows.
    keys = jax.random.split(key, len(rows))
    alone = jax.vmap(accuracy, (None, 0, 0))(run.state, (rows[:, None], labels[:, None]), keys)
    assert_allclose(alone.mean(), run.history["val_accuracy"][-1], atol=1e-6)
    assert alone.mean() > 0.85

    # The running statistics were carried, and evaluation uses them.
    assert accuracy(jax.jit(problem.initialize)(key)[1], val, key) != accuracy(run.state, val, key)

    # With fixed parameters and rows, only a new dropout mask can change the loss.
    frozen = sg.train(problem, sg.sgd(0.0), steps=4, record_every=1)
    assert np.abs(np.diff(frozen.history["train_loss"][1:])).min() > 1e-4

    swept = page.result.history.sel(config=1, seed=0)
    assert_allclose(swept["train_loss"], run.history["train_loss"], rtol=1e-2)


def check_comparison(page):
    comparison = page.result.compare("val_loss", report="val_accuracy")
    assert len(comparison.entries) == 3
    for entry in comparison.entries:
        assert entry.score.mean > 0.93
        assert not entry.edges


def check_hypergradient(page):
    (below, _), (_, slope), (above, _) = (
        page.val_loss(np.float32(x), page.problem) for x in (-2.01, -2, -1.99)
    )
    assert_allclose(slope, (above - below) / 0.02, rtol=1e-2)


def check_optuna(page):
    assert len(page.study.trials) == 32
    last = page.study.trials[-1]
    problem = page.problem.bind(l2=last.params["l2"])
    optimizer = sg.adam(last.params["learning_rate"])
    runs = [sg.train(problem, optimizer, epochs=5, batch_size=64, seed=seed) for seed in (0, 1)]
    assert_allclose(last.value, np.mean([run.history["val_loss"][-1] for run in runs]), rtol=1e-2)


def check_readme(page):
    assert len(next(blocks("README.md")).strip().splitlines()) <= 10
    plan = sg.plan(
        page.problem, sg.grid(sg.adam, learning_rate=[0.01, 0.1]), seeds=8, epochs=20, batch_size=32
    )
    assert plan.engine == "lanes", plan
    compared = page.result.compare("val_loss", report="val_accuracy")
    assert len(compared.entries) == 3
    assert min(entry.score.mean for entry in compared.entries) >= 0.96


def check_tensorboard(page):
    from tensorboardX.proto.event_pb2 import Event

    (path,), logged = pathlib.Path("logs").iterdir(), {}
    data = path.read_bytes()
    while data:  # Each event has its length and a checksum before it, and a checksum after.
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        for value in event.summary.value:
            logged.setdefault(value.tag, []).append((event.step, value.simple_value))
    for name, history in {
        "train": page.run.history,
        "config_1_seed_0": page.result.history.sel(config=1, seed=0),
    }.items():
        assert_allclose(logged[f"val_loss/{name}"], np.c_[history["step"], history["val_loss"]])


CHECKS = {
    "README.md": check_readme,
    "docs/how-to/compare-optimizers.md": check_comparison,
    "docs/how-to/equinox.md": check_model,
    "docs/how-to/flax-linen.md": check_model,
    "docs/how-to/flax-nnx.md": check_model,
    "docs/how-to/hypergradient.md": check_hypergradient,
    "docs/how-to/muon-and-schedule-free.md": check_comparison,
    "docs/how-to/optuna.md": check_optuna,
    "docs/how-to/tensorboard.md": check_tensorboard,
}


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """A module to run a page in, such that the page leaves nothing behind."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    config = dict(jax.config.values)
    with plt.rc_context():
        yield module
    plt.close("all")
    for name, value in config.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


@pytest.mark.parametrize("page", PAGES)
def test_page(page, namespace):
    if page == "docs/how-to/flax-nnx.md" and jax.__version_info__ >= (0, 12):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    for block in blocks(page):
        exec(compile(block, ROOT / page, "exec"), vars(namespace))
    if page in CHECKS:
        CHECKS[page](namespace)


def test_every_how_to_is_checked():
    assert CHECKS.keys() <= set(PAGES)
    for page in set(PAGES) - CHECKS.keys():
        if page.startswith("docs/how-to/"):
            assert re.search(r"^assert ", "".join(blocks(page)), re.MULTILINE), page


@pytest.mark.parametrize("name", SHORT)
def test_example_is_at_most_25_lines_without_its_model(name):
    code = [x for x in blocks(f"docs/how-to/{name}.md") if not x.lstrip().startswith("# The model")]
    lines = [line for block in code for line in block.strip().splitlines()]
    assert 0 < len(lines) <= 25
    assert max(map(len, lines)) <= 100
