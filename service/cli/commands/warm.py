"""`kernelmill warm`."""

from typing import TYPE_CHECKING, Annotated

from service.cli.mill import check_linux
from service.cli.options import CacheDir, Redis, option
from service.errors import UsageError

if TYPE_CHECKING:
    from service.settings import Settings


def warm(
    redis: Redis = None,
    cache_dir: CacheDir = None,
    target: Annotated[
        list[str] | None, option("target", "Default: sm_80. `all` is every one.", "SM")
    ] = None,
    op: Annotated[list[str] | None, option("op", "Default: every elementwise op.", "OP")] = None,
    dtype: Annotated[
        list[str] | None, option("dtype", "Default: all that each op accepts.", "DTYPE")
    ] = None,
    model: Annotated[
        list[str] | None, option("model", "A stored model, in place of ops.", "NAME")
    ] = None,
    shape: Annotated[
        list[str] | None,
        option("shape", "A model's sizes, as 1x128 or N=1,L=128. Default: its own.", "SIZES"),
    ] = None,
    store: Annotated[
        str | None, option("store", "The model store, as for `serve`.", "DIR|URL")
    ] = None,
) -> None:
    """Compile kernels into the shared cache ahead of time, on all cores.

    Each option may be repeated and, but for --shape, list several values with commas.
    """
    check_linux("warm")
    import collections

    from rich.console import Console
    from rich.progress import track

    from service.engine import DEFAULT_TARGET
    from service.engine.warming import choose_plans, compile_all
    from service.factory import pooled_engine
    from service.settings import Settings
    from service.system.resources import usable_cores

    # Here KERNELMILL_TARGET may be a list, so it is kept from the setting of that name.
    settings = Settings.load(
        redis=redis,
        store=store,
        cache_dir=cache_dir,
        compile_processes=usable_cores(),
        target=DEFAULT_TARGET,
    )
    if model and (op or dtype):
        raise UsageError("give --model, or --op and --dtype, but not both")
    if shape and not model:
        raise UsageError("--shape goes with --model")
    if model:
        return _warm_models(settings, _split(model), shape or [], _split(target))
    plans = choose_plans(_split(op), _split(dtype), _split(target) or [DEFAULT_TARGET])
    with pooled_engine(settings) as engine:
        results = compile_all(engine, plans, threads=2 * settings.compile_processes)
        console = Console(stderr=True)
        bar = track(
            results, "Compiling", len(plans), console=console, disable=not console.is_terminal
        )
        cached = collections.Counter(bar)
    print(f"{len(plans)} kernels: {cached[False]} compiled, {cached[True]} already cached")


def _warm_models(
    settings: "Settings", names: list[str], shapes: list[str], targets: list[str]
) -> None:
    """Compile stored models for this machine's CPU and GPU, and for GPUs of those targets."""
    import json

    from service.cli.arguments.tensor_types import read_example
    from service.devices.cuda.device import current_gpu
    from service.engine.warming import check_kept, chosen_targets
    from service.factory import pooled_engine
    from service.model_store.store import ModelStore
    from service.models import examples
    from service.models.names import Reference
    from service.system.deadline import NO_DEADLINE

    given, gpus = json.dumps(list(map(read_example, shapes))), chosen_targets(targets)
    with pooled_engine(settings, current_gpu) as engine:
        store = ModelStore(settings, engine.cache)
        for reference in map(Reference.parse, names):
            if (found := store.open(reference.name, store.find(reference).version)) is None:
                raise reference.not_found([])
            inputs, own = found.signature.inputs, found.signature.warm
            chosen = (
                examples.parse_examples(given, inputs) or own or [examples.usual_example(inputs)]
            )
            examples.check_examples(found, chosen, settings.limits.for_models(), NO_DEADLINE)
            examples.run_examples(engine, found, chosen)
            for request, values in examples.calls(found, chosen):
                for target in gpus:
                    plan = engine.plan_execution(request, target, dict(enumerate(values)))
                    if not plan.is_probe:
                        engine.compile_plan(plan)
            check_kept(engine)
            print(f"{found.reference}: warmed for {', '.join([*engine.weights, *gpus])}")


def _split(values: list[str] | None) -> list[str]:
    return [word for value in values or () for word in value.replace(",", " ").split()]
