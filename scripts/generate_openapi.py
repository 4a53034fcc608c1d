"""Write schemas/openapi.json from the routes and their types. `make generate` runs this."""

import re
from typing import Any

import msgspec
import orjson

from scripts.generate_schemas import ROOT, JsonObject, read_project_version
from stream_rater.web.responses import JSON_CONTENT_TYPE, Failure
from stream_rater.web.routes import ROUTES, Route

OPENAPI_PATH = ROOT / "schemas/openapi.json"

_ERROR_DESCRIPTIONS = {
    "400": "The request is invalid. `error` gives the cause.",
    "401": "The token is missing or invalid.",
    "403": "The worker has no token, and the request is not from the local host.",
    "404": "The pool, player or season does not exist, or the history is disabled.",
    "503": "No up-to-date response is available, or the worker is overloaded with queries. "
    "Retry after `Retry-After` seconds.",
}
_PATH_PARAMETER_DESCRIPTION = (
    "Percent-encoded, or `-` with the value in a query parameter of this name."
)


def build_openapi_document(version: str) -> JsonObject:
    types = [Failure, *(route.response_type for route in ROUTES)]
    (error_schema, *response_schemas), schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    paths: JsonObject = {}
    for route, response_schema in zip(ROUTES, response_schemas, strict=True):
        paths.setdefault(route.path, {})[route.method.lower()] = _build_operation(
            route, response_schema
        )
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "stream-rater",
            "version": version,
            "description": "Every worker serves every query. No request changes a rating.",
            "license": {"name": "MIT"},
        },
        "servers": [{"url": "http://127.0.0.1:6066"}],
        # The empty requirement makes the token optional.
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": {
                status: _build_json_content(description, error_schema)
                for status, description in _ERROR_DESCRIPTIONS.items()
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_operation(route: Route, response_schema: JsonObject) -> JsonObject:
    query_schema = msgspec.json.schema(route.query_type)["$defs"][route.query_type.__name__]
    fields = query_schema["properties"]
    path_parameter_names = re.findall(r"{(\w+)}", route.path)
    parameters = [
        _build_parameter(name, "path", fields.pop(name), True) for name in path_parameter_names
    ]
    required = query_schema["required"] = [
        name for name in query_schema["required"] if name in fields
    ]
    body = {}
    if route.method == "POST":
        body["requestBody"] = _build_json_content(query_schema.pop("description"), query_schema) | {
            "required": True
        }
    else:
        parameters += [
            _build_parameter(name, "query", fields[name], name in required) for name in fields
        ]
    error_responses = {
        status: {"$ref": f"#/components/responses/{status}"} for status in _ERROR_DESCRIPTIONS
    }
    return {
        "operationId": route.operation_id,
        "summary": route.summary,
        "parameters": parameters,
        **body,
        "responses": {
            "200": _build_json_content(route.summary, response_schema),
            **error_responses,
        },
    }


def _build_parameter(name: str, location: str, schema: JsonObject, required: bool) -> JsonObject:
    description = (
        _PATH_PARAMETER_DESCRIPTION if location == "path" else schema.pop("description", None)
    )
    if "anyOf" in schema:  # A URL cannot express null, so the parameter is omitted instead.
        schema = schema["anyOf"][0]
    parameter: dict[str, Any] = {
        "name": name,
        "in": location,
        "required": required,
        "schema": schema,
    }
    return parameter | ({"description": description} if description else {})


def _build_json_content(description: str, schema: JsonObject) -> JsonObject:
    return {"description": description, "content": {JSON_CONTENT_TYPE: {"schema": schema}}}


def encode_openapi_document() -> bytes:
    version = read_project_version()
    return orjson.dumps(
        build_openapi_document(version), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    )


if __name__ == "__main__":
    OPENAPI_PATH.write_bytes(encode_openapi_document())
