"""Every setting. Each is read from `KERNELMILL_<NAME>` unless the command line gives it."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import platformdirs
from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from compiler.request import Limits
from compiler.targets import parse_target
from kernel_cache import defaults
from kernel_cache.cache import MEMORY_BYTES, KernelCache
from kernel_cache.store import SharedTier
from service.errors import UsageError
from service.system.resources import usable_cores, usable_memory

PREFIX = "KERNELMILL_"

Bytes = Annotated[ByteSize, Field(gt=0)]  # A number, or one with a unit: 64MiB.
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=10**9)]
LogLevel = Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(str.upper)]

_MIB, _GIB = 2**20, 2**30
_DEFAULT_LIMITS = Limits()


def _half_of_memory() -> ByteSize:
    """Half of the memory that this process may use, and at most 8 GiB."""
    return ByteSize(min(usable_memory() // 2, 8 * _GIB))


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    api_keys: SecretStr | None = None
    run_keys: SecretStr | None = None
    root_path: str = ""
    target: str | None = None
    require_gpu: bool = False
    gpu_self_check: bool = True
    log_level: LogLevel = "INFO"

    redis: SecretStr | None = None
    cache_dir: Path = Field(default_factory=defaults.usual_folder)
    cache_memory_bytes: Bytes = ByteSize(MEMORY_BYTES)
    cache_disk_bytes: Bytes = ByteSize(defaults.DISK_BYTES)
    cache_ttl_seconds: Seconds = defaults.TTL_SECONDS

    store: str = Field(default_factory=lambda: platformdirs.user_data_dir("kernelmill"))
    max_model_bytes: Bytes = ByteSize(16 * _GIB)
    import_seconds: Annotated[float, Field(gt=0, le=10**4)] = 600

    lease_seconds: Annotated[float, Field(ge=1, le=600)] = 5

    compile_processes: Count = Field(default_factory=lambda: min(usable_cores(), 4))
    cpu_threads: Count | None = None

    max_json_bytes: Bytes = ByteSize(64 * _MIB)
    max_binary_bytes: Bytes = ByteSize(2 * _GIB)
    max_output_bytes: Bytes = ByteSize(4 * _GIB)
    max_rank: Annotated[int, Field(gt=0, le=32)] = _DEFAULT_LIMITS.rank
    max_operands: Annotated[int, Field(gt=0, le=256)] = _DEFAULT_LIMITS.operands
    max_expression_bytes: Bytes = ByteSize(_DEFAULT_LIMITS.expression_bytes)
    max_expression_ops: Count = _DEFAULT_LIMITS.expression_ops
    max_scalar_instructions: Count = _DEFAULT_LIMITS.scalar_instructions
    max_bytes_in_flight: Bytes = Field(default_factory=_half_of_memory)
    max_kept_bytes: Bytes | None = None
    tensor_idle_seconds: Seconds = 600
    max_queue_depth: Count = 256
    compile_seconds: Seconds = 30
    execute_seconds: Seconds = 60
    stall_seconds: Annotated[float, Field(gt=0, le=10**6)] = 30
    min_bytes_per_second: Bytes = ByteSize(32 * 1024)

    @classmethod
    def load(cls, **options: Any) -> "Settings":
        """The options that are not None, over the environment. No error repeats a secret."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ")
            name = str(first["loc"][0])
            raise UsageError(f"bad setting {name} ({PREFIX}{name.upper()}): {reason}") from None

    @property
    def keys(self) -> list[str]:
        """The API keys, and the keys that may only run programs."""
        return _split_keys(self.api_keys) + self.keys_that_only_run

    @property
    def keys_that_only_run(self) -> list[str]:
        return _split_keys(self.run_keys)

    @property
    def limits(self) -> Limits:
        return Limits(
            rank=self.max_rank,
            operands=self.max_operands,
            expression_bytes=int(self.max_expression_bytes),
            expression_ops=self.max_expression_ops,
            scalar_instructions=self.max_scalar_instructions,
        )

    @property
    def cache_wait_seconds(self) -> float:
        """How long to wait for another process's compile, which may first wait for a compiler."""
        return 2 * self.compile_seconds

    def open_cache(self, shared: SharedTier | None = None, skip_seconds: float = 2) -> KernelCache:
        return defaults.cache_in(
            self.cache_dir,
            shared,
            memory_bytes=self.cache_memory_bytes,
            disk_bytes=self.cache_disk_bytes,
            ttl_seconds=self.cache_ttl_seconds,
            wait_seconds=self.cache_wait_seconds,
            skip_seconds=skip_seconds,
        )

    @field_validator("root_path")
    @classmethod
    def _path_prefix(cls, path: str) -> str:
        if not re.fullmatch(r"[\w.~%/-]*", path, re.ASCII):
            raise ValueError("write it as a path alone, such as /kernelmill")
        return "".join(f"/{step}" for step in path.split("/") if step)

    @field_validator("target")
    @classmethod
    def _canonical_target(cls, target: str | None) -> str | None:
        return None if target is None else parse_target(target)

    @field_validator("cache_dir")
    @classmethod
    def _expanded(cls, folder: Path) -> Path:
        return Path(os.path.expanduser(folder))

    @field_validator("store")
    @classmethod
    def _folder_or_bucket(cls, store: str) -> str:
        if not store.strip() or ("://" in store and not re.fullmatch(r"s3://[\w.-]+(/.*)?", store)):
            raise ValueError("give a folder, or a URL as s3://BUCKET or s3://BUCKET/PREFIX")
        return os.path.expanduser(store)

    @field_validator("api_keys", "run_keys")
    @classmethod
    def _sendable_keys(cls, keys: SecretStr | None) -> SecretStr | None:
        split = _split_keys(keys)
        # An unset shell variable in `--api-keys "$KEYS"` must not turn the check off.
        if keys is not None and not split:
            raise ValueError("it holds no key")
        if not all("!" <= character <= "~" for character in "".join(split)):
            raise ValueError("keys are printable ASCII with no spaces, separated by commas")
        return keys

    @field_validator("run_keys")
    @classmethod
    def _keys_of_one_kind(cls, keys: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if set(_split_keys(keys)).intersection(_split_keys(info.data.get("api_keys"))):
            raise ValueError("one of its keys is also among the API keys; give each key once")
        return keys

    @field_validator("redis")
    @classmethod
    def _redis_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not _is_redis_url(url.get_secret_value()):
            raise ValueError(
                "write it as redis://[:PASSWORD@]HOST[:PORT][/DB], with any of / ? # [ ] "
                "in the password percent-encoded"
            )
        return url


def _split_keys(keys: SecretStr | None) -> list[str]:
    return list(filter(None, map(str.strip, keys.get_secret_value().split(",")))) if keys else []


def _is_redis_url(url: str) -> bool:
    """The URL is checked here, as redis-py's errors would quote part of a malformed password."""
    try:
        parts = urlsplit(url)
        is_cut_short = "@" in parts.path + parts.query + parts.fragment
        return (
            url.startswith(("redis://", "rediss://", "unix://"))
            and parts.port != 0
            and not is_cut_short
        )
    except ValueError:
        return False
