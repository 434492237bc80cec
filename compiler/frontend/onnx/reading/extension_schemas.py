"""Schemas for ONNX Runtime's own ops, which the `onnx` package does not know.

Each is read from the signature of the function that defines the op, so an input or an attribute
that the function does not take is refused by name when the model is imported.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

import onnx
from onnx.defs import OpSchema

from compiler.frontend.onnx.ops.table import EXTENSION_OPS, LAST_OPSET, NODE_PARAMETERS

_Option = OpSchema.FormalParameterOption
_ATTRIBUTE_TYPES: dict[Any, OpSchema.AttrType] = {
    int: OpSchema.AttrType.INT,
    float: OpSchema.AttrType.FLOAT,
    str: OpSchema.AttrType.STRING,
    list[int]: OpSchema.AttrType.INTS,
    list[float]: OpSchema.AttrType.FLOATS,
}


@functools.cache
def extension_schema(name: str) -> OpSchema:
    define, _, like = EXTENSION_OPS[name]
    attributes = _attributes(define)
    if callable(like):
        attributes |= _attributes(like)
    elif like:
        attributes |= onnx.defs.get_schema(like, LAST_OPSET).attributes
    inputs = []
    for parameter in inspect.signature(define).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            option = _Option.Variadic
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            is_optional = types.NoneType in _alternatives(parameter.annotation)
            option = _Option.Optional if is_optional else _Option.Single
        else:
            continue
        inputs.append(_formal(parameter.name, option))
    outputs = [_formal("results", _Option.Variadic)]
    return OpSchema(name, "", 1, inputs=inputs, outputs=outputs, attributes=[*attributes.values()])


def _attributes(function: Callable[..., Any]) -> dict[str, OpSchema.Attribute]:
    return {
        name: OpSchema.Attribute(
            name, _ATTRIBUTE_TYPES[_alternatives(x.annotation)[0]], required=x.default is x.empty
        )
        for name, x in inspect.signature(function).parameters.items()
        if x.kind is x.KEYWORD_ONLY and name not in NODE_PARAMETERS
    }


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def _formal(name: str, option: OpSchema.FormalParameterOption) -> OpSchema.FormalParameter:
    return OpSchema.FormalParameter(name, "tensor(float)", param_option=option)
