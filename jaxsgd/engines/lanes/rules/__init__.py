"""How each primitive is translated. Importing a topic's module enters its rules in the table."""

from jaxsgd.engines.lanes.rules import (
    elementwise,
    gamma,
    halves,
    indexing,
    layout,
    linalg,
    random,
    reductions,
    sorting,
    windows,
)
from jaxsgd.engines.lanes.rules.elementwise import ELEMENTWISE
from jaxsgd.engines.lanes.rules.layout import put, take
from jaxsgd.engines.lanes.rules.table import RULES, Out

__all__ = [
    "ELEMENTWISE",
    "RULES",
    "Out",
    "elementwise",
    "gamma",
    "halves",
    "indexing",
    "layout",
    "linalg",
    "put",
    "random",
    "reductions",
    "sorting",
    "take",
    "windows",
]
