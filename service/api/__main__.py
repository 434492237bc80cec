"""`python -m service.api` prints the OpenAPI spec."""

import json

from service.api.app import create_app
from service.engine import Engine
from service.runtime import Runtime
from service.settings import Settings

print(json.dumps(create_app(Runtime(Settings(), Engine())).openapi(), indent=1))
