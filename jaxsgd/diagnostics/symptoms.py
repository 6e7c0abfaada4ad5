"""The checks behind `health`. Each reads the records of one run, and names one symptom."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsgd.diagnostics.series import jitter, running_median

VANISHING = 1e-8
EXPLODING = 100.0
_FLAT = 0.02  # A change of the loss, relative to its size, that counts as none.
_FEW = 8  # Records that a judgement of the curve's shape needs.
_NO_NORMS = "grad_norm was not recorded. Add probes=[jaxsgd.probes.grad_norm]."


class Evidence(NamedTuple):
    """What was seen, and the first record that shows it."""

    text: str
    step: int


class Unjudged(str):
    """Why a check could not decide."""


Verdict = Evidence | Unjudged | None


class Curves:
    """The scalar records of one run.

    Attributes:
        examples: A lower bound on the rows that each `train_loss` is the mean of.
        exact: The names of the evaluation losses, which have no sampling noise.
    """

    def __init__(self, history: dict[str, np.ndarray], diverged: bool, batch_size: int) -> None:
        self.history, self.diverged = history, diverged
        self.steps, self.loss = history["step"], history["train_loss"]
        self.examples = batch_size * (self.steps[1] if len(self.steps) > 1 else 1)
        self.exact = [name for name in history if name.endswith("_loss") and name != "train_loss"]

    @functools.cached_property
    def progressed(self) -> bool:
        """Whether any loss ends clearly below where it began."""
        curves = [self.history[name] for name in ("train_loss", *self.exact)]
        return any(_late(x) < _start(x) - _FLAT * abs(_start(x)) for x in curves)


def nan(run: Curves) -> Verdict:
    broken = {name: ~np.isfinite(run.history[name]) for name in ("train_loss", *run.exact)}
    if "grad_norm" in run.history:  # Loss scaling skips a step that overflows, and goes on.
        lost = np.logical_and.accumulate(~np.isfinite(run.history["grad_norm"][::-1]))[::-1]
        broken["grad_norm"] = lost & run.diverged
    firsts = {name: int(where.argmax()) for name, where in broken.items() if where.any()}
    if not firsts:
        return None
    name, index = min(firsts.items(), key=lambda item: item[1])
    before = f"it was finite at step {run.steps[index - 1]}" if index else "no update had been made"
    text = f"{name} is {run.history[name][index]} at step {run.steps[index]}; {before}"
    return Evidence(text, run.steps[index])


def divergence(run: Curves) -> Verdict:
    """A small rise may be the noise of the first batch, so a doubling dates the onset."""
    late = run.loss[len(run.loss) // 2 :]
    is_rising = len(late) >= _FEW and (late[1:] > late[:-1]).all()
    if not (run.diverged or (is_rising and late[-1] > 10 * abs(run.loss[0]) > 0)):
        return None
    for name in ("train_loss", *run.exact):
        known = np.isfinite(run.history[name])
        values, steps = run.history[name][known], run.steps[known]
        if len(values) > 1 and values[-1] > 10 * abs(values[0]):
            onset = np.flatnonzero(values <= 2 * abs(values[0]))[-1] + 1
            text = f"{name} rose from {values[0]:.3g} to {values[-1]:.3g}"
            return Evidence(text, steps[onset])
    if isinstance(lost := nan(run), Evidence):
        return Evidence("the run stopped being finite with no long rise before it", lost.step)
    text = "the final parameters, state or loss blew up, though no recorded loss shows it"
    return Evidence(text, run.steps[-1])


def exploding_gradients(run: Curves) -> Verdict:
    """A large norm is no fault while it is not growing and the loss falls: units may be large."""
    if "grad_norm" not in run.history:
        return Unjudged(_NO_NORMS)
    norms = run.history["grad_norm"]
    known = norms[~np.isnan(norms)]
    if not len(known) or (late := _late(known)) <= EXPLODING:
        return None
    early = known[: _tenth(known)].max()
    if run.progressed and not run.diverged and late < 10 * early:
        return None
    text = f"grad_norm went from {known[0]:.3g} to {late:.3g}, above {EXPLODING:g}"
    return Evidence(text, run.steps[(norms > EXPLODING).argmax()])


def vanishing_gradients(run: Curves) -> Verdict:
    """A small norm after the loss has fallen is convergence, unless a leaf never had more."""
    if "grad_norm" not in run.history:
        return Unjudged(_NO_NORMS)
    norms = run.history["grad_norm"]
    if not run.progressed and _late(norms) < VANISHING:
        text = f"grad_norm is {_late(norms):.3g}, below {VANISHING:g}, and the loss has not fallen"
        return Evidence(text, run.steps[(norms < VANISHING).argmax()])
    floor = min(VANISHING, 1e-4 * norms.max())  # A loss in tiny units starves no leaf.
    starved = {
        name.removeprefix("grad_norm."): values.max()
        for name, values in run.history.items()
        if name.startswith("grad_norm.") and values.max() < floor
    }
    if not starved:
        return None
    leaves = ", ".join(list(starved)[:4]) + (", ..." if len(starved) > 4 else "")
    text = f"the gradient norm of {leaves} never exceeds {max(starved.values()):.3g}"
    return Evidence(text, run.steps[0])


def _of_curve(check: Callable[[Curves], Verdict]) -> Callable[[Curves], Verdict]:
    """Run `check` only on a curve that has a shape."""

    @functools.wraps(check)
    def guarded(run: Curves) -> Verdict:
        if run.diverged or nan(run):
            return Unjudged("the run blew up.")
        if len(run.steps) < _FEW:
            return Unjudged(f"{len(run.steps)} records are fewer than {_FEW}. Lower record_every.")
        return check(run)

    return guarded


@_of_curve
def flat_loss(run: Curves) -> Verdict:
    first, curve = run.loss[0], run.loss[1:]
    level, part = curve.mean(), max(1, len(curve) // 4)
    room = _FLAT * abs(level)
    error = 2 * jitter(curve) * np.sqrt(2 / part)
    change = max(abs(curve[:part].mean() - curve[-part:].mean()), curve[0] - level - 3 * error)
    exact = [run.history[name] for name in run.exact]
    if change > room + error or any(np.ptp(x) > _FLAT * abs(x[0]) for x in exact):
        return None
    # The loss at step 0 is that of one batch, so it may differ from the level by chance.
    if not exact and (change + error > room or abs(first - level) > 5 * room):
        return Unjudged(
            "train_loss shows no trend after the first record, and batch losses cannot tell a "
            "stuck run from one that converged early. Add eval_data."
        )
    if (norms := run.history.get("grad_norm")) is not None and norms[0] > 1e3 * _late(norms):
        return None  # It converged, on a loss with a large constant term.
    name = run.exact[0] if exact else "train_loss"
    values = run.history[name]
    text = f"{name} went from {values[0]:.4g} to {_late(values):.4g} in {run.steps[-1]} steps"
    return Evidence(text, run.steps[0])


@_of_curve
def oscillation(run: Curves) -> Verdict:
    """Swings in the second half that rival the run's progress, and are not the batches' noise."""
    verdict: Verdict = None
    for name in run.exact or ["train_loss"]:
        values = run.history[name]
        tail = values[len(values) // 2 :]
        jumps, level = np.diff(tail), np.median(tail)
        swing, turns = np.median(np.abs(jumps)), np.mean(jumps[1:] * jumps[:-1] < 0)
        if turns < 0.4 or swing <= max(0.05 * abs(level), 0.2 * (_start(values) - level)):
            continue
        regular = turns > 0.95 and len(tail) >= 20
        if run.exact or regular or swing > 5 * abs(level) / np.sqrt(run.examples):
            text = (
                f"{name} jumps by {swing:.3g} between records around a level of {level:.3g}, and "
                f"turns at {turns:.0%} of them; it began at {values[0]:.3g}"
            )
            return Evidence(text, run.steps[len(values) // 2])
        verdict = Unjudged("train_loss swings no more than small batches could. Add eval_data.")
    return verdict


@_of_curve
def overfitting(run: Curves) -> Verdict:
    if not run.exact:
        return Unjudged('no evaluation loss was recorded. Add eval_data={"val": ...}.')
    window = _tenth(run.loss) | 1
    train = running_median(run.loss, window)
    for name in run.exact:
        values = run.history[name]
        smooth = running_median(values, window)
        turn = int(smooth.argmin())
        best, late = smooth[turn], _late(values)
        noise = jitter(values[turn:])
        rose = late - best > max(0.1 * abs(best), 0.05 * (values[0] - best), 5 * noise)
        before = train[max(turn, 1)]
        fall = before - _late(run.loss)
        if rose and fall > max(0.1 * abs(before), 3 * jitter(run.loss[turn:]) / np.sqrt(window)):
            text = (
                f"{name} rose from {best:.3g} at step {run.steps[turn]} to {late:.3g}, while "
                f"train_loss fell from {before:.3g} to {_late(run.loss):.3g}"
            )
            return Evidence(text, run.steps[turn])
    return None


def _tenth(values: np.ndarray) -> int:
    return max(1, len(values) // 10)


def _start(values: np.ndarray) -> float:
    """The first level. The first batch alone may be an easy one."""
    return float(values[:2].max())


def _late(values: np.ndarray) -> float:
    return float(np.median(values[-_tenth(values) :]))
