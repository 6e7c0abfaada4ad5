"""Cross the spaces of a sweep with its conditions, and give each condition to what takes it."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxsgd.core.display import show_hyperparams
from jaxsgd.runtime.groups import Request, factory_parameters
from jaxsgd.spaces import Points, Space, crossed, listed
from jaxsgd.storage.skeletons import to_json
from jaxsgd.training.data import is_loader
from jaxsgd.training.family import Family, Problems, for_problem
from jaxsgd.training.problem import Problem, require_evaluation

_OPTIONS = "steps", "epochs", "batch_size", "sampling", "compute_dtype"
_RESERVED = {"config", "seed", "step", "optimizer", "status"}


class Study:
    """The problems, spaces and conditions of a sweep.

    A condition is one more axis of every space, which results know not to tune. So a float that
    only the loss or the factory takes costs no compilation and no tile of its own.

    Attributes:
        spaces: With the conditions as their slowest axes.
        conditions: The values of each.
    """

    def __init__(
        self,
        problems: Problems,
        spaces: Space | Mapping[str, Space],
        conditions: Mapping[str, Any] | None,
        options: Mapping[str, Any],
    ) -> None:
        self._family, self._tuned = Family(problems), _named(spaces)
        self.conditions = _listed_conditions(conditions, self._family)
        for name, space in self._tuned.items():
            _check_names(name, space, self.conditions, options)
        self.spaces = {name: crossed(x, self.conditions) for name, x in self._tuned.items()}
        self._options = [name for name in self.conditions if name in _OPTIONS]
        self._for_family = self._family.takes(list(self.conditions))
        self._checked: set[int] = set()
        if "sharding" in options:
            raise TypeError(
                "sharding is for train. A sweep spreads its runs over the devices itself."
            )

    def parts(
        self, request: Request, space: Space, count: int | None = None
    ) -> Iterator[tuple[Request, Points]]:
        """The points of a space, or its first `count`, split by their problems and options."""
        decisive = [*self._options, *self._for_family]
        for points in space.groups(count):
            floats = [x for x in decisive if x in points.floats]
            for part in points.make_static(floats) if floats else [points]:
                where = {x: part.static[x] for x in decisive}
                problem = self._family.at(where)
                if id(problem) not in self._checked:
                    self._check_problem(problem, {x: where[x] for x in self._for_family})
                    self._checked.add(id(problem))
                options = {n: for_problem(x, where, n) for n, x in request.options.items()}
                options |= {x: where[x] for x in self._options}
                yield request._replace(problem=problem, options=options, where=where), part

    def _check_problem(self, problem: Problem, where: dict[str, Any]) -> None:
        if is_loader(problem.data):
            raise TypeError(
                "a sweep cannot share a data loader. Pass arrays, or a function (key, step)."
            )
        accepted, taken = problem.accepts | {"batch_size"}, {*self._options, *self._for_family}
        which = f" (with {show_hyperparams(where)})" if where else ""
        for name, space in self._tuned.items():
            require_evaluation(problem, space.axes)
            declared, takes_any = factory_parameters(space.factory)
            taken.update(self.conditions if takes_any else declared)
            if not takes_any and (unknown := space.axes.keys() - {*declared, *accepted}):
                axis = unknown.pop()
                raise TypeError(
                    f"nothing takes the hyperparameter {axis!r} of {name!r}. The factory "
                    f"declares {sorted(declared)} and the problem{which} takes {sorted(accepted)}."
                    + _as_condition(axis)
                    * (axis in _OPTIONS or bool(self._family.takes([axis])))
                )
        for name in (name for name in self.conditions if name not in accepted | taken):
            raise TypeError(
                f"nothing takes the condition {name!r}. Declare it in a factory, in the problem's "
                f"functions{which}, which take {sorted(problem.accepts)}, or in a function that "
                f"makes the problem. These options can be conditions too: {', '.join(_OPTIONS)}."
            )


def _named(spaces: Space | Mapping[str, Space]) -> Mapping[str, Space]:
    named = {spaces.name: spaces} if isinstance(spaces, Space) else spaces
    if not isinstance(named, Mapping) or not all(
        isinstance(name, str) and isinstance(space, Space) for name, space in named.items()
    ):
        raise TypeError(
            "spaces must be a space, such as jaxsgd.grid(jaxsgd.adam, learning_rate=[0.01, 0.1]), "
            "or a dict from names to spaces."
        )
    if not named:
        raise ValueError("spaces is empty. Give at least one.")
    return named


def _listed_conditions(given: Mapping[str, Any] | None, family: Family) -> dict[str, list[Any]]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f'conditions must be a dict like {{"width": [64, 256]}}, got {given!r}.')
    if reserved := given.keys() & {
        *_RESERVED,
        "compute",
        "metric",
        *["problem"] * bool(family.names),
    }:
        raise ValueError(f"{reserved.pop()!r} cannot name a condition: results use it. Rename it.")
    conditions = {"problem": family.names} if family.names else {}
    for name, values in given.items():
        conditions[name] = listed(name, values)
        if name in ("steps", "batch_size"):  # They are rounded, so that `np.geomspace` will do.
            conditions[name] = [
                round(x) if isinstance(x, float) and 1 <= x < math.inf else x
                for x in conditions[name]
            ]
        names = [json.dumps(to_json(value)) for value in conditions[name]]
        if len(set(names)) < len(names):
            twice = next(x for x in names if names.count(x) > 1)
            raise ValueError(
                f"the condition {name!r} has two values that read as {twice}, which results could "
                "not tell apart. Give each value once, and use names in place of lambdas."
            )
    return conditions


def _check_names(
    name: str, space: Space, conditions: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    for axis in space.axes:
        if axis in _RESERVED or axis == "steps":
            remedy = _as_condition(axis) * (axis == "steps")
            raise ValueError(f"{axis!r} cannot name a hyperparameter: results use it.{remedy}")
        if axis in conditions:
            raise ValueError(f"{axis} is both a condition and an axis of {name!r}. Give it once.")
    for option in (x for x in _OPTIONS if options.get(x) is not None and x in conditions):
        raise ValueError(f"{option} is both an option and a condition. Give it once.")
    for option in (x for x in ("steps", "epochs", "batch_size") if np.ndim(options.get(x, 0))):
        raise ValueError(f"{option} is one number, got {options[option]}.{_as_condition(option)}")
    if "batch_size" in space.axes and options.get("batch_size") is not None:
        raise ValueError(f"batch_size is both an option and an axis of {name!r}. Give it once.")
    if "batch_size" in space.axes and not space.axes["batch_size"].kinds.all():
        raise ValueError(
            f"batch_size of {name!r} holds floats. Use whole numbers, or a range with integer=True."
        )


def _as_condition(name: str) -> str:
    return f' To vary it, give conditions={{"{name}": [...]}}.'
