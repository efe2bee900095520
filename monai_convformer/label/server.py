"""MONAI Label's web application, closed to other sites, and with users' mistakes put in words."""

from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from monailabel.app import app

from monai_convformer.utils.errors import UserError, user_error


@app.middleware("http")
async def only_this_machine(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
    """MONAI Label has no login and answers every origin, so any page open in a browser could read the scans."""
    host = request.headers.get("host", "")
    is_local = host.partition(":")[0] in ("127.0.0.1", "localhost")
    if not is_local or request.headers.get("origin") not in (None, f"http://{host}"):
        return JSONResponse({"detail": "Only programs on this machine are served, and no other site's pages."}, 403)
    return await respond(request)


@app.exception_handler(UserError)
@app.exception_handler(RuntimeError)  # in which MONAI wraps what a transform raises
async def mistake(request: Request, error: Exception) -> Response:
    if (cause := user_error(error)) is None:
        raise error
    return JSONResponse({"detail": str(cause)}, 422)
