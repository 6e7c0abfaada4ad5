"""The paths of runs over the contours or the surface of their loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsgd.core.checks import as_count
from jaxsgd.plot import canvas
from jaxsgd.plot.loss_surface import LossSurface
from jaxsgd.plot.palette import BLACK, styles
from jaxsgd.plot.records import Runs
from jaxsgd.plot.scales import Scale
from jaxsgd.training.problem import Problem

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.contour import ContourSet
    from matplotlib.lines import Line2D
    from mpl_toolkits.mplot3d import Axes3D

_LEVELS = 14
_CLEARANCE = 0.04  # What a contour's label needs around it, as a share of the axes.
_START: dict[str, Any] = {"marker": "o", "linestyle": "none", "color": BLACK, "mfc": "white"}


def contours(
    problem: Problem,
    runs: Runs,
    *,
    by: str = "train_loss",
    resolution: int = 64,
    ax: Axes | None = None,
) -> Axes:
    """Draw paths over the contours of the training loss, measured on at most 1,024 rows.

    With two parameters the optimum is computed and marked, or the legend says that none was found.
    With more, the plane is the one through the end of the first path that is closest to all paths.

    Args:
        problem: What the runs were trained on.
        runs: A `Run`, a dict of named `Run`s or a sweep's result, recorded with `probes.path`.
        by: Of a sweep, each optimizer's best configuration by this metric is drawn, with its
            first seed.
        resolution: The number of points on each side of the grid.
    """
    loss_surface = LossSurface.of(problem, runs, by, resolution)
    ax = canvas.axes(ax, (8.5, 5.2))
    _draw(ax, loss_surface)
    return ax


def surface(
    problem: Problem,
    runs: Runs,
    *,
    by: str = "train_loss",
    resolution: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """Draw paths on the surface of the loss. As `contours`, but `ax` must be three-dimensional."""
    if ax is not None and getattr(ax, "name", None) != "3d":
        raise TypeError(f'ax must be 3-D, got {ax!r}. Use figure.add_subplot(projection="3d").')
    loss_surface = LossSurface.of(problem, runs, by, resolution)
    space = canvas.axes(ax, (9.6, 5.8), projection="3d")
    _draw(space, loss_surface)
    return space


def animate(
    problem: Problem,
    runs: Runs,
    *,
    frames: int = 60,
    by: str = "train_loss",
    resolution: int = 64,
    ax: Axes | None = None,
) -> FuncAnimation:
    """Animate `contours`, or `surface` if `ax` is 3-D, in at most `frames` frames.

    Show it with `HTML(animation.to_jshtml())`, or write it with `animation.save("paths.gif")`.
    """
    from matplotlib.animation import FuncAnimation

    frames = as_count("frames", frames)
    loss_surface = LossSurface.of(problem, runs, by, resolution)
    ax = canvas.axes(ax, (8.5, 5.2))
    lines: list[Any] = _draw(ax, loss_surface)
    tracks = [_lift(ax, loss_surface, path.points) for path in loss_surface.paths]
    steps = np.unique(np.concatenate([path.steps for path in loss_surface.paths]))
    shown = steps[np.linspace(len(steps) - 1, 0, min(frames, len(steps))).astype(int)[::-1]]

    def show(step: int) -> list[Line2D]:
        for line, track, path in zip(lines, tracks, loss_surface.paths, strict=True):
            so_far = track[:, path.steps <= step]
            (line.set_data_3d if ax.name == "3d" else line.set_data)(*so_far)
        canvas.entitle(ax, f"Step {step:,}")
        return lines

    return FuncAnimation(ax.get_figure(root=True), show, shown.tolist(), interval=80)


def _draw(ax: Axes, loss_surface: LossSurface) -> list[Line2D]:
    """Draw the landscape and the paths, and return the line of each path."""
    if ax.name == "3d":
        _draw_surface(ax, loss_surface)
        return _draw_paths(ax, loss_surface)
    levels = _draw_contours(ax, loss_surface)
    lines = _draw_paths(ax, loss_surface)
    _label_contours(ax, levels, loss_surface)
    return lines


def _shades() -> Colormap:
    """Pale greys, which leave colour to the paths."""
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list("loss", ["#FFFFFF", "#AEB9C6"])


def _draw_contours(ax: Axes, loss_surface: LossSurface) -> ContourSet:
    from matplotlib.colors import BoundaryNorm

    ax.grid(False)
    heights = np.ma.masked_invalid(loss_surface.heights)
    scale = Scale.of(heights.compressed(), "linear")
    # Closer together near the bottom, where the paths spend their time.
    levels = scale.low + (scale.high - scale.low) * np.linspace(0, 1, _LEVELS) ** 3
    across, up = loss_surface.grid.transpose(2, 0, 1)
    ax.contourf(across, up, heights, levels, cmap=_shades(), norm=BoundaryNorm(levels, 256))
    return ax.contour(
        across, up, heights, levels[2:-1], colors="0.5", linewidths=0.5, linestyles="-"
    )


def _label_contours(ax: Axes, lines: ContourSet, loss_surface: LossSurface) -> None:
    """Label every other level where it is farthest from the paths, the legend and the edges."""
    from scipy.spatial import KDTree

    corner, size = loss_surface.view[0], np.ptp(loss_surface.view, axis=0)
    tracks = [(path.points - corner) / size for path in loss_surface.paths]
    taken = [_fill_in(track[np.isfinite(track).all(axis=1)]) for track in tracks]
    if loss_surface.optimum is not None:
        taken.append((loss_surface.optimum[None] - corner) / size)
    if box := ax.get_legend():
        area = box.get_window_extent().transformed(ax.transAxes.inverted()).padded(_CLEARANCE)
        taken.append(np.stack(np.meshgrid(*np.linspace(area.min, area.max, 24).T), -1))
    obstacles = KDTree(np.concatenate([points.reshape(-1, 2) for points in taken]))
    levels, places = np.asarray(lines.levels)[1::2], list[np.ndarray]()
    for contour in lines.get_paths()[1::2]:
        spots = (np.asarray(contour.vertices) - corner) / size
        gaps = [obstacles.query(spots)[0], *spots.T, *(1 - spots).T]
        room = np.min([*gaps, *(np.hypot(*(spots - x).T) - _CLEARANCE for x in places)], axis=0)
        if room.max(initial=0) > _CLEARANCE:
            places.append(spots[room.argmax()])
    digits = next(
        (n for n in range(3, 17) if len({f"{x:.{n}g}" for x in levels}) == len(levels)), 3
    )
    if manual := [corner + size * place for place in places]:
        ax.clabel(
            lines, levels, manual=manual, fmt=f"%.{digits}g", fontsize="x-small", colors="0.3"
        )


def _fill_in(track: np.ndarray) -> np.ndarray:
    """Evenly spaced points along a track, whose own may be far apart."""
    if len(track) < 2:
        return track
    along = np.r_[0, np.hypot(*np.diff(track, axis=0).T).cumsum()]
    even = np.linspace(0, along[-1], 2 + int(min(4 * along[-1] / _CLEARANCE, 1e4)))
    return np.stack([np.interp(even, along, x) for x in track.T], axis=1)


def _draw_surface(space: Axes3D, loss_surface: LossSurface) -> None:
    space.computed_zorder = False  # Or the surface would hide the paths that lie on it.
    heights = np.where(np.isfinite(loss_surface.heights), loss_surface.heights, np.nan)
    space.plot_surface(
        *loss_surface.grid.transpose(2, 0, 1),
        heights,
        cmap=_shades(),
        edgecolor="0.55",
        linewidth=0.15,
        alpha=0.75,
    )
    # Look uphill from the lowest corner, a little to one side, so that the slope faces the reader.
    corners = np.nan_to_num(heights[[0, 0, -1, -1], [0, -1, -1, 0]], nan=-np.inf)
    space.view_init(elev=28, azim=25 + 90 * int(corners.argmax()))
    space.set_box_aspect((1, 1, 0.7), zoom=0.88)
    space.locator_params(nbins=5)
    space.set_zlabel("loss")


def _lift(ax: Axes, loss_surface: LossSurface, points: np.ndarray) -> np.ndarray:
    """The coordinates of points, with their loss if the axes have room for it."""
    return np.vstack([points.T, loss_surface.loss(points)]) if ax.name == "3d" else points.T


def _draw_paths(ax: Axes, loss_surface: LossSurface) -> list[Line2D]:
    style, lines = styles(path.name for path in loss_surface.paths), []
    for path in loss_surface.paths:
        own, track = style[path.name], _lift(ax, loss_surface, path.points)
        (line,) = ax.plot(*track, linewidth=1.6, zorder=4, label=path.name, **own.line)
        line.set(marker="x" if path.diverged else own.marker, markevery=[-1], markeredgewidth=1.5)
        line.set(clip_on=False, in_layout=False)
        lines.append(line)
    starts = np.array([path.points[0] for path in loss_surface.paths])
    entries = [(line, path.label) for line, path in zip(lines, loss_surface.paths, strict=True)]
    entries.append((ax.plot(*_lift(ax, loss_surface, starts), zorder=5, **_START)[0], "start"))
    if (optimum := loss_surface.optimum) is not None:
        text = f"optimum ({optimum[0].round(6) + 0:.3g}, {optimum[1].round(6) + 0:.3g})"
        if (optimum == optimum.clip(*loss_surface.view)).all():
            entries.append(
                (ax.plot(*_lift(ax, loss_surface, optimum[None]), **canvas.STAR)[0], text)
            )
        else:
            entries.append(canvas.remark(f"{text}, out of view"))
    elif not loss_surface.is_slice:
        entries.append(canvas.remark("no finite optimum found"))
    ax.set(xlim=loss_surface.view[:, 0], ylim=loss_surface.view[:, 1])
    title = "The loss on a plane through the paths" if loss_surface.is_slice else ""
    canvas.label(ax, *loss_surface.loss.plane.names, title)
    canvas.legend(ax, entries)
    return lines
