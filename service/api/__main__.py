"""`python -m service.api` prints the OpenAPI spec."""

import json

from service.api.app import create_app
from service.engine import Engine
from service.scheduling.runtime import Runtime
from service.scheduling.tensor_store import TensorStore
from service.settings import Settings
from service.system.metrics import Metrics

runtime = Runtime(Settings(), TensorStore(Engine(), "", 1), Metrics())
print(json.dumps(create_app(runtime).openapi(), indent=1))
