"""The purchase pages: a new endpoint, more capacity or a renewal. Each has a form and a review.

The review is a dry run of the purchase, so it has passed every rule and permission check, and shows the real
dates and price. The purchase then runs the API's operations in one transaction, at the reviewed price.
"""

from collections.abc import Awaitable, Callable, Mapping
from decimal import Decimal
from functools import partial
from secrets import token_hex, token_urlsafe

from msgspec import Struct
from msgspec.structs import replace
from starlette.responses import Response

from gateway_client.wire.base import Text
from gateway_client.wire.errors import Code
from gateway_client.wire.models import Workload
from gateway_client.wire.reservations import NewEndpoint, NewReservation, Renewal, Reservation, Units
from gateway_client.wire.services import NewService, ServiceChange
from gateway_middleware.api.arguments import convert_fields
from gateway_middleware.config.schema import RESERVED_PREFIX
from gateway_middleware.console.pages.endpoints import find_routes
from gateway_middleware.console.request import AuthenticatedRequest
from gateway_middleware.errors import GatewayError, build_api_error
from gateway_middleware.management import reservations
from gateway_middleware.management.context import WriteContext, build_field_error
from gateway_middleware.management.endpoints import create_endpoint
from gateway_middleware.management.models import estimate_workload, list_models
from gateway_middleware.management.operation import OperationContext, hash_json, write_operation
from gateway_middleware.management.pagination import Paging
from gateway_middleware.management.services import create_service, update_service
from gateway_middleware.reservations.terms import compute_total_price

_NEW_SERVICE = "+"

OrderBody = NewEndpoint | NewReservation | Renewal


# The field names of `Reroute` and `Order` are hashed into idempotency records, so they must not change.
class Reroute(Struct, frozen=True):
    """The route that `service` gets with a new endpoint. A `new` service matches only that model."""

    service: str
    route: tuple[str, ...]
    new: bool


class Order(Struct, frozen=True):
    """A purchase. `target` is the endpoint to add to, or the id of the reservation to renew."""

    body: OrderBody
    target: str = ""
    reroute: Reroute | None = None


class _Confirmation(Struct, frozen=True):
    unit_price: Decimal
    once: Text


class _UnitsField(Struct, frozen=True):
    units: Units


async def handle_new_endpoint(request: AuthenticatedRequest) -> Response:
    """Purchase a new endpoint, optionally with a service route."""
    context = request.context
    eligible = context.managed_models
    if not eligible:
        reason = "Buying needs MANAGE on a model."
        if not context.file_config.models:
            reason = "No model is reservable: add [models.NAME]."
        raise build_api_error(Code.PERMISSION_DENIED, reason)
    model = request.get_text("model") if request.get_text("model") in eligible else eligible[0]

    def parse_order() -> Order:
        body, service = request.parse_fields(NewEndpoint), request.get_text("service")
        if request.get_text("fallback") and not service:
            message = "a fallback is part of a service's route. Choose the service, or no fallback."
            raise build_field_error("service", message)
        route = (RESERVED_PREFIX + body.model, *filter(None, [request.get_text("fallback")]))
        is_new = service == _NEW_SERVICE
        reroute = Reroute(body.name if is_new else service, route, is_new) if service else None
        return Order(body, reroute=reroute)

    services = context.config.services
    api_services = [
        name
        for name, service in services.items()
        if context.is_admin and name not in context.file_config.services and service.kind == "model"
    ]
    initial = {"model": model, "workspace": context.workspace, "service": "" if services else _NEW_SERVICE}

    async def render_form(error: GatewayError | None) -> Response:
        variables = {
            "eligible": eligible,
            "routes": find_routes(context, RESERVED_PREFIX + model),
            "api_services": api_services,
            "can_create": context.is_admin and await _can_create_service(request.operation_context, model),
        }
        return await _render_order_form(request, "create", model, initial, variables, error)

    return await _run_purchase_flow(request, parse_order, render_form)


async def handle_add_capacity(request: AuthenticatedRequest, name: str) -> Response:
    """Purchase another reservation on the endpoint `name`."""
    endpoint = reservations.get_managed_endpoint(request.context, name, "Buying")

    def parse_order() -> Order:
        # The field has no time zone, and its label says UTC.
        start = {"starts_at": f"{request.get_text('starts_at')}:00Z"} if request.get_text("starts_at") else {}
        return Order(request.parse_fields(NewReservation, **start), name)

    coverage = endpoint.coverage.get_units(request.context.now.timestamp())
    variables = {"name": name, "previous": None, "coverage": coverage}
    render_form = partial(_render_order_form, request, "add", endpoint.model, {}, variables)
    return await _run_purchase_flow(request, parse_order, render_form)


