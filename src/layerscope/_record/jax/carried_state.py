"""Carries one array of the recorder's through a JAX program, and from each call to the next.

A step is a pure function, and the user's code has no place for our state. So the state is added to
the finished program, just before it is lowered, when no transformation can meet it any more. JAX
then passes it in and takes it out as it does a `jax.Ref` that a function has closed over: see
`_discharge_refs_jaxpr` and `ExecuteReplicated` in jax/_src/interpreters/pxla.py. A real `jax.Ref`
would tie every program to the devices of the first.

Import it only where `features.STATE` works, which lists its private names.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from jax._src import core, dtypes, named_sharding
from jax._src.interpreters import mlir, pxla
from numpy.typing import NDArray

from layerscope._record.jax import internals

# The function to wrap. It returns a program with its signature, which `with_state` extends.
FINISHING = pxla, "_discharge_refs_jaxpr"
_ANYWHERE: Any = named_sharding.UNSPECIFIED
# The parameter that holds the program, for each primitive that just calls one.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
_CALLS |= {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

# Takes the state and a message's tensors, and returns the new state.
Carrier = Callable[..., Any]


class CarriedState:
    """The array between two calls. It is never donated, and moves to each program's devices."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array: Any = array
        self.aval = core.ShapedArray(array.shape, array.dtype)

    def read(self) -> NDArray[Any]:
        """Return the values, once the latest program is done. Each process has all of them."""
        array = self.array
        return array if isinstance(array, np.ndarray) else np.asarray(array.addressable_data(0))

    @property
    def _refs(self) -> Any:
        """What JAX stores a program's result through."""
        store = SimpleNamespace(_replace_with=lambda new: setattr(self, "array", new))
        return SimpleNamespace(_buf=store)


class CannotCarryError(Exception):
    """A message lies inside a primitive through which the state cannot be passed."""


def with_state(finished: tuple[Any, ...], state: CarriedState, owner: object) -> tuple[Any, ...]:
    """Add the state to a result of `FINISHING`, as its last argument and its last result.

    It reaches each `primitives.emit` of ``owner``. A program with none is left as it is.
    """
    program, aliases, mutations, shardings, layouts, donated, out_shardings, out_layouts = finished
    inputs, outputs = len(program.in_avals), len(program.out_avals)
    rewriter = _ProgramRewriter(state.aval, owner)
    if not rewriter.has_messages(program):
        return finished
    held, stored = mutations or ([], [None] * outputs)
    return (
        rewriter.program(program, inputs, outputs),
        aliases and (*aliases, None),
        pxla.MutationData(_inserted(held, len(held), state), [*stored, inputs]),
        *((*shardings, _ANYWHERE), (*layouts, None), (*donated, False)),
        *((*out_shardings, _ANYWHERE), (*out_layouts, None)),
    )


class _ProgramRewriter:
    """Rewrites a program and those inside it, so that each message takes and gives the state."""

    def __init__(self, aval: Any, owner: object) -> None:
        self._aval, self._owner = aval, owner
        # A function that is called many times stays one function.
        self._done: dict[tuple[Any, int, int], Any] = {}

    def has_messages(self, program: Any) -> bool:
        return any(map(self._sends, getattr(program, "jaxpr", program).eqns))

    def program(self, given: Any, argument: int = 0, result: int = 0) -> Any:
        """Return a program that has the state at these places among its arguments and results."""
        if (key := (given, argument, result)) not in self._done:
            program = getattr(given, "jaxpr", given)
            first = state = core.Var(self._aval)
            equations = []
            for equation in program.eqns:
                if self._sends(equation):
                    equations.append(self._equation(equation, state))
                    state = equations[-1].outvars[0]
                else:
                    equations.append(equation)
            new = program.replace(
                invars=_inserted(program.invars, argument, first),
                outvars=_inserted(program.outvars, result, state),
                eqns=equations,
            )
            self._done[key] = new if program is given else core.ClosedJaxpr(new, given.consts)
        return self._done[key]

    def _sends(self, equation: Any) -> bool:
        return internals.RECORDING in equation.effects and (
            equation.params.get("owner") is self._owner
            or any(map(self.has_messages, core.jaxprs_in_params(equation.params)))
        )

    def _equation(self, equation: Any, state: Any) -> Any:
        """Return an equation that also takes the state, and has the new one as its first result."""
        primitive, params, place = equation.primitive, dict(equation.params), 0
        if params.get("owner") is self._owner:
            primitive, params = _carry_p, {"carrier": params["carrier"]}
        elif primitive.name == "cond":
            place, params["branches"] = 1, tuple(map(self.program, params["branches"]))
        elif primitive.name == "scan":
            place, params["num_carry"] = params["num_consts"], params["num_carry"] + 1
            params["jaxpr"] = self.program(params["jaxpr"], place)
        elif primitive.name == "while" and not self.has_messages(test := params["cond_jaxpr"]):
            place = params["cond_nconsts"] + params["body_nconsts"]
            params["body_jaxpr"] = self.program(params["body_jaxpr"], params["body_nconsts"])
            invars = _inserted(test.jaxpr.invars, params["cond_nconsts"], core.Var(self._aval))
            params["cond_jaxpr"] = core.ClosedJaxpr(test.jaxpr.replace(invars=invars), test.consts)
        elif key := _CALLS.get(primitive.name):
            params[key] = self.program(params[key])
        else:
            raise CannotCarryError(primitive.name)
        # The parameters that have an entry for each argument or result.
        entries = {"in_shardings": _ANYWHERE, "in_layouts": None, "out_shardings": _ANYWHERE}
        entries |= dict.fromkeys(("donated_invars", "linear", "prevent_cse"), False)
        for key, entry in (entries | {"out_layouts": None}).items():
            if isinstance(params.get(key), tuple):
                params[key] = tuple(_inserted(params[key], place, entry))
        return equation.replace(
            invars=_inserted(equation.invars, place, state),
            outvars=[core.Var(self._aval), *equation.outvars],
            primitive=primitive,
            params=params,
        )


def _inserted(items: Any, place: int, item: Any) -> list[Any]:
    return [*items[:place], item, *items[place:]]


def _lower_carry(ctx: Any, *operands: Any, carrier: Carrier) -> Any:
    return internals.lower_plainly(ctx, lambda *given: [carrier(*given)], operands)


def _place(states: Sequence[CarriedState], shardings: Any, layouts: Any, copying: Any) -> Any:
    return pxla.shard_args(shardings, layouts, copying, [state.array for state in states])


# What a `primitives.emit` becomes in a program that has the state.
_carry_p = core.Primitive("layerscope_carry")
_carry_p.multiple_results = True
_carry_p.def_effectful_abstract_eval(lambda state, *_, carrier: ([state], set(internals.EFFECTS)))
mlir.register_lowering(_carry_p, _lower_carry, cacheable=False)
pxla.shard_arg_handlers[CarriedState] = _place
dtypes.register_canonicalize_value_handler(CarriedState, None)
