"""Puts images into a prompt's tokens, where its placeholders stand."""

from itertools import groupby

from dllm_backend.errors import InvalidRequest, TooLong, as_refusal
from dllm_backend.images import files
from dllm_backend.models.family import ImageProcessor
from dllm_backend.request import Image, ImageSpan
from dllm_backend.thread_pool import low_priority_threads, stop_if_cancelled


def place_images(
    tokens: list[int],
    given: list[tuple[str, str]],
    processor: ImageProcessor,
    max_tokens: int,
    salt: bytes,
) -> tuple[list[int], tuple[ImageSpan, ...]]:
    """`given` has each image's field and base64. Only requests with one `salt` share its rows."""
    placeholder = processor.placeholder
    places = [index for index, token in enumerate(tokens) if token == placeholder]
    if len(places) != len(given):
        raise InvalidRequest(
            f"the number of images is {len(given)}, and of image placeholders in the prompt "
            f"{len(places)}: they must be equal"
        )
    prompt: list[int] = []
    spans = []
    read = 0
    for place, (field, text) in zip(places, given, strict=True):
        stop_if_cancelled()
        file = files.read_base64(text, field)
        with low_priority_threads(1, "dllm-decode") as thread:
            size, key = thread.submit(_size_and_key, file, field).result()
        with as_refusal():
            own = processor.tokens(*size)
        image = Image(salt + key, file, own.count(placeholder))
        prompt += tokens[read:place]
        read = place + 1
        row = 0
        for is_rows, run in groupby(own, placeholder.__eq__):
            start = len(prompt)
            prompt += run
            if is_rows:
                span = ImageSpan(
                    start,
                    len(prompt),
                    image,
                    row,
                    two_way=processor.two_way,
                    window=processor.window,
                )
                spans.append(span)
                row += len(prompt) - start
        if len(prompt) > max_tokens:
            raise TooLong(f"the prompt has {len(prompt)} tokens up to {field}: {max_tokens} fit")
    return prompt + tokens[read:], tuple(spans)


def _size_and_key(file: bytes, field: str) -> tuple[tuple[int, int], bytes]:
    picture = files.decode(file, field)
    return picture.size, files.content_key(picture)
