"""A library's header, which documents each argument's type and shape."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler.dtypes import BFLOAT16, BOOLEAN, FLOAT16, DType
from compiler.export.names import parameter_names
from compiler.export.sources import filled
from compiler.ir.sizes import Function, Symbolic
from compiler.plan import Tensor

_NOTATION: dict[Function, str] = {
    "symbol": "{}",
    "floordiv": "floor(({}) / ({}))",
    "mod": "(({}) mod ({}))",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "bit_length": "bit_length({})",
    "power_of_two": "2^({})",
}
_LAYOUTS = {
    "bool": ", a byte each: 0 or 1",
    "float16": ", as its bits",
    "bfloat16": ", as its bits",
    "complex64": ", each a real part and an imaginary part",
    "complex128": ", each a real part and an imaginary part",
}

_CPU_CREATE = "`threads` is how many share the work, with 0 for all cores."
_GPU_CREATE = """It uses the calling thread's CUDA context or, if there is none, the primary
 * context of the card numbered `device`."""
_CPU_RUN = "Large outputs are written quickest if they are aligned to 16 bytes."
_GPU_RUN = """Buffers are device addresses, aligned to 16 bytes. The work is queued on `stream`, a
 * CUstream or cudaStream_t. It is waited for only if the program can fail, as by an index, or
 * loops or branches. Finish a handle's work on one stream before you give it another."""


class Signature(NamedTuple):
    """What `run` takes: the inputs that are not weights, the outputs, then the named sizes."""

    library: str
    is_gpu: bool
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    sizes: Sequence[str]

    @property
    def generic_names(self) -> list[str]:
        """Names for the arguments, such as input0, that hold none of the user's text."""
        counts = {"input": len(self.inputs), "output": len(self.outputs), "size": len(self.sizes)}
        return [f"{stem}{number}" for stem, count in counts.items() for number in range(count)]

    def declaration(self, names: Sequence[str]) -> str:
        types = [f"const {_c_type(x.dtype)} *" for x in self.inputs]
        types += [f"{_c_type(x.dtype)} *" for x in self.outputs] + ["int64_t "] * len(self.sizes)
        parameters = [f"{self.library}_t *self", *map(str.__add__, types, names)]
        parameters += ["void *stream"] * self.is_gpu
        start = f"int {self.library}_run("
        is_long = len(start + ", ".join(parameters)) > 98
        return start + (",\n" + " " * len(start) if is_long else ", ").join(parameters) + ")"


def header(signature: Signature, targets: Sequence[str]) -> str:
    library, is_gpu, inputs, outputs, sizes = signature
    tensors = [*inputs, *outputs]
    names = parameter_names([*(x.name for x in tensors), *sizes], signature.generic_names, library)
    symbols, width = dict(zip(sizes, names[len(tensors) :], strict=True)), max(map(len, names))
    rows = [
        f" *   {name:{width}}  {'in ' if at < len(inputs) else 'out'}  "
        f"{x.dtype}[{', '.join(_formula(size, symbols) for size in x.shape or ())}]"
        + _LAYOUTS.get(x.dtype.name, "")
        for at, (name, x) in enumerate(zip(names, tensors, strict=False))
    ]
    return filled(
        "library.h",
        library,
        targets=", ".join(targets),
        arguments="\n".join(rows),
        run=signature.declaration(names),
        hide_macros="\n".join(f'#pragma push_macro("{name}")\n#undef {name}' for name in names),
        restore_macros="\n".join(f'#pragma pop_macro("{name}")' for name in names),
        option="device" if is_gpu else "threads",
        create_notes=_GPU_CREATE if is_gpu else _CPU_CREATE,
        run_notes=_GPU_RUN if is_gpu else _CPU_RUN,
    )


def _c_type(dtype: DType) -> str:
    if dtype is BOOLEAN or dtype in (FLOAT16, BFLOAT16):
        return f"{dtype.unsigned}_t"
    return f"{dtype}_t" if dtype.is_integer else "float" if dtype.part.bits == 32 else "double"


def _formula(size: int, symbols: Mapping[str, str]) -> str:
    if not isinstance(size, Symbolic):
        return str(size)

    def atom(number: int) -> str:
        function, operands, _, _ = size.trace.atoms[number]
        assert not callable(function)
        texts = [symbols[x] if function == "symbol" else _formula(x, symbols) for x in operands]
        return _NOTATION[function].format(*texts)

    terms = [
        " * ".join([str(factor)] * (factor != 1 or not monomial) + list(map(atom, monomial)))
        for monomial, factor in sorted(size.terms.items(), key=lambda term: -len(term[0]))
    ]
    return " + ".join(terms).replace("+ -1 * ", "- ").replace("+ -", "- ")
