"""`gateway plan`: the cheapest number of units for a request log, as tables, JSON or an HTML page."""

import codecs
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from importlib.resources import files
from itertools import groupby, pairwise
from math import ceil, floor, log10
from operator import attrgetter
from pathlib import Path
from typing import Any

import click
from jinja2 import Environment, StrictUndefined
from msgspec import Struct
from rich.console import Console
from rich.progress import Progress

from gateway_middleware import formatting
from gateway_middleware.cli.errors import CommandError
from gateway_middleware.cli.output import Row, format_value, json_option, print_json, print_line, print_table
from gateway_middleware.config import Config, Model
from gateway_middleware.config.decode import decode_value
from gateway_middleware.config.load import read_toml
from gateway_middleware.config.schema import RESERVED_PREFIX, HoldMode, Price
from gateway_middleware.config.validation import validate_model
from gateway_middleware.errors import ConfigError, suggest_name
from gateway_middleware.formatting import format_percent, pluralize
from gateway_middleware.planner.request_log import Layout, TraceError, TraceFile, read_trace
from gateway_middleware.planner.request_log.cells import SECONDS_PER_UNIT
from gateway_middleware.planner.search import Plan, PlanningError, PlanOption, plan_from_trace
from gateway_middleware.planner.traffic import ProgressCallback

_FILE_PATH = click.Path(path_type=Path, dir_okay=False)
_CONFIG_TABLES = ("models", "endpoints", "services")
_UPSTREAM_KEYS = ("url", "api_key", "api_key_file", "model")
_MAX_ROWS = 25
_DAY_SECONDS = 86_400


class _Settings(Struct):
    """The parts of a config that planning uses. They include no secret, so no variable need be set."""

    model_name: str
    model: Model
    fallback_name: str
    fallback_price: Price
    hold_modes: set[HoldMode]
    """The `hold` of each service that routes to the model."""


class _Report(Struct):
    """The text and rows of a plan, shared by the terminal output and the HTML page."""

    plan: Plan
    file: TraceFile
    settings: _Settings

    @property
    def traffic_summary(self) -> str:
        duration = formatting.format_duration_in_two_units(self.plan.seconds)
        return f"The trace covers {duration}, with {pluralize(self.plan.request_count, 'request')}."

    @property
    def parsing_summary(self) -> str:
        columns = ", ".join(f"{role} from {name!r}" for role, name in self.file.column_names.items())
        cached_note = "" if "cached" in self.file.column_names else ", and no cached tokens"
        return f"Read {columns}{cached_note}. Times are {self.file.time_interpretation}."

    @property
    def warnings(self) -> list[str]:
        plan, warnings = self.plan, []
        if plan.seconds < 6.5 * _DAY_SECONDS:
            missed = "nights and weekends" if plan.seconds < 0.9 * _DAY_SECONDS else "part of the week"
            warnings.append(
                f"Costs assume that this period repeats all month. It misses {missed}: use a full week."
            )
        if resolution := self._detect_coarse_resolution():
            gap = formatting.format_duration_in_two_units(resolution)
            warnings.append(
                f"Requests share times that are {gap} or more apart. "
                "If the times were rounded, the overflow is overstated: export them to the second."
            )
        if "max_tokens" in self.settings.hold_modes:
            warnings.append(
                'A service has hold = "max_tokens", and a trace has no output caps. This plan is for '
                'hold = "learned": large caps will overflow more.'
            )
        if not self.is_purchasable(plan.peak):
            max_units = self.settings.model.max_units
            warnings.append(f"The peak needs {plan.peak.units:,} units, and max_units is {max_units:,}.")
        return warnings

    @property
    def named_options(self) -> dict[str, PlanOption]:
        return {
            "cheapest": self.plan.cheapest,
            "peak": self.plan.peak,
            "estimator": self.plan.estimated,
            "reserve nothing": self.plan.no_reservation,
        }

    @property
    def term_headings(self) -> dict[int, str]:
        return {months: f"{months}-month term" for months in sorted(self.settings.model.unit_price)}

    def is_purchasable(self, option: PlanOption) -> bool:
        return self.settings.model.max_units is None or option.units <= self.settings.model.max_units

    def build_rows(self, *, show_all: bool = False) -> list[Row]:
        """Return a row for each replayed unit count if `show_all` is set, or else for a sample of them."""
        sample = set(self.plan.sample_unit_counts(_MAX_ROWS))
        rows: list[Row] = []
        for units, group in groupby(self.plan.options, attrgetter("units")):
            if show_all or units in sample:
                options = list(group)
                overflow = format_percent(options[0].overflow_share).rjust(8)
                costs = {self.term_headings[option.term_months]: option.monthly_cost for option in options}
                labels = ", ".join(name for name, named in self.named_options.items() if named.units == units)
                rows.append({"units": units, "overflow": overflow, **costs, "": labels})
        return rows

    def _detect_coarse_resolution(self) -> float | None:
        """Return the smallest gap between distinct times, if it is a minute or more and some times repeat."""
        min_gap, has_duplicates = self.plan.seconds, False
        for earlier, later in pairwise(self.file.trace.time):
            if earlier == later:
                has_duplicates = True
            elif (min_gap := min(min_gap, later - earlier)) < 59:
                return None
        return min_gap if has_duplicates else None


