"""Asks a server with the real Triton and KServe clients. It runs in their environment, not in the tests'.

It takes the port, the model's name and the inputs, and prints what each client got.
"""

import asyncio
import json
import sys

import kserve
import numpy as np
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

address, model = f"127.0.0.1:{sys.argv[1]}", sys.argv[2]
tensors = [
    (name, kind, np.array(values, triton_to_np_dtype(kind))) for name, kind, values in json.loads(sys.argv[3])
]


def inputs(make, shared=(), **options):
    made = []
    for name, kind, array in tensors:
        array = array[:1] if name in shared else array
        made.append(make(name, list(array.shape), kind))
        made[-1].set_data_from_numpy(array, **options)
    return made


def ask_triton():
    client = triton.InferenceServerClient(address)
    as_text, shared = triton.InferRequestedOutput("score", binary_data=False), ["user", "history"]
    results = [
        client.infer(model, inputs(triton.InferInput)),
        client.infer(model, inputs(triton.InferInput), "1", [triton.InferRequestedOutput("score")]),
        client.infer(model, inputs(triton.InferInput, binary_data=False), outputs=[as_text]),
        client.infer(model, inputs(triton.InferInput, shared), parameters={"context": ",".join(shared)}),
    ]
    try:
        error = client.infer(model, inputs(triton.InferInput)[1:])
    except InferenceServerException as refusal:
        error = str(refusal)
    return {
        "health": [client.is_server_live(), client.is_server_ready(), client.is_model_ready(model)],
        "scores": [result.as_numpy("score").tolist() for result in results],
        "dumps": [result.get_response()["parameters"]["dump"] for result in results],
        "metadata": client.get_model_metadata(model),
        "config": client.get_model_config(model),
        "server": client.get_server_metadata()["name"],
        "error": error,
    }


async def ask_kserve():
    client, url = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")), f"http://{address}"
    results = [
        await client.infer(url, kserve.InferRequest(model, inputs(kserve.InferInput, **options)), model)
        for options in ({}, {"binary_data": False})
    ]
    health = [client.is_server_live(url), client.is_server_ready(url), client.is_model_ready(url, model)]
    return {
        "health": await asyncio.gather(*health),
        "scores": [result.outputs[0].as_numpy().tolist() for result in results],
        "dumps": [result.parameters["dump"] for result in results],
    }


print(json.dumps({"triton": ask_triton(), "kserve": asyncio.run(ask_kserve())}))
