"""Describes the public surface of the installed packages as `{owner: [feature, ...]}`."""

import inspect
from annotationlib import Format
from importlib import import_module
from importlib.metadata import entry_points

import click
import httpx
import msgspec.inspect

from gateway_client import AsyncGatewayClient, GatewayClient, GatewayError, RetryPolicy
from gateway_middleware import Config
from tests.support.formats import make_chat_stream, make_completion

RESOURCES = "models endpoints reservations services limits metrics usage statements audit"
MODULES = ["gateway_middleware", "gateway_middleware.testing", "gateway_client", "gateway_client.httpx2"]


def _describe_parameters(function):
    """List each parameter as `name`, and as `name@index` too if it can be passed by position."""
    features = []
    signature = inspect.signature(function, annotation_format=Format.STRING)
    for index, parameter in enumerate(signature.parameters.values()):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            features.append(parameter.name)
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            features.append(f"{parameter.name}@{index}")
    return features


def _list_attributes(value):
    return [name for name in dir(value) if not name.startswith("_")]


def _collect_client_results():
    """Return a chat reply, a stream and errors, whose attributes exist only on instances."""

    def make_client(status, response):
        transport = httpx.MockTransport(
            lambda _: httpx.Response(status, headers=response.headers, content=response.body)
        )
        return GatewayClient("http://gateway.test", transport=transport, retry=RetryPolicy(max_attempts=1))

    with make_client(200, make_completion()) as client:
        results = [client.chat("llama-4", "Hello")]
    with make_client(200, make_chat_stream()) as client, client.chat_stream("llama-4", "Hello") as stream:
        results.append(stream)
    for status in (429, 503):
        with make_client(status, make_completion()) as client:
            try:
                client.reservations.create("research-llama", units=50, term_months=1)
            except GatewayError as error:
                results.append(error)
    return results


def describe_python():
    """Describe exports, attributes, base classes (`Name bases`) and parameters (`name()`)."""
    surface = {}
    for module in map(import_module, MODULES):
        exports = surface[module.__name__] = list(getattr(module, "__all__", ["reset"]))
        for name in exports:
            value, owner = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value) and issubclass(value, Exception):
                surface[f"{owner} bases"] = [base.__name__ for base in value.__mro__[1:-2]]
                continue
            surface[f"{owner}()"] = _describe_parameters(value)
            surface[owner] = _list_attributes(value)
    for result in _collect_client_results():
        surface[f"gateway_client.{type(result).__name__}"] = _list_attributes(result)
    for client in GatewayClient("http://gateway.test"), AsyncGatewayClient("http://gateway.test"):
        root = f"gateway_client.{type(client).__name__}"
        resources = {f"{root}.{name}": getattr(client, name) for name in RESOURCES.split()}
        for owner, resource in {root: client, **resources}.items():
            surface[owner] = _list_attributes(resource)
            for name in surface[owner]:
                if inspect.isroutine(method := getattr(resource, name)):
                    surface[f"{owner}.{name}()"] = _describe_parameters(method)
    return surface


def describe_config(type_info=None, path="config"):
    """Describe the keys of each table, and the values of each key that is an enumeration."""
    match type_info or msgspec.inspect.type_info(Config):
        case msgspec.inspect.StructType(fields=fields):
            surface = {path: [field.encode_name for field in fields]}
            children = [(field.type, f"{path}.{field.encode_name}") for field in fields]
        case msgspec.inspect.LiteralType(values=values):
            return {path: list(map(str, values))}
        case msgspec.inspect.UnionType(types=types):
            surface, children = {}, [(member, path) for member in types]
        case msgspec.inspect.DictType(value_type=child):
            surface, children = {}, [(child, f"{path}.NAME")]
        case msgspec.inspect.Metadata(type=child):
            surface, children = {}, [(child, path)]
        case _:
            return {}
    for child, child_path in children:
        surface |= describe_config(child, child_path)
    return surface


def describe_cli(command=None, path="gateway"):
    """Describe the subcommands, options, option choices and argument count of each command."""
    command = command or entry_points(group="console_scripts")["gateway"].load()
    context, features = click.Context(command), []
    for index, parameter in enumerate(command.params):
        if isinstance(parameter, click.Option):
            features += parameter.opts + parameter.secondary_opts
            features += [f"{parameter.opts[0]}={value}" for value in getattr(parameter.type, "choices", ())]
        else:
            position = sum(isinstance(other, click.Argument) for other in command.params[:index])
            features.append(f"argument@{position}")
    surface = {path: features}
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        surface |= describe_cli(command.get_command(context, name), f"{path} {name}")
    return surface


def _list_values(value, key):
    """List the values of `key` at any depth of the JSON `value`."""
    if isinstance(value, dict):
        return [value[key]] if key in value else _list_values(list(value.values()), key)
    return [match for item in value for match in _list_values(item, key)] if isinstance(value, list) else []


def describe_openapi(document):
    """Describe each operation's id, parameters, statuses and schemas, and each schema's properties."""
    surface = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            surface[f"{method.upper()} {path}"] = [
                f"id:{operation['operationId']}",
                *(f"{parameter['in']}:{parameter['name']}" for parameter in operation.get("parameters", ())),
                *(f"status:{status}" for status in operation["responses"]),
                *(f"schema:{ref.rpartition('/')[2]}" for ref in _list_values(operation, "$ref")),
            ]
    for name, schema in document["components"]["schemas"].items():
        features = surface[f"schema {name}"] = list(schema.get("enum", ()))
        for key, definition in schema.get("properties", {}).items():
            features += [
                key,
                *(f"{key}={value}" for enum in _list_values(definition, "enum") for value in enum),
            ]
    return surface
