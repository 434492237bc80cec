"""`kernelmill ops`."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from service.cli.mill import ApiKey, Url, open_mill
from service.cli.options import option

Described = Mapping[str, Any]


def ops(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="OP", help="Ops to describe in full.", show_default=False),
    ] = None,
    dtype: Annotated[str | None, option("dtype", "Only those that accept it.", "DTYPE")] = None,
    as_json: Annotated[bool, option("json", "Print them as /v1/ops gives them.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """List the ops, or describe some."""
    from compiler.dtypes import parse_dtype
    from compiler.frontend.names import find_op

    wanted = {find_op(name).name for name in names or ()}
    with open_mill(url, api_key) as mill:
        chosen: list[Described] = [op for op in mill.ops() if not wanted or op["name"] in wanted]
    if dtype is not None:
        accepted = parse_dtype(dtype).name
        chosen = [op for op in chosen if accepted in op["dtypes"]]
    if as_json:
        print(json.dumps({"ops": chosen}, indent=2))
    elif wanted:
        print("\n\n".join(map(_in_full, chosen)))
    else:
        for op in chosen:
            print(f"{op['name'] + '(' + ', '.join(op['inputs']) + ')':<34} {op['summary']}")


def _in_full(op: Described) -> str:
    facts = {
        "dtypes": ", ".join(op["dtypes"]),
        "also called": ", ".join(op["aliases"]),
        "error bound": "that of its steps" if op["max_ulps"] is None else f"{op['max_ulps']} ulp",
    }
    for attr in op["attrs"]:
        default = "required" if attr["required"] else f"default {json.dumps(attr['default'])}"
        facts[f"{attr['name']}="] = f"{attr['description']} ({default})"
    lines = [f"  {label:<13} {text}" for label, text in facts.items() if text]
    return "\n".join([f"{op['name']}({', '.join(op['inputs'])}): {op['summary']}", *lines])