class _Axis:
    """A chart axis with round ticks from zero to at least `max_value`."""

    def __init__(self, max_value: float) -> None:
        max_value = max_value or 1
        magnitude = 10.0 ** floor(log10(max_value / 5))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * 6 >= max_value)
        self.ticks = [step * index for index in range(ceil(max_value / step) + 1)]

    def to_percent(self, value: float) -> float:
        return round(100 * value / self.ticks[-1], 2)


class _Chart(Struct):
    title: str
    axis: _Axis
    format_tick: Callable[[float], str]
    get_value: Callable[[PlanOption], float]
    series: dict[str, list[PlanOption]]


def _validate_encoding(_context: click.Context, _option: click.Parameter, name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise click.BadParameter(f"{name!r} is unknown. Try utf-16 or cp1252.") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


@click.command()
@click.argument("trace", type=_FILE_PATH)
@click.option("--config", type=_FILE_PATH, envvar="GATEWAY_CONFIG", default="gateway.toml", show_default=True)
@click.option("--model", required=True, help="The model to reserve, from the config's [models].")
@click.option("--fallback", required=True, help="The endpoint whose price applies to overflow.")
@click.option("--html", type=_FILE_PATH, help="Also write a page with charts to this file.")
@json_option
@click.option("--all", "show_all", is_flag=True, help="Do not shorten a long table.")
@click.option("--time-column", metavar="NAME", help="The arrival time of each request.")
@click.option("--input-column", metavar="NAME", help="Input tokens, including cached tokens.")
@click.option("--cached-column", metavar="NAME", help="Cached input tokens.")
@click.option("--output-column", metavar="NAME", help="Output tokens.")
@click.option("--time-unit", type=click.Choice(list(SECONDS_PER_UNIT)), help="The unit of numeric times.")
@click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="For dates such as 01/02/2027.")
@click.option("--time-format", metavar="FORMAT", help="A strptime format, such as %Y%m%d%H%M%S.")
@click.option("--thousands", type=click.Choice([",", "."]), help="The thousands separator.")
@click.option("--blank-as-zero", is_flag=True, help="Count a blank input or output as zero tokens.")
@click.option("--encoding", default="utf-8", show_default=True, callback=_validate_encoding)
def plan_command(
    trace: Path,
    config: Path,
    model: str,
    fallback: str,
    html: Path | None,
    as_json: bool,
    show_all: bool,
    **layout: Any,
) -> None:
    """Replay TRACE, a CSV or JSON Lines file with a row for each request, against each number of units.

    It needs no running gateway and no API keys, and buys nothing.
    """
    if html and html.exists() and any(path.exists() and html.samefile(path) for path in (trace, config)):
        raise CommandError(f"--html: {html} is an input file. Choose another name.")
    settings = _read_settings(config, model, fallback)
    try:
        with _show_progress("Reading") as progress:
            file = read_trace(trace, Layout(**layout), progress)
    except (TraceError, UnicodeError) as error:
        raise CommandError(f"{trace}: {error}") from None
    use_holds = settings.hold_modes != {"none"}
    try:
        with _show_progress("Replaying") as progress:
            plan = plan_from_trace(
                file.trace, settings.model, settings.fallback_price, use_holds=use_holds, progress=progress
            )
    except PlanningError as error:
        unit = file.time_interpretation
        hint = "" if unit == "dates" else f" Its times are {unit}: see --time-unit."
        raise CommandError(f"{trace}: {error}{hint}") from None
    report = _Report(plan, file, settings)
    print_line(report.traffic_summary, style="bold", stderr=as_json)
    for line in (report.parsing_summary, *report.warnings):
        print_line(line, stderr=as_json)
    if as_json:
        print_json({"options": plan.options, "cheapest": plan.cheapest, "peak": plan.peak})
    else:
        _print_tables(report, show_all)
    if html:
        html.write_text(_render_html(report), encoding="utf-8")
        print_line(f"Wrote {html}.", stderr=True)


