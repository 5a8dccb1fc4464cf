"""Describes the routes in OpenAPI 3.1, from the table that they are served from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import msgspec

from ringfence import __version__
from ringfence.server.routes import Route
from ringfence.server.shapes import Error

_HEADERS = {"key": "X-API-Key", "token": "X-Access-Token", "sandbox": "E2b-Sandbox-Id"}
_SECURITY: dict[str, list[dict[str, list[str]]]] = {
    "key": [{"key": []}],
    "token": [{"token": [], "sandbox": []}],
    "none": [],
}


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    shapes = [Error, *(shape for route in routes for shape in (route.body, route.answer))]
    types = list(dict.fromkeys(s for s in shapes if s is not None and not isinstance(s, str)))
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(types, references, strict=True))

    def content(shape: object) -> dict[str, Any]:
        if shape is None:
            return {}
        if isinstance(shape, str):
            return {"content": {shape: {}}}
        return {"content": {"application/json": {"schema": schemas[shape]}}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = route.path.replace(":path}", "}")
        success = {"description": HTTPStatus(route.status).phrase, **content(route.answer)}
        paths.setdefault(path, {})[route.method.lower()] = {
            "summary": route.summary,
            "security": _SECURITY[route.auth],
            "parameters": [
                *(_parameter(name, "path") for name in re.findall(r"{(\w+)}", path)),
                *(_parameter(name, "query") for name in route.query),
            ],
            **({"requestBody": content(route.body)} if route.body else {}),
            "responses": {
                str(route.status): success,
                "default": {"description": "A refusal, with its cause", **content(Error)},
            },
        }
    schemes = {name: {"type": "apiKey", "in": "header", "name": h} for name, h in _HEADERS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ringfence serve", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
    }


def _parameter(name: str, place: str) -> dict[str, object]:
    return {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
