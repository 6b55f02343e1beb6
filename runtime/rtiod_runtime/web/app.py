"""The FastAPI application: every router, and the page's static files."""

from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from rtiod_runtime.web.context import ServerContext
from rtiod_runtime.web.errors import register_error_handlers
from rtiod_runtime.web.routes.event_routes import create_event_router
from rtiod_runtime.web.routes.example_routes import create_example_router
from rtiod_runtime.web.routes.model_routes import create_model_router
from rtiod_runtime.web.routes.stream_routes import create_stream_router
from rtiod_runtime.web.routes.update_routes import create_update_router

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_ROUTER_FACTORIES = (
    create_stream_router,
    create_model_router,
    create_event_router,
    create_example_router,
    create_update_router,
)


def create_app(context: ServerContext) -> FastAPI:
    # FastAPI's documentation pages are disabled because they load scripts from a CDN.
    app = FastAPI(title="rtiod", version=version("rtiod"), docs_url=None, redoc_url=None)
    register_error_handlers(app)
    for create_router in _ROUTER_FACTORIES:
        app.include_router(create_router(context))

    @app.get("/", include_in_schema=False)
    def get_page() -> Response:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    return app
