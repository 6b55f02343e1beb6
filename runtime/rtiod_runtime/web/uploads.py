"""Reading of request bodies with size and time limits."""

import asyncio

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

MAX_UPLOAD_BYTES = 32 << 20
MAX_UPLOAD_PIXELS = 64_000_000
_UPLOAD_TIMEOUT_SECONDS = 30

# The OpenAPI description of the bodies that `read_uploaded_image` accepts.
IMAGE_REQUEST_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "image/*": {"schema": {"type": "string", "format": "binary"}},
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"image": {"type": "string", "format": "binary"}}}
            },
        },
    }
}


async def buffer_request(request: Request, max_bytes: int, remedy: str = "send less at a time") -> Request:
    """Return `request` with its body in memory. Raises 413 above `max_bytes`, and 408 on a timeout."""
    limit = f"{max_bytes >> 20} MB" if max_bytes >> 20 else f"{max_bytes >> 10} kB"
    size_error = HTTPException(413, f"the upload is over {limit}; {remedy}")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error
    received_bytes = 0

    async def receive_with_limit() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        if (received_bytes := received_bytes + len(message.get("body", b""))) > max_bytes:
            raise size_error
        return message

    buffered_request = Request(request.scope, receive_with_limit)
    try:
        await asyncio.wait_for(buffered_request.body(), _UPLOAD_TIMEOUT_SECONDS)
    except asyncio.TimeoutError:
        raise HTTPException(408, f"the upload took over {_UPLOAD_TIMEOUT_SECONDS} seconds; {remedy}") from None
    return buffered_request


async def read_uploaded_image(request: Request) -> bytes:
    """Return the raw body, or the single file of a multipart form."""
    request = await buffer_request(request, MAX_UPLOAD_BYTES, "scale it down or save it as JPEG")
    if not request.headers.get("content-type", "").startswith("multipart/"):
        return await request.body()
    async with request.form(max_files=1) as form:
        for part in form.values():
            if isinstance(part, UploadFile):
                return await part.read()
    raise HTTPException(400, "the form contains no file; send the image as `curl -F image=@photo.jpg` does")
