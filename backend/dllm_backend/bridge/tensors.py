"""Arrays as the tensors of a response."""

from typing import Any

import triton_python_backend_utils as pb_utils

from dllm_backend.errors import RequestError
from dllm_backend.wire.outputs import Arrays

LARGE_BYTES = 64 << 10
NO_MODEL = "no/such/model"


def as_tensors(arrays: Arrays) -> list[Any]:
    """Large ones are put into Triton's shared memory now. Raises RequestError if it is full.

    A last response that fails to be sent still closes its sender, and then nothing can end the
    call. A tensor stays in shared memory once it has been sent anywhere, so it is first sent to a
    model that does not exist.
    """
    tensors = [pb_utils.Tensor(name, array) for name, array in arrays.items()]
    size = sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in arrays.values())
    if size > LARGE_BYTES and NO_MODEL not in _refusal_of(tensors):
        raise RequestError(
            f"internal error: a response of {size} bytes does not fit the server's /dev/shm"
        )
    return tensors


def _refusal_of(tensors: list[Any]) -> str:
    request = pb_utils.InferenceRequest(
        model_name=NO_MODEL, inputs=tensors, requested_output_names=[]
    )
    try:
        return str(request.exec().error().message())
    except pb_utils.TritonModelException as error:
        return str(error)
