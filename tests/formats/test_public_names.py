"""No name in public_names.txt may disappear. Add a new public name there when it is released."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import typer

import stream_rater
from scripts import generate_openapi
from stream_rater.cli import app
from stream_rater.events import calibration_metric, calibration_summary

LISTING_PATH = Path(__file__).with_name("public_names.txt")


def collect_cli_names():
    """Return each command's flags, their environment variables and their choices."""
    names = {}
    for command_name, command in typer.main.get_command(app).commands.items():
        flags = names[f"cli {command_name}"] = []
        for option in command.params:
            if option.param_type_name != "option":
                continue
            variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or []
            # A secret has no flag, and only the help of its `-file` option names its variable.
            flags += re.findall(r"STREAM_RATER_\w+", option.help or "")
            usage, _ = option.get_help_record(typer.Context(command))
            choices = re.findall(r"[\w-]+(?=\|)|(?<=\|)[\w-]+", usage)
            for flag in option.opts:
                flags += [flag, *(f"{flag}=${variable}" for variable in variables)]
                flags += [f"{flag}={choice}" for choice in choices]
    return names


def collect_openapi_names():
    """Return each operation's id and parameters, and each component's fields."""
    document = json.loads(generate_openapi.encode_openapi_document())
    names = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation_names = names[f"http {method.upper()} {path}"] = [
                f"operationId={operation['operationId']}",
                *(parameter["name"] for parameter in operation["parameters"]),
            ]
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                operation_names += [f"title={schema['title']}", *schema["properties"]]
    for name, schema in document["components"]["schemas"].items():
        names[f"component {name}"] = list(schema.get("properties") or schema["enum"])
    return names


def collect_python_names():
    """Return the classes of the documented Python API, with their fields and parameters."""
    classes = [
        *(getattr(stream_rater, name) for name in stream_rater.__all__),
        calibration_summary.Summary,
        calibration_summary.Quality,
        calibration_summary.Estimate,
    ]
    names = {f"python {cls.__name__}": list_attribute_names(cls) for cls in classes}
    names["python stream_rater"] = stream_rater.__all__
    for module in (calibration_metric, calibration_summary):
        names[f"python {module.__name__}"] = dir(module)
    for name, method in inspect.getmembers(stream_rater.Rater, inspect.isfunction):
        names[f"python Rater.{name}"] = list(inspect.signature(method).parameters)[1:]
    return names


def list_attribute_names(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return [name for name in dir(cls) if not name.startswith("_")]


def read_expected_names():
    """Parse the listing. A line is `subject: name ...`, or `@group: name ...` for shared names."""
    groups, names_by_subject = {}, {}
    for line in LISTING_PATH.read_text().splitlines():
        if line and not line.startswith("#"):
            subject, _, tokens = line.partition(":")
            names = {name for token in tokens.split() for name in groups.get(token, [token])}
            (groups if subject.startswith("@") else names_by_subject)[subject] = names
    return names_by_subject


def test_every_released_public_name_still_exists():
    expected = read_expected_names()
    actual = collect_cli_names() | collect_openapi_names() | collect_python_names()
    assert expected.keys() - actual.keys() == set()
    missing = {subject: names - set(actual[subject]) for subject, names in expected.items()}
    assert {subject: names for subject, names in missing.items() if names} == {}
