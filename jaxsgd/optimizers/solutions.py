"""Read from an optimizer's state which parameters it means as its answer."""

from typing import Any, NamedTuple, TypeVar

import jax
import optax

from jaxsgd.core.trees import PyTree, select

State = TypeVar("State")


class AveragedState(NamedTuple):
    """The state of `averaged`. `average` has the structure of the parameters."""

    count: jax.Array  # type: ignore[assignment]
    average: PyTree
    inner_state: optax.OptState


def find_states(opt_state: optax.OptState, kind: type[State]) -> list[State]:
    """The states of one kind, however deep in chains and wrappers they lie."""

    def is_wanted(node: object) -> bool:
        return isinstance(node, kind)

    return list(filter(is_wanted, jax.tree.leaves(opt_state, is_leaf=is_wanted)))


def solution(opt_state: optax.OptState, params: PyTree) -> PyTree:
    """The parameters that a method means as its answer, which need not be its iterate."""
    kinds: Any = AveragedState | optax.contrib.ScheduleFreeState | optax.contrib.SAMState
    states = find_states(opt_state, kinds)
    if not states:
        return params
    match state := states[0]:
        case AveragedState(average=kept) | optax.contrib.ScheduleFreeState(z=kept):
            pass
        case _ if (kept := state.cache) is None:
            return solution([state.opt_state for state in states], params)
    if len(states) > 1 or len(jax.tree.leaves(kept)) != len(jax.tree.leaves(params)):
        raise ValueError(
            f"the optimizer's {type(state).__name__} covers only some of the parameters. Say how "
            "to evaluate them with jaxsgd.with_eval_params."
        )
    if isinstance(state, optax.contrib.SAMState):  # Between its steps it has climbed uphill.
        return solution(state.opt_state, select(state.steps_since_sync == 0, params, kept))
    if isinstance(state, AveragedState):
        return kept
    return optax.contrib.schedule_free_eval_params(state, params)
