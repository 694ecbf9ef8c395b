"""The keyword `images`: files to show the model."""

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dllm_client.protocol.errors import InvalidRequest


def as_base64(images: object) -> list[str]:
    """Each is a file's bytes, or its path."""
    if not isinstance(images, list | tuple):
        raise InvalidRequest("images must be a list of paths, or of files' bytes")
    return [base64.b64encode(_read(image)).decode() for image in images]


def with_images(
    messages: Sequence[Mapping[str, Any]], images: list[str]
) -> list[Mapping[str, Any]]:
    """They go before the text of the user's last message."""
    users = [index for index, message in enumerate(messages) if message.get("role") == "user"]
    if not users:
        raise InvalidRequest("images need a message of the user's")
    joined, content = list(messages), messages[users[-1]].get("content")
    parts: list[Any] = [
        {"type": "image_url", "image_url": {"url": f"data:;base64,{own}"}} for own in images
    ]
    parts += content if isinstance(content, list) else [{"type": "text", "text": content}]
    joined[users[-1]] = {**messages[users[-1]], "content": parts}
    return joined


def _read(image: object) -> bytes:
    if isinstance(image, bytes):
        return image
    if not isinstance(image, str | os.PathLike):
        raise InvalidRequest(f"an image is a {type(image).__name__}: it must be a path or bytes")
    try:
        return Path(image).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequest(
            f"can't read the image {str(image)!r:.200}: {error.strerror}"
        ) from None
