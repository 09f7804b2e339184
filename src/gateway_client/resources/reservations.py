"""Reserved capacity: `gateway.models`, `gateway.endpoints` and `gateway.reservations`."""

from datetime import datetime
from decimal import Decimal

from gateway_client._operation import Resource, operation, paginated
from gateway_client._sender import AnySender, RequestSpec
from gateway_client.wire import reservations as wire
from gateway_client.wire.base import Page
from gateway_client.wire.models import Estimate, Model, Workload
from gateway_client.wire.reservations import Endpoint, NewEndpoint, Preview, Reservation, Status


class ModelsResource[SenderT: AnySender](Resource[SenderT]):
    """The models that can be reserved."""

    @paginated
    def list(self) -> RequestSpec[Page[Model]]:
        """List the models, with their terms and free units."""
        return self._build_spec("GET", ("models",), Page[Model])

    @operation
    def estimate(
        self,
        model: str,
        *,
        requests_per_minute: float,
        input_tokens: float,
        output_tokens: float,
        cache_hit_rate: float = 0.0,
    ) -> RequestSpec[Estimate]:
        """Return the units that a workload needs, and their price per term. Tokens are means per request."""
        workload = Workload(
            requests_per_minute=requests_per_minute,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_hit_rate=cache_hit_rate,
        )
        return self._build_spec("POST", ("models", model, "estimate"), Estimate, json=workload)


class EndpointsResource[SenderT: AnySender](Resource[SenderT]):
    """The endpoints that the config file declares, and the reserved ones that were purchased."""

    @paginated
    def list(self) -> RequestSpec[Page[Endpoint]]:
        """List the endpoints that are visible to the principal."""
        return self._build_spec("GET", ("endpoints",), Page[Endpoint])

    @operation
    def get(self, name: str) -> RequestSpec[Endpoint]:
        """Return an endpoint, with its coverage and reservations."""
        return self._build_spec("GET", ("endpoints", name), Endpoint)

    @operation
    def create(
        self,
        name: str,
        *,
        model: str,
        units: int,
        term_months: int,
        workspace: str | None = None,
        unit_price: Decimal | None = None,
        idempotency_key: str | None = None,
    ) -> RequestSpec[Endpoint]:
        """Create a reserved endpoint and purchase its first reservation, which cannot be cancelled.

        `workspace` defaults to the principal's, and `idempotency_key` to a random key. With `unit_price`, any
        other price raises `PriceChangedError`.
        """
        body = NewEndpoint(
            name=name,
            model=model,
            units=units,
            term_months=term_months,
            workspace=workspace,
            unit_price=unit_price,
        )
        return self._build_create_spec(("endpoints",), body, Endpoint, idempotency_key)

    @operation
    def preview(
        self,
        name: str,
        *,
        model: str,
        units: int,
        term_months: int,
        workspace: str | None = None,
        idempotency_key: str | None = None,
    ) -> RequestSpec[Preview]:
        """Dry-run `create`: return what it would purchase, or raise its error."""
        body = NewEndpoint(name=name, model=model, units=units, term_months=term_months, workspace=workspace)
        return self._build_create_spec(("endpoints", "preview"), body, Preview, idempotency_key)

    @operation
    def delete(self, name: str) -> RequestSpec[None]:
        """Delete an endpoint whose reservations have all expired. The reservations stay in the ledger."""
        return self._build_delete_spec(("endpoints", name))


class ReservationsResource[SenderT: AnySender](Resource[SenderT]):
    """Prepaid model units. A reservation cannot be cancelled or edited, so neither has a method.

    A purchase is safe to retry, because it carries an idempotency key, which is random by default. Pass
    `idempotency_key` to make it safe to repeat from another method call or process too. Pass the quoted
    `unit_price`, and any other price raises `PriceChangedError`.
    """

    @paginated
    def list(
        self,
        endpoint: str | None = None,
        *,
        model: str | None = None,
        workspace: str | None = None,
        status: Status | None = None,
    ) -> RequestSpec[Page[Reservation]]:
        """List the matching reservations in order of purchase, including those of deleted endpoints."""
        segments = ("reservations",) if endpoint is None else ("endpoints", endpoint, "reservations")
        params = {"model": model, "workspace": workspace, "status": status}
        return self._build_spec("GET", segments, Page[Reservation], params=params)

    @operation
    def get(self, id: str) -> RequestSpec[Reservation]:
        """Return the reservation with this `id`."""
        return self._build_spec("GET", ("reservations", id), Reservation)

    @operation
    def create(
        self,
        endpoint: str,
        *,
        units: int,
        term_months: int,
        starts_at: datetime | None = None,
        unit_price: Decimal | None = None,
        idempotency_key: str | None = None,
    ) -> RequestSpec[Reservation]:
        """Purchase more units for `endpoint`, from now or from `starts_at`, which needs a time zone."""
        body = wire.NewReservation(
            units=units, term_months=term_months, starts_at=starts_at, unit_price=unit_price
        )
        segments = ("endpoints", endpoint, "reservations")
        return self._build_create_spec(segments, body, Reservation, idempotency_key)

    @operation
    def renew(
        self,
        id: str,
        *,
        units: int | None = None,
        term_months: int | None = None,
        unit_price: Decimal | None = None,
        idempotency_key: str | None = None,
    ) -> RequestSpec[Reservation]:
        """Purchase a reservation's only successor at the current price. It starts when this one expires."""
        body = wire.Renewal(units=units, term_months=term_months, unit_price=unit_price)
        return self._build_create_spec(("reservations", id, "renew"), body, Reservation, idempotency_key)

    @operation
    def preview(
        self,
        endpoint: str,
        *,
        units: int,
        term_months: int,
        starts_at: datetime | None = None,
        idempotency_key: str | None = None,
    ) -> RequestSpec[Preview]:
        """Dry-run `create`: return what it would purchase, or raise its error."""
        body = wire.NewReservation(units=units, term_months=term_months, starts_at=starts_at)
        segments = ("endpoints", endpoint, "reservations", "preview")
        return self._build_create_spec(segments, body, Preview, idempotency_key)

    @operation
    def preview_renewal(
        self,
        id: str,
        *,
        units: int | None = None,
        term_months: int | None = None,
        idempotency_key: str | None = None,
    ) -> RequestSpec[Preview]:
        """Dry-run `renew`: return what it would purchase, or raise its error."""
        body = wire.Renewal(units=units, term_months=term_months)
        segments = ("reservations", id, "renew", "preview")
        return self._build_create_spec(segments, body, Preview, idempotency_key)
