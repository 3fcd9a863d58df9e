"""The live view's addresses. Each one parses, calls and renders."""

import time
from typing import Any, TypeVar

import msgspec
from flask import Flask, Response, g, request

from ecosched.api.client import Client
from ecosched.api.session import Notice, PilotProgress
from ecosched.errors import EcoschedError, InputError
from ecosched.formats.times import clock
from ecosched.reports.render.page import document
from ecosched.web import controls, details, guard
from ecosched.web.board import Board, Query

_HERE = __name__.rpartition(".")[0]
_Shape = TypeVar("_Shape")


def _hear(event: Notice | PilotProgress) -> None:
    if isinstance(event, Notice) and event.kind == "warning":
        g.setdefault("warnings", []).append(event.text)


def _html(name: str, **values: Any) -> str:
    return document.templates(_HERE).get_template(name).render(**values)


def _checked(given: object, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"The request is not understood: {error}.", "Reload the page.") from None


def make_app(token: str) -> Flask:
    app, client = Flask(__name__, static_folder=None), Client(progress=_hear)
    board = Board(client)
    app.before_request(lambda: guard.refusal(request, token))

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(guard.HEADERS)
        return response

    @app.errorhandler(EcoschedError)
    @app.errorhandler(OSError)
    def explain(error: Exception) -> Response:
        status = 400 if isinstance(error, InputError) else 500
        return Response(str(error).encode(errors="replace"), status, mimetype="text/plain")

    @app.get("/")
    def page() -> str:
        script, style = (document.asset(f"live.{kind}", _HERE) for kind in ("js", "css"))
        return document.render(document.templates(_HERE).get_template("live.html"), script, [style])

    @app.get("/queue")
    def queue() -> dict[str, Any]:
        query = _checked(request.args.to_dict(), Query)
        client.session().revive()
        seen = board.look(query, now := time.time())
        parts = {name: _html(f"{name}.html", seen=seen) for name in ("jobs", "places")}
        warnings = [*g.get("warnings", ()), *seen.warnings]
        parts["summary"] = _html("summary.html", seen=seen, warnings=warnings)
        if query.job is not None:
            parts["job"] = _html("job.html", job=details.of(client, query.job))
        return {"asOf": clock(now), "parts": parts, "timeline": seen.timeline, "sites": seen.sites}

    @app.get("/report")
    def report() -> str:
        sweeps = request.args.getlist("sweep")
        return client.report(*request.args.getlist("job"), sweep=sweeps).html()

    @app.post("/control")
    def control() -> dict[str, str]:
        order = _checked(request.get_json(silent=True), controls.Order)
        return {"text": " ".join([*controls.carry_out(client, order), *g.get("warnings", ())])}

    return app
