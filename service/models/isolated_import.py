"""Running an importer in a child process, for formats whose library crashes on a damaged file."""

from multiprocessing.connection import Connection

from compiler.errors import ProgramError
from compiler.frontend.model import ModelDefinition, TensorSpec, WeightFiles
from compiler.request import Limits
from service.models.formats import importer_for
from service.system.supervisor import ChildDiedError, Supervisor


def import_in_child(
    file_name: str,
    source: memoryview,
    files: WeightFiles,
    declared: tuple[TensorSpec, ...] | None,
    limits: Limits,
) -> ModelDefinition:
    others = {name: bytes(data) for name, data in files.others.items()}
    child = Supervisor("a model's import", _serve)
    try:
        left_out = dict(files.left_out)
        child.send((file_name, bytes(source), files.arrays, others, left_out, declared, limits))
        result: ModelDefinition | ProgramError = child.receive()
    except ChildDiedError as error:
        raise ProgramError(
            f"the process that read the model ended ({error}): the file is damaged"
        ) from None
    finally:
        child.end()
    if isinstance(result, ProgramError):
        raise result
    return result


def _serve(connection: Connection) -> None:
    file_name, source, arrays, others, left_out, declared, limits = connection.recv()
    files = WeightFiles(arrays, {name: memoryview(data) for name, data in others.items()}, left_out)
    try:
        connection.send(importer_for(file_name)(memoryview(source), files, declared, limits))
    except ProgramError as error:
        connection.send(error)
