"""Seeded programs with named sizes, and the ways in which each is run and checked."""

import contextlib
import functools

import numpy as np
import onnx

from compiler import pipeline
from compiler.backends import backend_for
from compiler.errors import ProgramError
from compiler.request import HOST, Limits, Operand, Program, Request
from compiler.targets import gpu_targets
from kernelmill import TensorType
from tests.both_devices import as_tuple
from tests.export.libraries import OK, Library, make, unpacked
from tests.onnx.graphs import reference
from tests.sizes.drawing import Drawing
from tests.sizes.steps import FLOAT, STEPS

_LIMITS = Limits().for_models()
# The other points are only planned, as generating code takes most of the time.
_POINTS_RUN = 3


class SizedProgram:
    """Even seeds are ONNX graphs. Odd ones are expressions, of which half are loaded as models."""

    def __init__(self, seed, most_names=5):
        self.seed, self.is_onnx = seed, seed % 2 == 0
        dtype = "float32" if self.is_onnx else ["float32", "float64", "int64"][seed % 3]
        d = self.drawing = Drawing(seed, dtype, most_names)
        length = d.pick(2, 2, 3, 3, 4, 6)
        while len(d.lines) < length:
            d.attempt(d.pick(*STEPS), d.latest if d.chance(0.8) else d.pick(*d.arrays))
        extra = [f"t{d.random.randrange(len(d.lines))}"] * d.chance(0.25)
        self.outputs = list(dict.fromkeys([*d.unused, *extra]))
        self.text = "\n".join([*d.lines, ", ".join(self.outputs)])
        # The first point that is planned decides which guards the later ones are tested by.
        self.points = d.random.sample(range(len(d.is_legal)), len(d.is_legal))
        print(f"seed {seed}", self.text, d.declared, list(d.weights), d.sizes, sep="\n")

    @functools.cached_property
    def graph(self):
        d, typed = self.drawing, onnx.helper.make_tensor_value_info
        graph = onnx.helper.make_graph(
            d.nodes,
            "main",
            [typed(name, FLOAT, shape) for name, shape in d.declared.items()],
            [typed(name, FLOAT, [None] * d.rank(name)) for name in self.outputs],
            [onnx.numpy_helper.from_array(x, k) for k, x in (d.weights | d.initializers).items()],
        )
        opsets = [onnx.helper.make_opsetid("", 21)]
        return onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def inputs(self, at):
        return {name: self.drawing.arrays[name][at] for name in self.drawing.declared}

    def load(self, engine, folder):
        d = self.drawing
        if self.is_onnx:
            onnx.save(self.graph, folder / "drawn.onnx")
            return engine.load(folder / "drawn.onnx")
        (folder / "drawn.py").write_text(self.text)
        types = {name: TensorType(d.dtype, shape) for name, shape in d.declared.items()}
        return engine.load(folder / "drawn.py", weights=d.weights or None, inputs=types)

    def check(self, run, points=None):
        """`run(at)` must give NumPy's outputs. Where NumPy refuses, it may answer or refuse."""
        for at in self.points[:_POINTS_RUN] if points is None else points:
            print("at", {name: size[at] for name, size in self.drawing.sizes.items()})
            if self.drawing.is_legal[at]:
                self._compare(as_tuple(run(at)), at)
            else:
                with contextlib.suppress(ProgramError):
                    run(at)

    def _compare(self, results, at):
        d = self.drawing
        largest = max(np.abs(x[at]).max(initial=1) for x in d.arrays.values())
        for got, name in zip(results, self.outputs, strict=True):
            tolerance = 0 if d.is_exact[name] else 200 * np.finfo(d.dtype).eps * largest
            np.testing.assert_allclose(got, d.arrays[name][at], 0, tolerance, strict=True)

    def check_graph(self):
        """ONNX Runtime confirms that the graph means what the text does."""
        self.check(lambda at: tuple(reference(self.graph, self.inputs(at))), [0])

    def check_on(self, engine, device, folder):
        """Gives the request for each point."""
        d = self.drawing
        if self.seed % 4 < 3:
            model = self.load(engine, folder)
            self.check(lambda at: model(self.inputs(at), device=device))
            stored = engine.loaded_models.find(model.reference)
            return lambda at: stored.request([Operand(shape=x.shape) for x in self._given(at)])

        def request(at):
            # Sizes that have no names become symbols too, once they have been seen to vary.
            shapes = d.declared if self.seed % 8 == 3 else {}
            names = {x: tuple(n if n in d.sizes else None for n in shapes[x]) for x in shapes}
            operands = [
                Operand(x, d.dtype, d.arrays[x][at].shape, size_names=names.get(x, ()))
                for x in (*d.declared, *d.weights)
            ]
            return Request(Program.of(expr=self.text), tuple(operands))

        def run(at):
            arrays = [*self._given(at), *d.weights.values()]
            return tuple(engine.execute(request(at), arrays, device).outputs)

        self.check(run)
        return request

    def _given(self, at):
        return list(self.inputs(at).values())

    def check_plans(self, request, with_ptx):
        """Plans each point for the CPU and for one GPU, and lowers the first to PTX."""
        target = gpu_targets()[self.seed // 8 % len(gpu_targets())]
        requests = [request(at) for at in self.points if self.drawing.is_legal[at]]
        plans = [pipeline.plan(x, where, _LIMITS) for where in (target, HOST) for x in requests]
        if with_ptx:
            module = backend_for(target).emit(list(map(pipeline.scalarised, plans[0].kernels)))
            assert backend_for(target).ptx(module).count(".entry") == len(plans[0].kernels)

    def check_export(self, engine, folder):
        d, model = self.drawing, self.load(engine, folder)
        folder = unpacked(engine.export(model, name="drawn"), folder / "library")
        make(folder, "CFLAGS=-O0")
        names = list(dict.fromkeys(n for x in d.declared.values() for n in x if n in d.sizes))

        def run(at):
            outputs = tuple(np.full(d.arrays[x][at].shape, 77, d.dtype) for x in self.outputs)
            sizes = [d.sizes[name][at] for name in names]
            assert library.run(library.handle, [*self._given(at), *outputs], sizes) == OK
            return outputs

        with Library(folder, "drawn") as library:
            self.check(run, [at for at in self.points if d.is_legal[at]])
