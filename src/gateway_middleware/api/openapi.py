"""The OpenAPI document, generated from the routes and the wire types."""

import inspect
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from gateway_client.wire.errors import Code, ErrorEnvelope
from gateway_client.wire.reservations import Renewal
from gateway_middleware.api.arguments import IDEMPOTENCY_KEY_PATTERN
from gateway_middleware.api.routes import ROUTES, ApiRoute
from gateway_middleware.management.history import Csv

Json = dict[str, Any]

# Generated clients depend on the published schema names, where they differ from the class names.
_SCHEMA_NAMES = {"QuotaQuery": "Whose", "RecentCallersQuery": "Lately"}


@cache
def build_document() -> Json:
    """Return the OpenAPI 3.1 document, without `servers`."""
    types: list[Any] = [ErrorEnvelope]
    for route in ROUTES:
        names = [name for name in (*route.param_convertors, "body", "query") if name in route.parameter_types]
        types += [route.response_type, *(route.parameter_types[name] for name in names)]
    types = [value_type for value_type in dict.fromkeys(types) if value_type is not Csv]
    ref_template = "#/components/schemas/{name}"
    type_schemas, components = msgspec.json.schema_components(types, ref_template=ref_template)
    _add_decimal_patterns(components)
    schemas = dict(zip(types, type_schemas, strict=True))
    paths: dict[str, Json] = {}
    for route in ROUTES:
        operation = _describe_operation(route, schemas, components)
        paths.setdefault(route.path_format, {})[route.method.lower()] = operation
    for class_name, schema_name in _SCHEMA_NAMES.items():
        components[schema_name] = components.pop(class_name) | {"title": schema_name}
    codes = ", ".join(f"`{code}` ({code.status})" for code in Code)
    error_response = _describe_response(f"An error. `error.code` is one of: {codes}.", schemas[ErrorEnvelope])
    return {
        "openapi": "3.1.0",
        "info": {"title": "Gateway management API", "version": version("gateway-middleware")},
        "paths": paths,
        "security": [{"key": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            "responses": {"Error": error_response},
        },
    }


def _add_decimal_patterns(components: Json) -> None:
    """Add a pattern to each decimal field, because JSON Schema has no `decimal` format."""
    for component in components.values():
        for field in component.get("properties", {}).values():
            for variant in field.get("anyOf", [field]):
                if variant.get("format") == "decimal":
                    variant["pattern"] = r"^-?[0-9]+(\.[0-9]+)?(E[+-][0-9]{1,3})?$"


def _describe_operation(route: ApiRoute, schemas: dict[Any, Json], components: Json) -> Json:
    types = route.parameter_types
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _remove_null(schemas[types[name]])}
        for name in route.param_convertors
    ]
    if "query" in types:
        for name, schema in components[types["query"].__name__]["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": _remove_null(schema)})
    if "if_match" in types:
        parameters.append({"name": "If-Match", "in": "header", "schema": {"type": "string"}})
    if route.method != "GET":
        schema = {"type": "string", "pattern": f"^{IDEMPOTENCY_KEY_PATTERN.pattern}$"}
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": schema})

    responses: Json = {"default": {"$ref": "#/components/responses/Error"}}
    if route.status == 204:
        responses["204"] = {"description": "Success."}
    elif route.response_type is Csv:
        responses["200"] = _describe_response("Success.", {"type": "string"}, "text/csv")
    elif route.status < 300:
        responses[str(route.status)] = _describe_response("Success.", schemas[route.response_type])

    operation: Json = {
        "operationId": route.operation_id,
        "summary": inspect.getdoc(route.operation),
        "tags": [route.path_format.split("/")[1].removesuffix(".csv")],
        "parameters": parameters,
        "responses": responses,
    }
    if body_type := types.get("body"):
        content = {"application/json": {"schema": schemas[body_type]}}
        operation["requestBody"] = {"required": body_type is not Renewal, "content": content}
    return operation


def _remove_null(schema: Json) -> Json:
    """Return `schema` without its null variant, because an optional parameter is omitted instead."""
    variants: list[Json] = schema.get("anyOf", [schema])
    return next(variant for variant in variants if variant.get("type") != "null")


def _describe_response(description: str, schema: Json, media_type: str = "application/json") -> Json:
    return {"description": description, "content": {media_type: {"schema": schema}}}
