"""Purchasing, renewing and listing reservations."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from operator import attrgetter
from secrets import token_hex

from gateway_client.wire import reservations as wire
from gateway_client.wire.base import Page, Text
from gateway_client.wire.errors import Code
from gateway_middleware.config import Model
from gateway_middleware.db.ledger_state import ReservedEndpoint
from gateway_middleware.errors import build_api_error, suggest_name
from gateway_middleware.management.context import ReadContext, WriteContext, build_field_error, copy_fields
from gateway_middleware.management.operation import OperationContext, read_operation, write_operation
from gateway_middleware.management.pagination import Paging
from gateway_middleware.reservations import rules, terms
from gateway_middleware.reservations.coverage import iter_purchased_after
from gateway_middleware.reservations.terms import Reservation, format_time


class ReservationQuery(Paging, frozen=True, kw_only=True):
    """Reservation filters."""

    model: Text | None = None
    workspace: Text | None = None
    status: wire.Status | None = None

    def select_page(
        self, context: ReadContext, reservations: Sequence[Reservation]
    ) -> Page[wire.Reservation]:
        """Return a page of the matching, visible `reservations`, which are in purchase order."""
        matching = (
            reservation
            for reservation in iter_purchased_after(reservations, self.decode_cursor(int))
            if self.model in (None, reservation.model)
            and self.workspace in (None, reservation.workspace)
            and self.status in (None, reservation.get_status(context.now))
            and context.can_view(reservation.model, reservation.workspace)
        )
        to_wire = partial(to_wire_reservation, now=context.now)
        return self.build_page(list(islice(matching, self.limit + 1)), attrgetter("revision"), to_wire)


@read_operation
def list_reservations(context: ReadContext, query: ReservationQuery) -> Page[wire.Reservation]:
    """List the reservations that the principal may view, including those of deleted endpoints."""
    return query.select_page(context, context.state.reservation_index.reservations)


@read_operation
def list_endpoint_reservations(
    context: ReadContext, name: str, query: ReservationQuery
) -> Page[wire.Reservation]:
    """List an endpoint's reservations, in purchase order."""
    is_declared = name in context.declared_endpoints
    return query.select_page(context, () if is_declared else context.get_visible_endpoint(name).reservations)


@read_operation
def get_reservation(context: ReadContext, id: str) -> wire.Reservation:
    """Get a reservation."""
    return to_wire_reservation(_get_visible_reservation(context, id), context.now)


@write_operation("buy")
def create_reservation(context: WriteContext, name: str, body: wire.NewReservation) -> wire.Reservation:
    """Add capacity to an endpoint by purchasing another reservation. It cannot be cancelled."""
    endpoint = get_managed_endpoint(context, name, "Buying")
    reservation = record_purchase(context, endpoint, body, body.starts_at)
    return to_wire_reservation(reservation, context.now)


@write_operation("renew")
def renew_reservation(context: WriteContext, id: str, body: wire.Renewal) -> wire.Reservation:
    """Purchase a reservation's only successor, which starts when it expires, at the current price."""
    previous = _get_visible_reservation(context, id)
    context.require_manage(f"models/{previous.model}", "Renewing")
    purchased = context.state.get_model_reservations(previous.model).reservations
    if successor := next((other for other in purchased if other.renews == id), None):
        message = f"{id} is already renewed by {successor.id}. Renew that one."
        raise build_api_error(Code.ALREADY_RENEWED, message)
    endpoint = context.reserved_endpoints.get(previous.endpoint)
    if previous.expires_at < context.now or endpoint is None or previous not in endpoint.reservations:
        raise build_api_error(
            Code.TOO_LATE_TO_RENEW,
            f"{id} ended at {format_time(previous.expires_at)}, so a successor would start in the past. "
            "Buy a new reservation.",
        )
    units = previous.units if body.units is None else body.units
    term_months = previous.term_months if body.term_months is None else body.term_months
    order = wire.NewReservation(units=units, term_months=term_months, unit_price=body.unit_price)
    reservation = record_purchase(context, endpoint, order, previous.expires_at, id)
    return to_wire_reservation(reservation, context.now)


async def preview_reservation(
    context: OperationContext, name: str, body: wire.NewReservation
) -> wire.Preview:
    """Preview a purchase: validate and price it, and change nothing."""
    return to_preview(*await create_reservation.dry_run(context, name, body))


