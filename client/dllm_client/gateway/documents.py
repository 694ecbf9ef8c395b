"""Files in a message. A model reads only text and images, so a file must be plain text."""

import base64
import re

from dllm_client.protocol.errors import InvalidRequest

TEXT_URL = re.compile(r"data:(text/[\w.+-]+|application/(json|xml|(x-)?yaml))(;[^,]*)?;base64,")


def document_text(text: str, **labels: str | None) -> str:
    head = "".join(f"{name}: {value}\n" for name, value in labels.items() if value)
    return f"<document>\n{head}{text}\n</document>\n"


def file_text(data: object, name: object, field: str) -> str:
    if not isinstance(data, str) or not (header := TEXT_URL.match(data)):
        raise InvalidRequest(
            f"{field} is not supported unless its file_data is a data: URL of plain text, since "
            "no file is stored, fetched or converted here; send its text"
        )
    try:
        text = base64.b64decode(data[header.end() :]).decode("utf-8-sig")
    except ValueError:
        raise InvalidRequest(f"{field} is not UTF-8 in base64; send its text") from None
    return document_text(text, title=name if isinstance(name, str) else None)
