"""The engine, which routes, workers, the command line and the benchmarks all go through."""

import io
from typing import TYPE_CHECKING, Any, cast

from compiler import pipeline
from compiler.caching import cached_property
from compiler.plan import Plan
from compiler.request import Request
from compiler.targets import parse_target
from kernelmill import bodies
from kernelmill.mill import Jitting
from kernelmill.model_files import Examples, model_files
from kernelmill.models import Model
from kernelmill.program_files import DeclaredInputs, Weights
from service.executor.compilation import Compilation, Compiled
from service.executor.executor import Executor
from service.system.deadline import NO_DEADLINE, Deadline

# Models are imported on first use, as that is slow and many programs have none.
if TYPE_CHECKING:
    from service.models.loaded import LoadedModels

DEFAULT_TARGET = "sm_80"


class Engine(Executor, Jitting):
    """A `kernelmill.Mill` in this process. Thread-safe.

    By default it compiles in this process, caches in the folder that a service does, and has no
    GPU. With `gpu="auto"` it opens one if there is one.
    """

    def load(
        self,
        program: object,
        *,
        name: str | None = None,
        weights: Weights | None = None,
        inputs: DeclaredInputs | None = None,
        precision: str | None = None,
        warm: Examples | None = None,
        batching: bool | None = None,
    ) -> Model:
        """Read a model's files into this engine's memory, as the next version of `name`."""
        with model_files(program, name, weights, inputs, precision, warm, batching) as files:
            return self.loaded_models.load(files)

    def model(self, name: str) -> Model:
        """A model that this engine has loaded: its latest version, or "name:version"."""
        return self.loaded_models.model(name)

    @cached_property
    def loaded_models(self) -> "LoadedModels":
        from service.models.loaded import LoadedModels

        # Threads that race here must all get the same one.
        return cast(LoadedModels, vars(self).setdefault("loaded_models", LoadedModels(self)))

    def export(
        self, program: bodies.ProgramLike, inputs: bodies.Inputs = (), **options: Any
    ) -> bytes:
        """As `Client.export`: a C library's folder, as a zip."""
        from service.models.exporting import write_export

        body, file = bodies.export_body(program, inputs, **options), io.BytesIO()
        model = self.loaded_models.find(body["model"]) if "model" in body else None
        write_export(body, model, file, self.compiler, self.limits, NO_DEADLINE)
        return file.getvalue()

    def compile(self, request: Request, target: str | None = None) -> Compiled:
        """The GPU kernel for a request. The target may have any spelling, or be left out."""
        return self.compile_plan(self.plan(request, self._gpu_target(target)))

    def compile_plan(self, plan: Plan, deadline: Deadline = NO_DEADLINE) -> Compiled:
        plan.check_whole()
        return Compilation(plan, self.cache, self.compiler, deadline).module()

    def explain(
        self, request: Request, target: str | None = None, deadline: Deadline = NO_DEADLINE
    ) -> dict[str, str]:
        """Each stage of the lowering, as text."""
        plan = self.plan(request, self._gpu_target(target))
        return self.compiler.call(pipeline.explain, plan, deadline)

    def _gpu_target(self, spelling: str | None) -> str:
        if spelling is not None:
            return parse_target(spelling)
        return self.gpu.target if self.gpu else DEFAULT_TARGET
