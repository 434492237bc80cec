"""The plain FastAPI application that the service is measured against."""

import numpy as np
from fastapi import FastAPI, Request, Response

app = FastAPI()


@app.post("/empty")
async def empty() -> dict[str, int]:
    return {}


@app.post("/exp")
async def exp(request: Request) -> Response:
    x = np.frombuffer(await request.body(), np.float32)
    return Response(np.exp(x).tobytes(), media_type="application/octet-stream")