def _read_settings(path: Path, model: str, fallback: str) -> _Settings:
    """Read the settings of `model` and of the endpoint `fallback` from `path`, or raise `ConfigError`."""
    tables = read_toml(path)
    planning_tables = {name: _drop_upstream_keys(tables[name]) for name in _CONFIG_TABLES if name in tables}
    config = decode_value(planning_tables, Config)
    if model not in config.models:
        raise ConfigError(f"--model: {path} has no [models.{model}]. {suggest_name(model, config.models)}")
    validate_model(model, config.models[model])
    endpoints = config.all_endpoints
    if (endpoint := endpoints.get(fallback)) is None:
        suggestion = suggest_name(fallback, endpoints)
        raise ConfigError(f"--fallback: {path} has no endpoint {fallback!r}. {suggestion}")
    if endpoint.capacity == "reserved":
        raise ConfigError(f"--fallback: {fallback!r} is reserved. Name a pay-per-token endpoint.")
    if endpoint.price is None:
        raise ConfigError(
            f"endpoints.{fallback}.price: missing, so overflow cannot be priced. "
            "Set it per million tokens: price = { input = 0.50, output = 1.50 }"
        )
    step = RESERVED_PREFIX + model
    hold_modes = {service.hold for service in config.services.values() if step in service.endpoints}
    return _Settings(model, config.models[model], fallback, endpoint.price, hold_modes)


def _drop_upstream_keys(table: Any) -> Any:
    if not isinstance(table, Mapping):
        return table
    return {
        key: _drop_upstream_keys(value)
        for key, value in table.items()
        if not (key in _UPSTREAM_KEYS and isinstance(value, str))
    }


@contextmanager
def _show_progress(description: str) -> Iterator[ProgressCallback]:
    with Progress(console=Console(file=sys.stderr), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(description, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)


def _print_tables(report: _Report, show_all: bool) -> None:
    model, fallback = report.settings.model_name, report.settings.fallback_name
    print_line()
    print_line(f"Monthly cost of {model}, with overflow at the prices of {fallback}:")
    print_line()
    rows = report.build_rows(show_all=show_all)
    print_table(rows)
    if omitted_count := len({option.units for option in report.plan.options}) - len(rows):
        print_line(f"--all shows {pluralize(omitted_count, 'more row')}.")
    print_line()
    print_table([_build_choice_row(name, option) for name, option in report.named_options.items()])


def _build_choice_row(name: str, option: PlanOption) -> Row:
    return {
        "choice": name,
        "units": option.units,
        "term": pluralize(option.term_months, "month") if option.units else None,
        "overflow": format_percent(option.overflow_share).rjust(8),
        "monthly cost": option.monthly_cost,
    }


def _render_html(report: _Report) -> str:
    """Render `report` as one page. Its charts are inline SVG, so it needs no script and no network."""
    options = report.plan.options
    series = {
        heading: [option for option in options if option.term_months == months]
        for months, heading in report.term_headings.items()
    }
    charts = [
        _Chart(
            "Monthly cost",
            _Axis(float(max(option.monthly_cost for option in options))),
            lambda cost: formatting.format_money(Decimal(f"{cost:.10g}")),
            lambda option: float(option.monthly_cost),
            series,
        ),
        _Chart(
            "Overflow, as a percentage of weighted tokens",
            _Axis(1),
            lambda ratio: f"{ratio:.0%}",
            lambda option: option.overflow_share,
            {"": next(iter(series.values()))},
        ),
    ]
    markers: dict[PlanOption, list[str]] = {}
    for name, option in report.named_options.items():
        if report.is_purchasable(option) and (option.units or name == "cheapest"):
            markers.setdefault(option, []).append(name)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(format_value=format_value, format_percent=format_percent, pluralize=pluralize)
    template = environment.from_string((files(__package__) / "plan.html").read_text(encoding="utf-8"))
    return template.render(report=report, charts=charts, markers=markers, x_axis=_Axis(options[-1].units))
