"""Say what went wrong in a run, from whatever it recorded."""

import dataclasses

import numpy as np

from jaxsgd.diagnostics import symptoms
from jaxsgd.diagnostics.report import Columns, Report
from jaxsgd.diagnostics.symptoms import Curves, Evidence, Unjudged
from jaxsgd.results.result import Result
from jaxsgd.training.run import Run, has_stopped

_REMEDIES = {
    symptoms.nan: (
        "If the loss rose first, lower the learning rate. If not, look for NaN in the data, and "
        "for a log, root or division at zero; compute cross-entropy from logits."
    ),
    symptoms.divergence: (
        "Lower the learning rate, or warm it up. diagnostics.sharpness gives the stable limit."
    ),
    symptoms.exploding_gradients: (
        "Lower the learning rate, chain optax.clip_by_global_norm before the optimizer, and check "
        "the scale of the inputs and of the initial weights."
    ),
    symptoms.vanishing_gradients: (
        "Standardize the inputs, use He or Xavier initialization, replace saturating activations "
        "or add residual connections. If it is exactly 0, check that the loss uses the parameter."
    ),
    symptoms.flat_loss: (
        "Find a learning rate with diagnostics.range_test. If none helps, try check_gradient."
    ),
    symptoms.oscillation: "Lower the learning rate or decay it, or use larger batches.",
    symptoms.overfitting: (
        'Stop earlier (keep_best="val_loss"), add weight decay or data, or use a smaller model.'
    ),
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """A symptom's evidence, the first record that shows it, and what to do about it."""

    evidence: str
    step: int
    remedy: str


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Health(Report):
    """The symptoms of one run.

    Attributes:
        findings: The symptoms that were found, by name.
        unjudged: For each symptom that the records cannot decide, why not.
        history: The run's records as NumPy arrays, up to the last one that it took.
    """

    findings: dict[str, Finding]
    unjudged: dict[str, str]
    history: dict[str, np.ndarray]

    @property
    def ok(self) -> bool:
        """Whether no symptom was found. Some may be `unjudged`."""
        return not self.findings

    def _summary(self) -> str:
        lines = [f"Found {', '.join(self.findings)}." if self.findings else "No symptom found."]
        for name, finding in self.findings.items():
            lines += [f"{name}: {finding.evidence}.", f"  {finding.remedy}"]
        for reason in dict.fromkeys(self.unjudged.values()):
            names = [name for name, why in self.unjudged.items() if why == reason]
            lines.append(f"Could not judge {', '.join(names)}: {reason}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self._summary()  # The table would only repeat it.

    def _columns(self) -> Columns:
        def row(name: str) -> tuple[str, str, str, str]:
            if finding := self.findings.get(name):
                return name, "found", finding.evidence, finding.remedy
            reason = self.unjudged.get(name, "")
            return name, "unjudged" if reason else "absent", reason, ""

        columns = zip(*(row(check.__name__) for check in _REMEDIES), strict=True)
        return dict(zip(("symptom", "verdict", "evidence", "remedy"), columns, strict=True))


def health(run: Run | Result, config: int | None = None, seed: int | None = None) -> Health:
    """Look for NaN, divergence, gradient trouble, a flat loss, oscillation and overfitting.

    The gradient checks need `probes.grad_norm`, and see more with `per_leaf=True`. Overfitting
    needs an evaluation loss, which also lets the other checks tell a symptom from batch noise.

    Args:
        run: What `train` returned, or a sweep's result.
        config: For a result, the configuration's id, unless it has only one.
        seed: For a result, the seed's value, unless it has only one.

    >>> import jaxsgd as sg
    >>> problem = sg.Problem(lambda key: 1.0, lambda x, batch: x**2 / 2)
    >>> report = health(sg.train(problem, sg.sgd(1e-6), steps=50))
    >>> report.findings["flat_loss"].evidence
    'train_loss went from 0.5 to 0.5 in 50 steps'
    >>> list(report.unjudged)
    ['exploding_gradients', 'vanishing_gradients', 'overfitting']
    """
    if isinstance(run, Result):
        run = _choose(run, config, seed)
    elif not isinstance(run, Run):
        raise TypeError(f"health needs what train or sweep returned, got {type(run).__name__}.")
    elif config is not None or seed is not None:
        raise TypeError("config and seed choose a run of a sweep, and this is one run already.")
    if run.diverged.shape:
        raise ValueError(
            f"this Run holds {run.diverged.size} runs, and health reads one. Take it out with "
            "jax.tree.map(lambda x: x[0], run)."
        )
    history = {name: np.asarray(values) for name, values in run.history.items()}
    if has_stopped(run):
        taken = history["step"] <= np.asarray(run.stopped_at)
        history = {name: values[taken] for name, values in history.items()}
    scalars = {name: x.real.astype(float) for name, x in history.items() if x.ndim == 1}
    records = Curves(
        scalars | {"step": history["step"]}, bool(run.diverged), run.settings.batch_size or 1
    )
    findings, unjudged = {}, {}
    for check, remedy in _REMEDIES.items():
        match check(records):
            case Evidence(text, step):
                findings[check.__name__] = Finding(text, int(step), remedy)
            case Unjudged() as reason:
                unjudged[check.__name__] = str(reason)
    return Health(findings, unjudged, history)


def _choose(result: Result, config: int | None, seed: int | None) -> Run:
    configs = result.configs if config is None else [config]
    seeds = result.seeds if seed is None else [seed]
    if (count := len(configs) * len(seeds)) > 1:
        raise ValueError(
            f"health reads one run, and this is {count}. Choose it, as in "
            f"health(result, config={configs[0]}, seed={seeds[0]})."
        )
    return result.run(configs[0], seeds[0])
