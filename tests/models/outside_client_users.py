"""KServe's and MLServer's own clients, each run in its environment on the model `double`.

The arguments are a function's name and a service's URL. It fails on a wrong answer.
"""

import asyncio
import json
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np

X = np.float32([1, 2.5, -3])


async def with_kserve(url):
    from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
    from kserve.protocol.infer_type import RequestedOutput

    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(url) and await client.is_server_ready(url)
        assert await client.is_model_ready(url, "double")
        assert not await client.is_model_ready(url, "absent")
        for x in (X, X[:0]):
            for is_binary in (False, True):
                given = InferInput("x", list(x.shape), "FP32")
                given.set_data_from_numpy(x, binary_data=is_binary)
                wanted = [RequestedOutput("y", {"binary_data": is_binary})]
                request = InferRequest("double", [given], request_outputs=wanted)
                response = await client.infer(url, request, "double")
                assert response.outputs[0].as_numpy().tolist() == (2 * x).tolist()


async def with_mlserver(url):
    from mlserver import types
    from mlserver.batch_processing import process_batch
    from mlserver.codecs import NumpyCodec

    def ask(path, body=None):
        with urllib.request.urlopen(url + path, body and json.dumps(body).encode()) as response:
            return json.load(response)

    request = types.InferenceRequest(inputs=[NumpyCodec.encode_input("x", X)])
    for exclude_none in (True, False):
        body = request.model_dump(mode="json", exclude_unset=False, exclude_none=exclude_none)
        answer = ask("/v2/models/double/infer", body)
        (y,) = types.InferenceResponse(**answer).outputs
        assert NumpyCodec.decode_output(y).tolist() == (2 * X).tolist()
    index = ask("/v2/repository/index", types.RepositoryIndexRequest().model_dump())
    assert "double" in [one.name for one in types.RepositoryIndexResponse(index)]
    assert types.MetadataServerResponse(**ask("/v2")).name == "kernelmill"
    assert types.MetadataModelResponse(**ask("/v2/models/double")).inputs[0].name == "x"

    with tempfile.TemporaryDirectory() as folder:  # This is what `mlserver infer` runs.
        questions, answers = Path(folder, "requests.txt"), Path(folder, "answers.txt")
        request.inputs[0].shape = list(X.shape)  # The command leaves out the content type.
        questions.write_text(request.model_dump_json() + "\n")
        await process_batch(
            model_name="double",
            url=url.removeprefix("http://"),
            workers=1,
            retries=1,
            input_data_path=str(questions),
            output_data_path=str(answers),
            binary_data=False,
            batch_size=1,
            verbose=False,
            extra_verbose=False,
            transport="rest",
            request_headers={},
            timeout=60,
            batch_interval=0,
            batch_jitter=0,
            use_ssl=False,
            insecure=False,
        )
        assert json.loads(answers.read_text())["outputs"][0]["data"] == (2 * X).tolist()


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](sys.argv[2]))
