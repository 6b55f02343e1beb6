"""Mapping of exceptions to HTTP responses of the form `{"detail": "one line"}`."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from rtiod_runtime.errors import BusyError, RtiodError, escape_unprintable
from rtiod_runtime.utils.images import ImageTooLargeError


class NotFoundError(RtiodError):
    pass


_STATUS_CODES = {NotFoundError: 404, ImageTooLargeError: 413, BusyError: 429}


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RtiodError)
    def handle_rtiod_error(_request: Request, error: RtiodError) -> JSONResponse:
        return JSONResponse({"detail": escape_unprintable(str(error))}, _STATUS_CODES.get(type(error), 400))

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(_request: Request, error: RequestValidationError) -> JSONResponse:
        first_error = error.errors()[0]
        location, message = ".".join(map(str, first_error["loc"])), first_error["msg"].removeprefix("Value error, ")
        return JSONResponse({"detail": escape_unprintable(f"{location}: {message}")}, 422)
