"""`python -m service.api` prints the OpenAPI spec."""

import json

from service.api.app import create_app
from service.engine import Engine
from service.scheduling.runtime import Runtime
from service.settings import Settings
from service.system.metrics import Metrics

print(json.dumps(create_app(Runtime(Settings(), Engine(), Metrics())).openapi(), indent=1))
