"""`gateway models`, `estimate`, `endpoints` and `reservations`: size and buy reserved capacity."""

import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, get_args

import click

from gateway_client import Endpoint, GatewayClient, Model, Preview, Quote, Reservation
from gateway_client.wire.reservations import Status
from gateway_middleware.cli import output
from gateway_middleware.cli.connection import pass_client
from gateway_middleware.cli.errors import CommandError, UnavailableError, translate_errors
from gateway_middleware.cli.limits import format_budget
from gateway_middleware.cli.output import Columns, print_json, print_line, print_result
from gateway_middleware.formatting import format_money, pluralize

_MODEL_COLUMNS: Columns[Model] = {
    "model": lambda model: model.name,
    "TPM per unit": lambda model: model.tokens_per_unit,
    "min units": lambda model: model.min_units,
    "step": lambda model: model.unit_step,
    "free units": lambda model: "no cap" if model.free_units is None else model.free_units,
    "per unit per month": lambda model: [
        f"{format_money(term.unit_price)} for {pluralize(term.term_months, 'month')}" for term in model.terms
    ],
}
_QUOTE_COLUMNS: Columns[Quote] = {
    "term": lambda quote: pluralize(quote.term_months, "month"),
    "per unit per month": lambda quote: quote.unit_price,
    "total": lambda quote: quote.total_price,
}
_ENDPOINT_COLUMNS: Columns[Endpoint] = {
    "endpoint": lambda endpoint: endpoint.name,
    "capacity": lambda endpoint: endpoint.capacity,
    "model": lambda endpoint: endpoint.model,
    "workspace": lambda endpoint: endpoint.workspace,
    "coverage": lambda endpoint: endpoint.coverage if endpoint.source == "api" else None,
    "QPM": lambda endpoint: endpoint.qpm,
    "TPM": lambda endpoint: endpoint.tpm,
    "source": lambda endpoint: endpoint.source,
    "spent": lambda endpoint: endpoint.budget and format_budget(endpoint.budget),
}
_RESERVATION_COLUMNS: Columns[Reservation] = {
    "id": lambda reservation: reservation.id,
    "endpoint": lambda reservation: reservation.endpoint,
    "units": lambda reservation: reservation.units,
    "starts": lambda reservation: reservation.starts_at,
    "expires": lambda reservation: reservation.expires_at,
    "status": lambda reservation: reservation.status,
    "price": lambda reservation: reservation.total_price,
}

_units_option = click.option("--units", type=int, required=True, help="Model units to buy.")
_term_option = click.option("--term-months", "--months", type=int, required=True, help="Such as 1 or 3.")
_yes_option = click.option("--yes", "-y", is_flag=True, help="Skip the confirmation prompt.")
_idempotency_key_option = click.option(
    "--idempotency-key",
    default=lambda: secrets.token_hex(16),
    help="A retry with the same key buys nothing more. Default: a random key.",
)


def _place_order[T](
    preview_order: Callable[..., Preview], submit_order: Callable[..., T], order: dict[str, Any], yes: bool
) -> T:
    """Preview `order`, confirm it, and submit it at the previewed price."""
    preview = preview_order(**order)
    if preview.already_bought:
        print_line(
            "This was already bought with that idempotency key, so nothing more is bought.", stderr=True
        )
    else:
        _confirm_order(preview, yes)
    advice = f"It may have been bought. To retry safely, pass --idempotency-key {order['idempotency_key']}"
    try:
        with translate_errors():
            return submit_order(**order, unit_price=preview.unit_price)
    except UnavailableError as error:
        raise UnavailableError(f"{error.message.rstrip('.')}. {advice}") from error
    except KeyboardInterrupt:
        raise UnavailableError(f"Interrupted. {advice}") from None


def _confirm_order(preview: Preview, yes: bool) -> None:
    """Prompt on stderr, so that stdout has only the result. Raise `CommandError` unless the user agrees."""
    units, term = pluralize(preview.units, "unit"), pluralize(preview.term_months, "month")
    print_line(
        f"{units} of {preview.model} for {term}, from {output.format_value(preview.starts_at)}, "
        f"on {preview.endpoint} in the workspace {preview.workspace}.",
        stderr=True,
    )
    total, unit_price = format_money(preview.total_price), format_money(preview.unit_price)
    print_line(f"Price: {total} ({unit_price} per unit per month), used or not.", style="bold", stderr=True)
    print_line("A reservation cannot be cancelled or edited.", stderr=True)
    try:
        if not (yes or click.confirm("Buy it?", err=True)):
            raise CommandError("Nothing was purchased.")
    except click.Abort:
        print_line(stderr=True)
        raise CommandError("Nothing was purchased. To skip the prompt, pass --yes.") from None


@click.command()
@pass_client
def models_command(client: GatewayClient, as_json: bool) -> None:
    """List the models that can be reserved, with their prices and free units."""
    empty_text = "No model is on sale. Add [models] to the config."
    print_result(client.models.list(), _MODEL_COLUMNS, as_json, empty_text=empty_text)


