"""Flat lists of kernel launches and torch calls, which are prepared once and then only replayed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rfops._backends.memory import to_contiguous
from rfops._core.allocation import allocate_tensor

CPU = torch.device("cpu")
MAX_SINGLE_PRECISION_TERMS = 64  # of a sum, beyond which it is kept in float64


class Register(int):
    """The index of a value that a step produces, or that a run is given."""


INPUT, WEIGHTS = Register(0), Register(1)


class Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]
    result: int
    released: list[int]  # the registers that no later step reads


class StepList(NamedTuple):
    """Maps `INPUT` to the `output` register. `setup_steps` depend only on `WEIGHTS`."""

    setup_steps: list[Step]
    steps: list[Step]
    registers: list[Any]  # the constants, and None elsewhere
    input_shape: tuple[int, ...]
    output: int

    def bind_weights(self, weights: Any) -> "StepList":
        """Run the setup steps, and return the list with their results as constants."""
        registers = self.registers.copy()
        registers[WEIGHTS] = weights
        for function, operands, result, released in self.setup_steps:
            registers[result] = function(*map(registers.__getitem__, operands))
            for index in released:
                registers[index] = None
        return self._replace(setup_steps=[], registers=registers)

    def run(self, x: Tensor, output_shape: Sequence[int]) -> Tensor:
        registers = self.registers.copy()
        registers[INPUT] = to_contiguous(x, x.dtype).view(self.input_shape)
        for function, operands, result, released in self.steps:
            registers[result] = function(*map(registers.__getitem__, operands))
            for index in released:
                registers[index] = None
        return registers[self.output].view(output_shape)


class StepBuilder:
    """Records steps. No step may use torch's lazy conjugation, which `hfft` does too: inside an op that runs
    under a dispatch mode, as in the first call of compiled code, the conjugate bit is silently ignored.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._setup_steps: list[Step] = []
        self._steps: list[Step] = []
        self._current_steps = self._steps
        self._registers: list[Any] = [None, None]

    def _add_register(self, value: Any) -> Register:
        self._registers.append(value)
        return Register(len(self._registers) - 1)

    def add(self, function: Callable[..., Any], *operands: Any) -> Register:
        """Add a call. An operand that is not a `Register` is a constant."""
        indices = tuple(
            operand if type(operand) is Register else self._add_register(operand) for operand in operands
        )
        self._current_steps.append(Step(function, indices, result := self._add_register(None), []))
        return result

    def allocate(self, *shape: int) -> Register:
        return self.add(allocate_tensor, shape, self.dtype, CPU)

    def add_launch(
        self, launch: Callable[..., None], source: Register, shape: tuple[int, ...], split_count: int = 1
    ) -> Register:
        """Add a launch that writes `split_count` partial results of `shape`, and then their sum."""
        partials = self.allocate(*shape) if split_count == 1 else self.allocate(split_count, *shape)
        self.add(launch, source, partials)
        return partials if split_count == 1 else self.add(_sum_partials, partials)

    def add_adjoint_launch(
        self, launch: Callable[..., None], source: Register, shape: tuple[int, ...]
    ) -> Register:
        """Add a launch whose first operand is its result: an adjoint has its forward's parameters."""
        self.add(launch, target := self.allocate(*shape), source)
        return target

    def add_sum(self, terms: Iterator[Register], term_count: int) -> Register:
        """Add new tensors in order. `terms` adds each one's steps lazily, so that one exists at a time."""
        total, is_widened = next(terms), term_count > MAX_SINGLE_PRECISION_TERMS
        if is_widened:
            total = self.add(Tensor.to, total, torch.complex128)
        for term in terms:
            self.add(Tensor.add_, total, term)
        return self.add(Tensor.to, total, self.dtype) if is_widened else total

    @contextmanager
    def open_setup(self) -> Iterator[None]:
        """Record steps that run once for each value of `WEIGHTS`."""
        previous, self._current_steps = self._current_steps, self._setup_steps
        yield
        self._current_steps = previous

    def build(self, input_shape: tuple[int, ...], output: Register) -> StepList:
        live = {output}
        for step in reversed([*self._setup_steps, *self._steps]):
            step.released.extend({*step.operands, step.result} - live)
            live.update(step.operands)
        return StepList(self._setup_steps, self._steps, self._registers, input_shape, output)


def _sum_partials(partials: Tensor) -> Tensor:
    if len(partials) == 2:
        return partials[0] + partials[1]
    return torch.view_as_complex(torch.view_as_real(partials).sum(0))
