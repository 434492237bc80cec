"""`kernelmill warm`."""

from typing import Annotated

from service.cli.mill import check_linux
from service.cli.options import CacheDir, Redis, option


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
) -> None:
    """Compile kernels into the shared cache ahead of time, on all cores.

    Each option may be repeated, or list several values with commas.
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
        redis=redis, cache_dir=cache_dir, compile_processes=usable_cores(), target=DEFAULT_TARGET
    )
    plans = choose_plans(_split(op), _split(dtype), _split(target) or [DEFAULT_TARGET])
    with pooled_engine(settings) as engine:
        results = compile_all(engine, plans, threads=2 * settings.compile_processes)
        console = Console(stderr=True)
        bar = track(
            results, "Compiling", len(plans), console=console, disable=not console.is_terminal
        )
        cached = collections.Counter(bar)
    print(f"{len(plans)} kernels: {cached[False]} compiled, {cached[True]} already cached")


def _split(values: list[str] | None) -> list[str]:
    return [word for value in values or () for word in value.replace(",", " ").split()]
