"""The formats that a model's program may have."""

import pkgutil
from pathlib import PurePath

from compiler.errors import ProgramError, quoted
from compiler.frontend.model import Importer

# Importers are given by name, so that only the library of the format in use is loaded.
IMPORTERS = {
    ".onnx": "compiler.frontend.onnx.importer:import_onnx",
    ".py": "service.models.expression:import_expression",
    ".mlir": "compiler.frontend.stablehlo.importer:import_stablehlo",
    ".mlirbc": "compiler.frontend.stablehlo.importer:import_stablehlo",
}


def is_program_file(file_name: str) -> bool:
    return PurePath(file_name).suffix.lower() in IMPORTERS


def has_external_data(file_name: str) -> bool:
    """Whether the program points into the files that come with it, whatever they are called."""
    return PurePath(file_name).suffix.lower() == ".onnx"


def may_crash(file_name: str) -> bool:
    """Whether its reader can crash, as MLIR's does on damaged bytecode of either ending."""
    return PurePath(file_name).suffix.lower() in (".mlir", ".mlirbc")


def check_program_file(file_name: str) -> None:
    if not is_program_file(file_name):
        raise ProgramError(
            f"a program's file name gives its format, and {quoted(file_name)} ends with none of "
            f"{', '.join(IMPORTERS)}"
        )


def importer_for(file_name: str) -> Importer:
    check_program_file(file_name)
    importer: Importer = pkgutil.resolve_name(IMPORTERS[PurePath(file_name).suffix.lower()])
    return importer
