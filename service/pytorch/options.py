"""The `options` of `torch.compile`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, SecretStr, ValidationError


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    strict: bool = False
    freeze: bool = False
    url: str | None = None
    api_key: SecretStr | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"


def parse_options(given: Mapping[str, Any]) -> Options:
    try:
        options = Options.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(
            f"the option {first['loc'][0]!r}: {first['msg']}; Kernelmill's options are "
            f"{', '.join(Options.model_fields)}"
        ) from None
    if options.api_key is not None and options.url is None:
        raise ValueError("the option 'api_key' is for a service: give its 'url' too")
    return options
