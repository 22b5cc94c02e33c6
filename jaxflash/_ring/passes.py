"""The forward and the backward pass of a ring: the same trip, with a different kernel."""

import dataclasses
from collections.abc import Hashable

from jaxflash._core import remainders
from jaxflash._core.merge import merge
from jaxflash._core.operands import COTANGENT, GRADIENT, Arrays, Options, Results, remainders_for
from jaxflash._primitives import primitives
from jaxflash._ring import causal
from jaxflash._ring.derivatives import Cotangents, jvp_of_some
from jaxflash._ring.loop import RingLoop
from jaxflash._ring.parts import Combine, Step, add
from jaxflash._ring.schedule import Schedule, names_of


@dataclasses.dataclass(frozen=True)
class Passes:
    schedule: Schedule
    options: Options

    @property
    def axis_names(self) -> tuple[Hashable, ...]:
        return names_of(self.schedule.axis_name)

    def forward(self, operands: Arrays) -> Arrays:
        found = self._trip(operands, primitives.forward_with_remainders, merge)
        exact, dtype = found["output"], operands["query"].dtype
        if "output_remainder" in remainders_for(dtype):
            found["output_remainder"] = remainders.of_output(exact, dtype)
        return found | {"output": exact.astype(dtype)}

    def tangent(self, operands: Arrays, tangents: Arrays) -> Results:
        found = jvp_of_some(self.forward, operands, tangents)
        return found["output"], found["lse"]

    def backward(
        self, wanted: tuple[str, ...], operands: Arrays, saved: Arrays, cotangents: Cotangents
    ) -> Arrays:
        """Given the whole sequence's output and log-sum-exp, each step's gradients simply add."""
        names = "output" + COTANGENT, "lse" + COTANGENT
        given = saved | {n: x for n, x in zip(names, cotangents, strict=True) if x is not None}

        def kernel(arrays: Arrays, options: Options) -> Arrays:
            if not (present := [name for name in wanted if name in arrays]):
                return {}  # The sinks alone are wanted, and another step has them.
            gradients = primitives.backward(
                {name: array for name, array in arrays.items() if name not in given},
                dataclasses.replace(options, has_all_keys=False),
                {name: arrays[name] for name in saved},
                arrays[names[0]],
                arrays.get(names[1]),
                present,
            )
            return {name + GRADIENT: gradient for name, gradient in gradients.items()}

        totals = self._trip(operands | given, kernel, add)
        return {name: totals[name + GRADIENT].astype(operands[name].dtype) for name in wanted}

    def _trip(self, arrays: Arrays, kernel: Step, combine: Combine) -> Arrays:
        """The kernel's results over the whole sequence, in the real type."""
        if causal.serves(self.schedule, self.options, arrays):
            return causal.run(self.schedule, self.options, arrays, kernel, combine)
        return RingLoop(self.schedule, self.options, arrays, kernel, combine).run()