async def preview_renewal(context: OperationContext, id: str, body: wire.Renewal) -> wire.Preview:
    """Preview a renewal: validate and price it, and change nothing."""
    return to_preview(*await renew_reservation.dry_run(context, id, body))


@read_operation
def reject_change(context: ReadContext, id: str) -> None:
    """Always fails with 409: a reservation cannot be cancelled or edited."""
    reservation = _get_visible_reservation(context, id)
    raise build_api_error(
        Code.RESERVATION_FINAL,
        f"A reservation is prepaid, and cannot be cancelled or edited. The term of {id} ends by itself at "
        f"{format_time(reservation.expires_at)}. For more capacity, add another reservation.",
    )


def record_purchase(
    context: WriteContext,
    endpoint: ReservedEndpoint,
    order: wire.NewEndpoint | wire.NewReservation,
    starts_at: datetime | None = None,
    renews: str | None = None,
) -> Reservation:
    """Validate and record one reservation on `endpoint`. The principal's MANAGE must already be checked."""
    model = get_reservable_model(context, endpoint.model)
    if endpoint.workspace not in (workspaces := context.file_config.all_workspaces):
        message = f"there is no {endpoint.workspace!r}. {suggest_name(endpoint.workspace, workspaces)}"
        raise build_field_error("workspace", message, Code.UNKNOWN_WORKSPACE)
    units, term_months, starts_at = order.units, order.term_months, starts_at or context.now
    rules.validate_units(model, units)
    rules.validate_term(model, term_months)
    rules.validate_price(model, term_months, order.unit_price)
    rules.validate_start(starts_at, context.now)
    reservation = Reservation(
        id=f"res_{token_hex(10)}",
        revision=context.writer.revision,
        endpoint=endpoint.name,
        model=endpoint.model,
        workspace=endpoint.workspace,
        units=units,
        term_months=term_months,
        starts_at=starts_at.astimezone(UTC),
        expires_at=terms.compute_term_end(starts_at, term_months),
        unit_price=terms.get_unit_prices(model)[term_months],
        renews=renews,
    )
    rules.validate_availability(model, context.state.get_model_reservations(endpoint.model), reservation)
    context.writer.add_reservation(endpoint, reservation)
    action = "reservation.renew" if renews else "reservation.create"
    after = to_wire_reservation(reservation, context.now)
    context.add_audit_entry(action, f"reservations/{reservation.id}", f"models/{endpoint.model}", None, after)
    return reservation


def get_reservable_model(context: ReadContext, model: str) -> Model:
    """Return the config of `model`, or raise `unknown_model`."""
    if model not in context.file_config.models:
        message = f"{model!r} cannot be reserved. {suggest_name(model, context.file_config.models)}"
        raise build_field_error("model", message, Code.UNKNOWN_MODEL)
    return context.file_config.models[model]


def get_managed_endpoint(context: ReadContext, name: str, action: str) -> ReservedEndpoint:
    """Return the reserved endpoint `name`, or raise unless the principal may perform `action` on it."""
    if name in context.declared_endpoints:
        message = f"The endpoint {name!r} belongs to the config file, so it can be changed only there."
        raise build_api_error(Code.OWNED_BY_FILE, message)
    endpoint = context.get_visible_endpoint(name)
    context.require_manage(f"models/{endpoint.model}", action)
    return endpoint


def to_wire_reservation(reservation: Reservation, now: datetime) -> wire.Reservation:
    price = terms.compute_total_price(reservation.units, reservation.unit_price, reservation.term_months)
    return copy_fields(reservation, wire.Reservation, status=reservation.get_status(now), total_price=price)


def to_preview(reservation: wire.Reservation, is_repeat: bool) -> wire.Preview:
    """Return the preview of a dry run's `reservation`. `is_repeat` means that it is already purchased."""
    return copy_fields(reservation, wire.Preview, already_bought=is_repeat)


def _get_visible_reservation(context: ReadContext, id: str) -> Reservation:
    reservation = context.state.reservations.get(id)
    if reservation is None or not context.can_view(reservation.model, reservation.workspace):
        raise build_api_error(Code.NOT_FOUND, f"There is no reservation {id[:200]!r}.")
    return reservation
