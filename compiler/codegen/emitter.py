"""Turning values into LLVM instructions, for either target.

Schedules do their index arithmetic with the same `Value`s as bodies. A value is written when it is
first needed, once, in the outermost loop that has its operands, so no LLVM pass has to run.
"""

from collections.abc import Callable, Iterable, Sequence

from compiler.codegen.function import UNIFORM, Function, Lanes, llvm_type
from compiler.codegen.instructions import constant, instruction
from compiler.codegen.pointer import Pointer
from compiler.dtypes import BOOLEAN, INT32, DType
from compiler.ir.control import Branch, Loop, eager_operands
from compiler.ir.machine import select
from compiler.ir.rewrite import substitute, walk
from compiler.ir.value import Value, ValueLike, const, node, unify

State = Sequence[Value]

# A rare path longer than this is written once, in a loop over the copies.
_SHORT_PATH = 12


class Emitter(Function):
    """Writes values and control flow. A target's subclass supplies the parts that differ."""

    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[str, Value] = {}

    def register(self, dtype: DType, names: list[str], width: int = 1) -> Value:
        """A value for registers that are already written."""
        value = node("register", dtype, (), self.fresh())
        self.bind(value, names, width)
        return value

    def names(self, value: Value, lanes: Lanes = UNIFORM) -> list[str]:
        """One operand for each copy of `lanes`, with a uniform value repeated to fill them."""
        if value.op == "const":
            return [constant(value.dtype, value.attr, lanes.width)] * lanes.copies
        if value not in self.bound:
            self.emit([value])
        bundle = self.bound[value]
        if bundle.width < lanes.width:
            if (value, lanes.width) not in self.bound:
                with self.hoisted(bundle.depth):
                    splats = [self._splat(value.dtype, name, lanes.width) for name in bundle.names]
                    self.bind((value, lanes.width), splats, lanes.width)
            bundle = self.bound[value, lanes.width]
        return list(bundle.names) * (lanes.copies // len(bundle.names))

    def typed(self, value: Value) -> str:
        """A uniform value as an operand, with its type in front."""
        return f"{llvm_type(value.dtype)} {self.names(value)[0]}"

    def lanes_of(self, *values: Value) -> Lanes:
        """Write the values, and give the lanes that cover them all."""
        self.emit(values)
        lanes = UNIFORM
        for value in values:
            lanes = lanes if value.op == "const" else lanes.covering(self.bound[value].lanes)
        return lanes

    def depth_of(self, *values: Value) -> int:
        """Write the values, and give the depth of the outermost scope that has them all."""
        self.emit(values)
        return max((self.bound[x].depth for x in values if x.op != "const"), default=0)

    def pieces(self, value: Value, lanes: Lanes) -> list[Value]:
        """Each copy as a value of its own."""
        names = self.names(value, lanes)
        with self.hoisted(self.depth_of(value)):
            return [self.register(value.dtype, [name], lanes.width) for name in names]

    def join(self, values: Sequence[Value], lanes: Lanes = UNIFORM) -> Value:
        """Values of `lanes` each, side by side as the copies of one value."""
        self.emit(values)
        names = [name for value in values for name in self.names(value, lanes)]
        with self.hoisted(self.depth_of(*values)):
            return self.register(values[0].dtype, names, lanes.width)

    def emit(self, roots: Iterable[Value]) -> None:
        """Write the roots, and whatever they need apart from what only rare paths and loops do."""
        roots = [root for root in roots if root not in self.bound and root.op != "const"]
        if not roots:
            return
        order = walk(roots, self.bound)
        has_regions = any(value.op == "result" for value in order)
        eager = set(walk(roots, self.bound, eager_operands) if has_regions else order)
        placed: dict[Value, tuple[int, Lanes]] = {}
        for value in order:
            depth, lanes = 0, UNIFORM
            for arg in value.args:
                bundle = self.bound.get(arg)
                arg_depth, arg_lanes = (bundle.depth, bundle.lanes) if bundle else placed[arg]
                depth, lanes = max(depth, arg_depth), lanes.covering(arg_lanes)
            placed[value] = depth, lanes
            if value in eager and value.op != "const" and value not in self.bound:
                with self.hoisted(depth):
                    self._write(value, lanes)

    def _write(self, value: Value, lanes: Lanes) -> None:
        if value.op in ("cond", "loop"):
            results = (
                self._branch(value, lanes) if value.op == "cond" else self._repeat(value, lanes)
            )
            for index, result in enumerate(results):
                self.bind((value, index), self.names(result, lanes), lanes.width)
            self.bind(value, [""] * lanes.copies, lanes.width)
        elif value.op == "result":
            self.bind(value, list(self.bound[value.args[0], value.attr].names), lanes.width)
        elif value.op == "lookup":
            self.bind(value, self.lookup(value, lanes), lanes.width)
        else:
            copies = zip(*(self.names(arg, lanes) for arg in value.args), strict=True)
            names = [self.instruction(value, list(operands), lanes.width) for operands in copies]
            self.bind(value, names, lanes.width)

    def instruction(self, value: Value, operands: list[str], width: int) -> str:
        return instruction(self, value, operands, width)

    def _splat(self, dtype: DType, name: str, width: int) -> str:
        vector = llvm_type(dtype, width)
        first = self.assign(f"insertelement {vector} poison, {llvm_type(dtype)} {name}, i32 0")
        return self.assign(
            f"shufflevector {vector} {first}, {vector} poison, <{width} x i32> zeroinitializer"
        )

    def any(self, condition: Value) -> Value:
        """Whether the condition holds in any lane, as a uniform value."""
        lanes = self.lanes_of(condition)
        first, *others = self.pieces(condition, lanes)
        for other in others:
            first |= other
        if lanes.width == 1:
            return first
        (mask,) = self.names(first, lanes.single)
        found = self.assign(f"call i1 @llvm.vector.reduce.or(<{lanes.width} x i1> {mask})")
        return self.register(BOOLEAN, [found])

    def vote(self, condition: Value) -> Value:
        """`any`, over all the threads that have to take a branch together."""
        return self.any(condition)

    def _branch(self, group: Value, lanes: Lanes) -> State:
        condition, rare, usual = Branch.of(group)

        def mixed() -> State:
            chosen = [select(condition, *pair) for pair in zip(rare, usual, strict=True)]
            return self.rolled(chosen, lanes) if self.size(rare) > _SHORT_PATH else chosen

        return self.when(self.any(condition), mixed, lambda: usual, lanes, likely=False)

    def _repeat(self, group: Value, lanes: Lanes) -> State:
        loop = Loop.of(group)
        trips: int | None = group.attr

        def at(values: State, trip: Value, state: State) -> State:
            return substitute(
                values,
                dict(zip((loop.trip, *loop.carried), (trip, *state), strict=True)),
                self.bound,
            )

        def going(trip: Value, *state: Value) -> Value:
            if trips is None:
                return self.any(at([loop.going], trip, state)[0])
            if loop.going.op == "const":
                return trip < trips
            return (trip < trips) & self.any(at([loop.going], trip, state)[0])

        def step(trip: Value, *state: Value) -> State:
            unfinished, *following = at([loop.going, *loop.following], trip, state)
            if loop.going.op == "const" or trips is None:
                return following
            return [select(unfinished, *pair) for pair in zip(following, state, strict=True)]

        return self.repeat(
            const(0, INT32), going, _counted(step, 1), loop.initial, lanes, compact=True
        )

    def size(self, values: Iterable[Value]) -> int:
        """How many instructions are still to be written for `values`, in each copy."""
        return sum(1 for value in walk(values, self.bound) if value.args)

    def usual_size(self, values: Iterable[Value]) -> int:
        """As `size`, but leaving out rare paths and the bodies of loops."""
        return sum(1 for value in walk(values, self.bound, eager_operands) if value.args)

    def rolled(self, values: State, lanes: Lanes) -> State:
        """Compute `values` one copy at a time, in a loop that rotates the registers."""
        order = walk(values, self.bound)
        reached = dict.fromkeys([*values, *(arg for value in order for arg in value.args)])
        inputs = [x for x in reached if x in self.bound and len(self.bound[x].names) > 1]
        # A group's results are registers of their own, so they stand in for it.
        groups = [x for x in inputs if x.op in ("cond", "loop")]
        if groups:
            self.emit([x for x in order if x.op == "result" and x.args[0] in groups])
            return self.rolled(values, lanes)
        if not inputs:
            return values
        copies = lanes.copies

        def rows(state: State) -> list[State]:
            return [state[start : start + copies] for start in range(0, len(state), copies)]

        def step(_copy: Value, *state: Value) -> State:
            queues = rows(state)
            firsts = [queue[0] for queue in queues[: len(inputs)]]
            results = substitute(values, dict(zip(inputs, firsts, strict=True)), self.bound)
            lasts = [*(queue[-1] for queue in queues[: len(inputs)]), *results]
            return [
                x for queue, last in zip(queues, lasts, strict=True) for x in (*queue[1:], last)
            ]

        initial = [piece for x in inputs for piece in self.pieces(x, lanes)]
        initial += [
            self.register(x.dtype, ["undef"], lanes.width) for x in values for _ in range(copies)
        ]
        final = self.loop(const(0, INT32), copies, 1, step, initial, lanes.single, compact=True)
        return [self.join(queue, lanes.single) for queue in rows(final)[len(inputs) :]]

    def loop(
        self,
        start: ValueLike,
        stop: ValueLike,
        stride: ValueLike,
        body: Callable[..., State | None],
        state: State = (),
        lanes: Lanes = UNIFORM,
        compact: bool = False,
    ) -> State:
        """Write a loop of `state = body(index, *state)` over range(start, stop, stride)."""
        first, end, _ = unify(start, stop, stride)
        return self.repeat(
            first, lambda index, *_: index < end, _counted(body, stride), state, lanes, compact
        )

    def repeat(
        self,
        start: Value,
        going: Callable[..., Value],
        body: Callable[..., State],
        state: State,
        lanes: Lanes,
        compact: bool = False,
    ) -> State:
        """Write a loop of `index, *state = body(index, *state)` while `going(index, *state)`.

        It gives the last state, without the index. `compact` forbids LLVM to unroll the loop.
        """
        shapes = [UNIFORM, *[lanes] * len(state)]
        initial = [start, *state]
        self.emit(initial)
        entering = [self.names(x, shape) for x, shape in zip(initial, shapes, strict=True)]
        phis = [[self.fresh() for _ in names] for names in entering]
        head, inside, after = (self.fresh(stem) for stem in ("head", "body", "after"))

        def variables() -> list[Value]:
            return [
                self.register(x.dtype, names, shape.width)
                for x, names, shape in zip(initial, phis, shapes, strict=True)
            ]

        with self.nested(head, lazy=False) as scope:
            current = variables()
            self.do(f"br {self.typed(going(*current))}, label %{inside}, label %{after}")
            self.begin(inside)
            following = body(*current)
            self.emit(following)
            returning = [self.names(x, shape) for x, shape in zip(following, shapes, strict=True)]
            self.do(f"br label %{head}" + (self._no_unrolling() if compact else ""))
        before = self.scopes[-1].block
        scope.lines[1:1] = [
            f"  {phi} = phi {llvm_type(x.dtype, shape.width)} "
            f"[{first}, %{before}], [{later}, %{scope.block}]"
            for x, shape, *names in zip(initial, shapes, phis, entering, returning, strict=True)
            for phi, first, later in zip(*names, strict=True)
        ]
        self.do(f"br label %{head}")
        self.append(scope)
        self.begin(after)
        return variables()[1:]

    def _no_unrolling(self) -> str:
        self.globals["!0"] = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'
        return ", !llvm.loop !0"

    def when(
        self,
        condition: Value,
        then: Callable[[], State | None],
        otherwise: Callable[[], State | None] = lambda: None,
        lanes: Lanes = UNIFORM,
        likely: bool = True,
    ) -> State:
        """Write a branch on a uniform condition, and give the values of the arm that it takes."""
        test, after = self.typed(condition), self.fresh("after")
        arms = []
        for arm in (then, otherwise):
            label = self.fresh("arm")
            with self.nested(label, lazy=True) as scope:
                results = arm() or ()
                self.emit(results)
                arms.append((label, scope, [self.names(x, lanes) for x in results]))
                self.do(f"br label %{after}")
        (yes, yes_scope, yes_names), (no, no_scope, no_names) = arms
        weights = "" if likely else ', !prof !{!"branch_weights", i32 1, i32 100}'
        self.do(f"br {test}, label %{yes}, label %{no}{weights}")
        self.append(yes_scope)
        self.append(no_scope)
        self.begin(after)
        merged = []
        for result, *names in zip(results, yes_names, no_names, strict=True):
            kind = llvm_type(result.dtype, lanes.width)
            phis = [
                self.assign(f"phi {kind} [{x}, %{yes_scope.block}], [{y}, %{no_scope.block}]")
                for x, y in zip(*names, strict=True)
            ]
            merged.append(self.register(result.dtype, phis, lanes.width))
        return merged

    def divide(self, index: Value, divisor: str) -> tuple[Value, Value]:
        """The quotient and remainder of an index that is not negative by the named argument."""
        quotient = self.quotient(index, divisor)
        return quotient, index - quotient * self.arguments[divisor]

    def quotient(self, index: Value, divisor: str) -> Value:
        raise NotImplementedError

    def lookup(self, value: Value, lanes: Lanes) -> list[str]:
        """The registers of a `lookup` in a constant table."""
        raise NotImplementedError

    def byte_lookup(self, table: Pointer, index: Value) -> Value:
        """The elements of a table of 256 bytes, at the bits of each lane's byte."""
        raise NotImplementedError

    def masked_load(
        self, pointer: Pointer, index: Value, lanes: Lanes, mask: Value, copy: int
    ) -> str:
        """Load one copy's register. The lanes outside the mask hold anything."""
        raise NotImplementedError

    def masked_store(
        self, pointer: Pointer, index: Value, value: str, lanes: Lanes, mask: Value, copy: int
    ) -> None:
        raise NotImplementedError

    def stream(self, pointer: Pointer, store: str, size: int) -> None:
        """Finish a store of `size` bytes, at a multiple of that, so that it bypasses the cache."""
        raise NotImplementedError

    def compute(self, values: State) -> State:
        """Write a body's results together, so that none is computed twice on a rare path."""
        self.emit(values)
        return values

    def legal(self, value: Value) -> Value | None:
        """A rewrite rule for the ops of a body that this target does better another way."""
        raise NotImplementedError


def _counted(body: Callable[..., State | None], stride: ValueLike) -> Callable[..., State]:
    return lambda index, *state: [index + stride, *(body(index, *state) or ())]
