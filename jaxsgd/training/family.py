"""The problems of a study: one, several with names, or a function that makes them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from jaxsgd.training.problem import Problem, parameters, takes_any_keyword

Problems: TypeAlias = (
    Problem | Callable[..., Problem] | Mapping[str, Problem | Callable[..., Problem]]
)


class Family:
    """Gives the problem of each condition, and makes each only once.

    Attributes:
        names: The values of the condition `problem`, if the problems are named.
    """

    def __init__(self, source: Problems) -> None:
        self._source, self._made = source, dict[str, Problem]()
        self.names = list(source) if isinstance(source, Mapping) else []
        members = list(source.values()) if isinstance(source, Mapping) else [source]
        wrong = [x for x in members if not (isinstance(x, Problem) or callable(x))]
        if wrong or not members or not all(isinstance(name, str) for name in self.names):
            raise TypeError(
                "problem must be a jaxsgd.Problem, a dict from names to problems, or a function "
                f"of conditions that returns one; got {type([*wrong, source][0]).__name__}."
            )
        self._makers = [x for x in members if callable(x)]

    def __reduce__(self) -> tuple[type, tuple[Problems]]:
        return Family, (self._source,)

    def takes(self, conditions: Collection[str]) -> list[str]:
        """The conditions that decide which problem it is."""
        taken = {name for make in self._makers for name in _taken(make, conditions)}
        return [name for name in conditions if name in taken or (self.names and name == "problem")]

    def at(self, conditions: Mapping[str, Any]) -> Problem:
        """The problem of one value of each condition."""
        source, name = self._source, conditions.get("problem") if self.names else None
        if isinstance(source, Mapping):
            if name not in source:
                raise KeyError(
                    f"the problems are named {self.names}, and the runs are "
                    + (f"of {name!r}. Give that one too." if name else "of one problem. Give that.")
                )
            source = source[str(name)]
        if not callable(source):
            assert isinstance(source, Problem)
            return source
        given = {x: conditions[x] for x in _taken(source, conditions)}
        if (key := repr((name, given))) not in self._made:
            self._made[key] = _make(source, given)
        return self._made[key]


def for_problem(value: Any, conditions: Mapping[str, Any], name: str) -> Any:
    """An argument that may be a dict with a value for each named problem."""
    if not isinstance(value, Mapping):
        return value
    if (problem := conditions.get("problem")) not in value:
        which = f"none for {problem!r}" if problem else "the problems have no names"
        raise KeyError(
            f"{name} is a dict with values for {list(value)}, and {which}. Give one value, or one "
            "for each problem."
        )
    return value[problem]


def _taken(make: Callable[..., Any], conditions: Collection[str]) -> list[str]:
    if takes_any_keyword(make):
        return [name for name in conditions if name != "problem"]
    return [name for name in parameters(make) if name in conditions]


def _make(make: Callable[..., Any], given: dict[str, Any]) -> Problem:
    for name, parameter in parameters(make).items():
        if name not in given and parameter.default is parameter.empty:
            raise TypeError(
                f"the function that makes the problem needs {name!r}, which is not a condition. "
                f'Give it as conditions={{"{name}": [...]}}.'
            )
    if not isinstance(problem := make(**given), Problem):
        raise TypeError(
            f"the function that makes the problem returned a {type(problem).__name__}. It must "
            "return a jaxsgd.Problem."
        )
    return problem