@click.command()
@click.argument("model")
@click.option("--requests-per-minute", "--rpm", type=float, required=True, help="At the peak.")
@click.option("--input-tokens", "--input", type=float, required=True, help="In an average request.")
@click.option("--output-tokens", "--output", type=float, required=True, help="In an average response.")
@click.option("--cache-hit-rate", type=float, default=0.0, help="The cached fraction of input, from 0 to 1.")
@pass_client
def estimate_command(client: GatewayClient, model: str, as_json: bool, **workload: float) -> None:
    """Size a workload on MODEL in model units, and price each term. It buys nothing."""
    estimate = client.models.estimate(model, **workload)
    if as_json:
        print_json(estimate)
        return
    units = pluralize(estimate.units, "unit")
    print_line(f"{units} of {model}, for {estimate.tokens_per_minute:,} weighted tokens per minute.")
    print_line()
    print_result(estimate.quotes, _QUOTE_COLUMNS)


@click.group()
def endpoints_command() -> None:
    """List, create and delete endpoints."""


@endpoints_command.command("list")
@pass_client
def list_endpoints(client: GatewayClient, as_json: bool) -> None:
    """List endpoints, with their current coverage and budget usage."""
    print_result(client.endpoints.list(), _ENDPOINT_COLUMNS, as_json)


@endpoints_command.command("show")
@click.argument("name")
@pass_client
def show_endpoint(client: GatewayClient, name: str, as_json: bool) -> None:
    """Show an endpoint and its reservations."""
    _print_endpoint(client.endpoints.get(name), as_json)


@endpoints_command.command("create")
@click.argument("name")
@click.option("--model", required=True, help="A model that `gateway models` lists.")
@click.option("--workspace", help="The workspace that it serves. Default: yours.")
@_units_option
@_term_option
@_yes_option
@_idempotency_key_option
@pass_client
def create_endpoint(client: GatewayClient, yes: bool, as_json: bool, **order: Any) -> None:
    """Create a reserved endpoint and buy its first reservation."""
    _print_endpoint(_place_order(client.endpoints.preview, client.endpoints.create, order, yes), as_json)


@endpoints_command.command("delete")
@click.argument("name")
@pass_client
def delete_endpoint(client: GatewayClient, name: str, as_json: bool) -> None:
    """Delete an endpoint whose reservations have all expired."""
    client.endpoints.delete(name)
    output.print_deletion(f"Deleted {name}. Its reservations stay in the ledger.", as_json)


def _print_endpoint(endpoint: Endpoint, as_json: bool) -> None:
    print_result(endpoint, _ENDPOINT_COLUMNS, as_json)
    if endpoint.reservations and not as_json:
        print_line()
        print_result(endpoint.reservations, _RESERVATION_COLUMNS)


def _parse_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        raise ValueError(f"expected a time such as 2027-06-30 or 2027-06-30T09:00Z, not {text!r}.") from None


@click.group()
def reservations_command() -> None:
    """List, buy and renew reservations. They cannot be cancelled or edited."""


@reservations_command.command("list")
@click.argument("endpoint", required=False)
@click.option("--model", help="Filter by model.")
@click.option("--workspace", help="Filter by workspace.")
@click.option("--status", type=click.Choice(get_args(Status)), help="Filter by status.")
@pass_client
def list_reservations(client: GatewayClient, endpoint: str | None, as_json: bool, **filters: Any) -> None:
    """List the reservations of ENDPOINT, or of all endpoints, including deleted ones."""
    reservations = client.reservations.list(endpoint, **filters)
    print_result(reservations, _RESERVATION_COLUMNS, as_json, empty_text="No reservations.")


@reservations_command.command("show")
@click.argument("id")
@pass_client
def show_reservation(client: GatewayClient, id: str, as_json: bool) -> None:
    """Show one reservation."""
    print_result(client.reservations.get(id), _RESERVATION_COLUMNS, as_json)


@reservations_command.command("create")
@click.argument("endpoint")
@_units_option
@_term_option
@click.option(
    "--starts-at", type=_parse_time, metavar="TIME", help="ISO 8601; UTC if no offset. Default: now."
)
@_yes_option
@_idempotency_key_option
@pass_client
def create_reservation(client: GatewayClient, yes: bool, as_json: bool, **order: Any) -> None:
    """Buy additional units for ENDPOINT."""
    reservation = _place_order(client.reservations.preview, client.reservations.create, order, yes)
    print_result(reservation, _RESERVATION_COLUMNS, as_json)


@reservations_command.command("renew")
@click.argument("id")
@click.option("--units", type=int, help="Default: unchanged.")
@click.option("--term-months", "--months", type=int, help="Default: unchanged.")
@_yes_option
@_idempotency_key_option
@pass_client
def renew_reservation(client: GatewayClient, yes: bool, as_json: bool, **order: Any) -> None:
    """Buy a reservation's successor, which starts when it expires."""
    reservation = _place_order(client.reservations.preview_renewal, client.reservations.renew, order, yes)
    print_result(reservation, _RESERVATION_COLUMNS, as_json)
