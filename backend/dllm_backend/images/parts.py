"""The images that chat messages hold."""

from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_backend.validation import brief

PLACEHOLDER_PART = {"type": "image"}  # as chat templates want it


def count_placeholders(messages: Any) -> int:
    listed = messages if isinstance(messages, list) else []
    contents = [message.get("content") for message in listed if isinstance(message, dict)]
    return sum(own.count(PLACEHOLDER_PART) for own in contents if isinstance(own, list))


def take_images(messages: Any) -> tuple[Any, list[tuple[str, str]]]:
    """The messages with a placeholder for each image, and each image's field and base64.

    Messages that are malformed in other ways pass through, and are refused later.
    """
    found: list[tuple[str, str]] = []

    def without_image(part: Any, field: str) -> Any:
        if not isinstance(part, dict) or part.get("type") != "image_url":
            return part
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
        if not isinstance(url, str) or url[:5].lower() != "data:":
            raise InvalidRequest(
                f"{field}.image_url is {brief(url)}: it must be a data: URL, "
                "since the server fetches nothing and opens no file"
            )
        found.append((f"{field}.image_url", url))
        return PLACEHOLDER_PART

    def without_images(message: Any, field: str) -> Any:
        if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
            return message
        own = [without_image(part, f"{field}.content[{i}]") for i, part in enumerate(parts)]
        return message | {"content": own}

    if isinstance(messages, list):
        messages = [without_images(m, f"messages[{i}]") for i, m in enumerate(messages)]
    return messages, found
