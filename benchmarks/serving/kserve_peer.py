"""KServe around ONNX Runtime: `python -m benchmarks.serving.kserve_peer MODEL ... --port N`."""

import sys
from pathlib import Path

import kserve
import onnxruntime
from kserve.utils.utils import generate_uuid


class Session(kserve.Model):
    """A model with one output, of float32."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.stem)
        self.session, self.ready = onnxruntime.InferenceSession(path), True
        self.output = self.session.get_outputs()[0].name

    async def predict(self, request, headers=None, response_headers=None):
        (y,) = self.session.run(None, {x.name: x.as_numpy() for x in request.inputs})
        return kserve.InferResponse(
            generate_uuid(),
            self.name,
            [kserve.InferOutput(self.output, list(y.shape), "FP32", y)],
            use_binary_outputs=request.use_binary_outputs,
            requested_outputs=request.request_outputs,
        )


if __name__ == "__main__":
    server = kserve.ModelServer(http_port=int(sys.argv[-1]), enable_grpc=False)
    server.start([Session(Path(path)) for path in sys.argv[1:-2]])