async def handle_renewal(request: AuthenticatedRequest, id: str) -> Response:
    """Purchase the successor of the reservation `id`."""
    previous = await reservations.get_reservation(request.operation_context, id)
    request.context.require_manage(f"models/{previous.model}", "Renewing")
    initial = {"units": str(previous.units), "term_months": str(previous.term_months)}
    variables = {"name": previous.endpoint, "previous": previous}
    render_form = partial(_render_order_form, request, "add", previous.model, initial, variables)
    return await _run_purchase_flow(request, lambda: Order(request.parse_fields(Renewal), id), render_form)


async def _run_purchase_flow(
    request: AuthenticatedRequest,
    parse_order: Callable[[], Order],
    render_form: Callable[[GatewayError | None], Awaitable[Response]],
) -> Response:
    try:
        if request.is_post:
            return await _confirm_order(request, parse_order())
        if request.get_text("review"):
            return await _render_review(request, parse_order())
    except GatewayError as error:
        if error.status == 503:
            raise  # the purchase may have been committed, so only resubmitting this same form is safe
        return await render_form(error)
    return await render_form(None)


async def _confirm_order(request: AuthenticatedRequest, order: Order) -> Response:
    confirmation = request.parse_fields(_Confirmation)
    # A form purchases at most once, even if the price changes between its submissions.
    idempotency_key = hash_json([confirmation.once, _remove_price(order)])
    context = request.operation_context._replace(idempotency_key=idempotency_key)
    try:
        reservation = await _execute_order(context, order.body, order.target, order.reroute)
    except GatewayError as error:
        if error.code != Code.PRICE_CHANGED:
            raise
        return await _render_review(request, order, error)
    return request.redirect_with_notice("bought", "endpoints", reservation.endpoint)


async def _render_review(
    request: AuthenticatedRequest, order: Order, price_error: GatewayError | None = None
) -> Response:
    body = _remove_price(order).body  # the review shows the current price
    quote, _ = await _execute_order.dry_run(request.operation_context, body, order.target, order.reroute)
    routes = find_routes(request.context, RESERVED_PREFIX + quote.model)
    return request.render_page("review", price_error, order=order, quote=quote, routes=routes)


async def _render_order_form(
    request: AuthenticatedRequest,
    template: str,
    model_name: str,
    initial: dict[str, str],
    variables: Mapping[str, object],
    error: GatewayError | None,
) -> Response:
    reservations.get_reservable_model(request.context, model_name)
    paging = Paging(limit=len(request.context.file_config.models))
    catalogue = await list_models(request.operation_context, paging)
    model = next(model for model in catalogue.items if model.name == model_name)
    form = {"units": str(model.min_units), "term_months": str(model.terms[0].term_months), **initial}
    form.update(request.fields)
    if form["term_months"] not in [str(term.term_months) for term in model.terms]:
        form["term_months"] = str(model.terms[0].term_months)
    try:
        units = convert_fields({"units": form["units"]}, _UnitsField).units
        totals = {term: compute_total_price(units, term.unit_price, term.term_months) for term in model.terms}
    except GatewayError:
        totals = {}
    variables = {**variables, **await _compute_estimate(request, model_name), "form_token": token_urlsafe(16)}
    return request.render_page(
        template, error, form=form, model=model, catalogue=catalogue.items, totals=totals, **variables
    )


async def _compute_estimate(request: AuthenticatedRequest, model: str) -> dict[str, object]:
    if not all(map(request.get_text, ("requests_per_minute", "input_tokens", "output_tokens"))):
        return {"estimate": None, "estimate_error": None}
    try:
        workload = request.parse_fields(Workload, cache_hit_rate=request.parse_percent("cached_percent") or 0)
        estimate = await estimate_workload(request.operation_context, model, workload)
        return {"estimate": estimate, "estimate_error": None}
    except GatewayError as error:
        return {"estimate": None, "estimate_error": error}


async def _can_create_service(context: OperationContext, model: str) -> bool:
    """Return whether a new service for `model` would be accepted. Another may already match its requests."""
    try:
        await create_service.dry_run(context, _build_service(token_hex(8), model, (RESERVED_PREFIX + model,)))
    except GatewayError as error:
        if error.status == 503:
            raise
        return False
    return True


def _build_service(name: str, model: str, route: tuple[str, ...]) -> NewService:
    return NewService(name=name, models=(model,), route=route)


def _remove_price(order: Order) -> Order:
    return replace(order, body=replace(order.body, unit_price=None))


@write_operation("_place")
def _execute_order(
    context: WriteContext, body: OrderBody, target: str, reroute: Reroute | None
) -> Reservation:
    # `body` is a separate argument, so that the idempotency hash excludes its price.
    if isinstance(body, Renewal):
        return reservations.renew_reservation.apply(context, target, body)
    if isinstance(body, NewReservation):
        return reservations.create_reservation.apply(context, target, body)
    endpoint = create_endpoint.apply(context, body)
    if reroute and reroute.new:
        create_service.apply(context, _build_service(reroute.service, body.model, reroute.route))
    elif reroute:
        update_service.apply(context, reroute.service, ServiceChange(route=reroute.route))
    return endpoint.reservations[0]
