"""The loss on a plane through the paths of some runs, and its minimum."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxsgd.core.checks import as_count
from jaxsgd.core.trees import PyTree
from jaxsgd.diagnostics.point import Meter, Point
from jaxsgd.plot.records import Reader, Runs
from jaxsgd.results.result import Result
from jaxsgd.training.data import take_rows
from jaxsgd.training.problem import Problem
from jaxsgd.training.run import Run, swept_values

_ROWS = 1024
_CHUNK = 4096  # The most points in a call, so that one program serves any number.
_RING = 64
_SETTING_OUT = 4  # The records of a diverged path that frame the figure if no other path does.
_MARGIN = 0.15
_REACH = 5  # The view grows by up to this many times its size to take in the optimum.


class Path(NamedTuple):
    name: str
    label: str
    steps: np.ndarray
    points: np.ndarray
    diverged: bool


class Plane(NamedTuple):
    """The points `origin + (u, v) @ basis` of parameter space, and the names of u and v."""

    origin: np.ndarray
    basis: np.ndarray
    names: tuple[str, str]

    @classmethod
    def of_parameters(cls, params: PyTree) -> Self:
        """The whole space of two parameters. A weight `w` goes across, and its bias up."""
        names = [
            (jax.tree_util.keystr(path, simple=True, separator=".") or "θ")
            + (f"[{index}]" if leaf.size > 1 else "")
            for path, leaf in jax.tree.leaves_with_path(params)
            for index in range(leaf.size)
        ]
        first, second = (1, 0) if names == ["b", "w"] else (0, 1)
        return cls(np.zeros(2), np.eye(2)[[first, second]], (names[first], names[second]))

    @classmethod
    def through(cls, paths: list[np.ndarray]) -> Self:
        """The plane through the end of the first path that is closest to all of them."""
        origin = paths[0][-1]
        _, sizes, directions = np.linalg.svd(np.concatenate(paths * 2) - origin, False)
        shares = sizes**2 / (np.sum(sizes**2) or 1)
        first, second = (f"direction {i + 1} ({shares[i]:.0%} of the movement)" for i in (0, 1))
        return cls(origin, directions[:2], (first, second))

    def project(self, points: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):  # A diverged path holds infinities.
            return (points - self.origin) @ self.basis.T


class Loss(NamedTuple):
    """The loss on a fixed batch, as a function of the coordinates of a plane."""

    meter: Meter
    point: Point
    batch: PyTree
    plane: Plane

    def __call__(self, places: np.ndarray) -> np.ndarray:
        flat = places.reshape(-1, 2)
        fixed = self.point, self.batch, self.plane.origin, self.plane.basis
        values = []
        for chunk in np.split(flat, range(_CHUNK, len(flat), _CHUNK)):
            padded = np.pad(chunk, ((0, _CHUNK - len(chunk)), (0, 0)))
            losses = self.meter(_losses, *fixed, padded, np.int32(len(chunk)))
            values.append(np.asarray(losses, float)[: len(chunk)])
        return np.concatenate(values).reshape(places.shape[:-1])

    def minimum(self, start: np.ndarray, size: float) -> np.ndarray | None:
        """The local minimum downhill from `start`, or `None` if the loss just keeps falling."""
        from scipy import optimize

        def evaluate(place: np.ndarray) -> tuple[float, np.ndarray]:
            fixed = self.point, self.batch, self.plane.origin, self.plane.basis
            value, slope = self.meter(_loss_and_slope, *fixed, place)
            return float(value), np.asarray(slope, float)

        angles = np.linspace(0, 2 * np.pi, _RING, endpoint=False)
        ring = size / 20 * np.c_[np.cos(angles), np.sin(angles)]
        bounds = start[:, None] + 1e3 * size * np.array([-1, 1])
        tight = {"ftol": 0, "gtol": 1e-12, "maxfun": 500}
        with np.errstate(all="ignore"):
            start = start + ring[_RING // 7] / 100  # Off any saddle that the run is stuck on.
            found = optimize.minimize(evaluate, start, jac=True, bounds=bounds, options=tight)
            if not (self(found.x + ring) > found.fun).all():
                return None
            # The gradient locates a minimum more sharply than the loss, which is flat there.
            root = optimize.root(lambda place: evaluate(place)[1], found.x).x
        return root if np.abs(root - found.x).max() < size / 20 else found.x


class LossSurface(NamedTuple):
    """What a figure of paths shows. `heights` is the loss at `grid`, inside the `view`.

    Attributes:
        view: The lower and the upper corner.
        is_slice: Whether the plane is only a part of parameter space. No optimum is then sought.
    """

    loss: Loss
    paths: list[Path]
    view: np.ndarray
    grid: np.ndarray
    heights: np.ndarray
    optimum: np.ndarray | None
    is_slice: bool

    @classmethod
    def of(cls, problem: Problem, runs: Runs, by: str, resolution: int) -> Self:
        resolution = max(2, as_count("resolution", resolution))
        paths = _read_paths(runs, by)
        first = next(iter(runs.values())) if isinstance(runs, Mapping) else runs
        if isinstance(first, Run):
            problem = problem.bind(**swept_values(first, problem))
        point = Point.of(problem, None, None, 0)
        if isinstance(first, Run):
            point = point._replace(state=first.state, step=jnp.int32(first.steps))
        count = sum(leaf.size for leaf in jax.tree.leaves(point.params))
        sizes = sorted({path.points.shape[1] for path in paths})
        if sizes != [count] or count < 2:
            raise ValueError(
                f"the problem has {count} parameters and the paths have {sizes}. A plane needs two "
                "or more, all of one model; draw other runs with plot.curves."
            )
        framing = [path.points for path in paths if not path.diverged]
        framing = framing or [path.points[:_SETTING_OUT] for path in paths]
        framing = [
            x[np.isfinite(x).all(axis=1)] for x in (*framing, *(p.points[:1] for p in paths))
        ]
        plane = Plane.through(framing) if count > 2 else Plane.of_parameters(point.params)
        loss = Loss(Meter(point.problem), point, _fixed_batch(point), plane)
        seen = plane.project(np.concatenate(framing))
        size, optimum = float(np.ptp(seen, axis=0).max()) or 1.0, None
        if count == 2:
            optimum = loss.minimum(seen[np.nan_to_num(loss(seen), nan=np.inf).argmin()], size)
        if optimum is not None and np.abs(seen - optimum).max() <= _REACH * size:
            seen = np.vstack([seen, optimum])
        low, high = seen.min(axis=0), seen.max(axis=0)
        margin = _MARGIN * np.maximum(high - low, size / 2)
        view = np.array([low - margin, high + margin])
        grid = np.stack(np.meshgrid(*np.linspace(view[0], view[1], resolution).T), axis=-1)
        paths = [path._replace(points=plane.project(path.points)) for path in paths]
        paths = [_cut(path, view) if path.diverged else path for path in paths]
        return cls(loss, paths, view, grid, loss(grid), optimum, count > 2)


def _read_paths(runs: Runs, by: str) -> list[Path]:
    if isinstance(runs, Result):
        runs._table.require_one_condition("a figure of one loss surface")
    reader, paths = Reader(runs, by), []
    reader.require("path", scalar=False)
    for values, own in reader.parts("optimizer")[0]:
        name, one = values["optimizer"], reader.read(own, "path")
        assert one is not None
        steps, points, diverged, *_ = one.chosen
        if np.iscomplexobj(points):
            raise TypeError(f"the path of {name!r} is complex. A plane needs real parameters.")
        label = "\n".join([name, *one.notes])
        paths.append(Path(name, label, steps, points[0, 0].astype(float), diverged[0, 0]))
    return paths


def _cut(path: Path, view: np.ndarray) -> Path:
    """End a path where it first leaves the view."""
    inside = ((path.points >= view[0]) & (path.points <= view[1])).all(axis=1)
    if inside.all():
        return path
    count = max(1, int(inside.argmin()))
    points = path.points[: count + 1].copy()
    if np.isfinite(move := points[-1] - points[-2]).all():
        room = np.where(move > 0, view[1], view[0]) - points[-2]
        points[-1] = points[-2] + move * np.min(room[move != 0] / move[move != 0], initial=1)
    else:
        points[-1] = points[-2]
    return path._replace(steps=path.steps[: count + 1], points=points)


def _fixed_batch(point: Point) -> PyTree:
    """Training rows; for streamed data, the first evaluation set or else the first batch."""
    problem = point.problem
    if callable(problem.data) and not problem.eval_data:
        return problem.draw(point.key, point.step)
    rows = next(iter(problem.eval_data.values())) if callable(problem.data) else problem.data
    if rows is None or (count := len(jax.tree.leaves(rows)[0])) <= _ROWS:
        return rows
    return take_rows(rows, jnp.asarray(np.random.default_rng(0).choice(count, _ROWS, False)))


def _loss(
    point: Point, batch: PyTree, origin: jax.Array, basis: jax.Array, place: jax.Array
) -> jax.Array:
    flat, unravel = ravel_pytree(point.params)
    params = unravel((origin + place @ basis).astype(flat.dtype))
    return point.problem.objective(params, point.state, batch, point.key)[0]


def _losses(
    point: Point,
    batch: PyTree,
    origin: jax.Array,
    basis: jax.Array,
    places: jax.Array,
    count: jax.Array,
) -> jax.Array:
    """The loss at the first `count` places, one at a time to bound the memory."""

    def fill(index: jax.Array, losses: jax.Array) -> jax.Array:
        loss = _loss(point, batch, origin, basis, places[index])
        return losses.at[index].set(loss.astype(losses.dtype))

    return jax.lax.fori_loop(np.int32(0), count, fill, jnp.zeros(len(places)))


def _loss_and_slope(*arguments: PyTree) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(_loss, argnums=4)(*arguments)
