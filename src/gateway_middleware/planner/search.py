"""The search over unit counts, and the monthly cost of each."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import pairwise
from math import ceil, gcd

from msgspec import Struct

from gateway_client.wire.models import Workload
from gateway_middleware.config import Model
from gateway_middleware.config.schema import Price
from gateway_middleware.planner.replay import MinuteOverflowModel, Replay
from gateway_middleware.planner.traffic import MINUTE, MinuteTotals, ProgressCallback, Tokens, Trace
from gateway_middleware.pricing import UNITS_PER_CURRENCY, Weights, compute_cost_weights
from gateway_middleware.reservations.sizing import estimate_units
from gateway_middleware.reservations.terms import compute_total_price, get_unit_prices

_MONTH_SECONDS = 730 * 3600
_MAX_PASSES = 3
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 64, 1000
_WORK_PER_PASS = 50_000_000
"""In rows times capacities."""
_CENT = Decimal("0.01")


class PlanningError(ValueError):
    """There is too little traffic to plan from."""


class PlanOption(Struct, frozen=True, kw_only=True):
    """A unit count and a term, with the overflow served by the fallback."""

    units: int
    term_months: int
    overflow_share: float
    """The fraction of weighted tokens that overflow, from 0 to 1."""
    monthly_cost: Decimal
    """The cost of the reservation plus that of the overflow, rounded to cents."""


class Plan(Struct, frozen=True, kw_only=True):
    """The options for some traffic. Each named option is on its cheapest term."""

    options: tuple[PlanOption, ...]
    """Sorted by units and then by term, from zero units to the peak, with none above `max_units`."""
    cheapest: PlanOption
    peak: PlanOption
    """The fewest units with no overflow. It may be above `max_units`."""
    estimated: PlanOption
    """The estimator's result for the traffic's averages. It may be above `max_units`."""
    no_reservation: PlanOption
    """Zero units: the fallback serves all traffic."""
    request_count: int
    seconds: float
    """The duration of the traffic. Costs assume that it repeats all month."""

    def sample_unit_counts(self, max_count: int) -> list[int]:
        """Return about `max_count` evenly spaced unit counts, including those of the named options."""
        unit_counts = sorted({option.units for option in self.options})
        if len(unit_counts) <= max_count:
            return unit_counts
        cheapest_index, max_units = unit_counts.index(self.cheapest.units), unit_counts[-1]
        sample = {max_units, *unit_counts[max(cheapest_index - 1, 0) : cheapest_index + 2]}
        sample |= {self.estimated.units} & set(unit_counts)
        step = gcd(*unit_counts)
        for target in range(0, max_units, ceil(max_units / max_count / step) * step):
            sample.add(min(unit_counts, key=lambda units: abs(units - target)))
        return sorted(sample)


def plan_from_trace(
    trace: Trace,
    model: Model,
    fallback_price: Price,
    *,
    use_holds: bool = True,
    progress: ProgressCallback = lambda _: None,
) -> Plan:
    """Replay `trace` against `model`, with overflow at `fallback_price`, or raise `PlanningError`.

    `use_holds` is false for a service with `hold = "none"`.
    """
    seconds = trace.time[-1] - trace.time[0] if trace.time else 0
    if any(earlier > later for earlier, later in pairwise(trace.time)):
        raise ValueError("trace.time is not sorted.")
    total = Tokens(sum(trace.input), sum(trace.cached), sum(trace.output))
    search = _Search(model, fallback_price, len(trace.time), total, seconds)
    progress(0)
    return search.build_plan(Replay(trace, search.weights, use_holds), len(trace.time), progress)


def plan_from_minutes(
    minutes: Iterable[MinuteTotals], model: Model, fallback_price: Price, *, seconds: float
) -> Plan:
    """Plan from the per-minute totals of a period of `seconds`, or raise `PlanningError`.

    `minutes` may be in any order and may omit idle minutes. They should include the traffic that overflowed.
    Totals hide the bursts within a minute, so this tends to find less overflow than `plan_from_trace`.
    """
    active_minutes = [minute for minute in minutes if minute.requests]
    request_count, *tokens = (sum(minute[column] for minute in active_minutes) for column in range(4))
    search = _Search(model, fallback_price, request_count, Tokens(*tokens), seconds)
    return search.build_plan(MinuteOverflowModel(active_minutes, search.weights), 1, lambda _: None)


class _Search:
    """Evaluates every unit count or, if there are too many, samples them and refines the sample."""

    def __init__(
        self, model: Model, fallback_price: Price, request_count: int, total: Tokens, seconds: float
    ) -> None:
        self.weights = Weights(model.output_weight, model.cached_weight)
        if not self.weights.compute_weighted_sum(*total):
            raise PlanningError("The traffic has no weighted tokens, so there is nothing to reserve for.")
        if seconds < MINUTE:
            raise PlanningError(
                f"The traffic covers {seconds:.3g} seconds, and capacity is counted per minute. "
                "Plan from a longer period."
            )
        self._model, self._request_count, self._total, self._seconds = model, request_count, total, seconds
        self._cost_weights = compute_cost_weights(fallback_price)
        self._options_by_units = {0: self._build_options(0, total)}

    def build_plan(
        self, traffic: Replay | MinuteOverflowModel, row_count: int, progress: ProgressCallback
    ) -> Plan:
        model, step, options_by_units = self._model, self._model.unit_step, self._options_by_units
        batch_size = min(max(_WORK_PER_PASS // row_count, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
        upper_bound = ceil(traffic.compute_sufficient_capacity() / (model.tokens_per_unit * step)) * step
        max_units = upper_bound = max(upper_bound, model.effective_min_units)
        if model.max_units is not None:
            max_units = min(upper_bound, model.max_units // step * step)
        estimated_units = self._estimate_units()
        pending = {estimated_units, upper_bound, max_units, *self._sample_between(0, max_units, batch_size)}
        pass_count = 1 if max_units == upper_bound <= step * batch_size else _MAX_PASSES
        for pass_index in range(pass_count):
            if not (batch := sorted(pending - {0})):
                break

            def report_progress(fraction: float, pass_index: int = pass_index) -> None:
                progress((pass_index + fraction) / pass_count)

            capacities = [units * model.tokens_per_unit for units in batch]
            overflows = traffic.compute_overflow(capacities, report_progress)
            for units, overflow in zip(batch, overflows, strict=True):
                options_by_units[units] = self._build_options(units, overflow)
            cheapest_units = _find_cheapest(self._list_options(max_units)).units
            peak_units = self._find_peak()
            pending = {
                units
                for low, high in pairwise(sorted(options_by_units))
                if high == peak_units or (cheapest_units in (low, high) and high <= max_units)
                for units in self._sample_between(low, high, batch_size // 3)
            }
        progress(1)
        peak_units = self._find_peak()
        options = self._list_options(min(max_units, max(peak_units, estimated_units)))
        return Plan(
            options=options,
            cheapest=_find_cheapest(options),
            peak=_find_cheapest(options_by_units[peak_units]),
            estimated=_find_cheapest(options_by_units[estimated_units]),
            no_reservation=options_by_units[0][0],
            request_count=self._request_count,
            seconds=self._seconds,
        )

    def _sample_between(self, low: int, high: int, max_count: int) -> Sequence[int]:
        """Return at most `max_count` purchasable unit counts above `low` and below `high`."""
        step = self._model.unit_step
        unit_counts = range(max(low + step, self._model.effective_min_units), high, step)
        return unit_counts[:: ceil(len(unit_counts) / max_count) or 1]

    def _list_options(self, max_units: int) -> tuple[PlanOption, ...]:
        unit_counts = sorted(units for units in self._options_by_units if units <= max_units)
        return tuple(option for units in unit_counts for option in self._options_by_units[units])

    def _find_peak(self) -> int:
        return min(
            units for units, (option, *_) in self._options_by_units.items() if not option.overflow_share
        )

    def _build_options(self, units: int, overflow: Tokens) -> list[PlanOption]:
        overflow_ratio = self.weights.compute_weighted_sum(*overflow) / self.weights.compute_weighted_sum(
            *self._total
        )
        cost_units = self._cost_weights.compute_weighted_sum(*overflow) * _MONTH_SECONDS / self._seconds
        overflow_cost = Decimal(cost_units) / UNITS_PER_CURRENCY
        return [
            PlanOption(
                units=units,
                term_months=months,
                overflow_share=overflow_ratio,
                monthly_cost=(compute_total_price(units, price, 1) + overflow_cost).quantize(_CENT),
            )
            for months, price in get_unit_prices(self._model).items()
        ]

    def _estimate_units(self) -> int:
        total, request_count = self._total, self._request_count
        averages = Workload(
            requests_per_minute=request_count * MINUTE / self._seconds,
            input_tokens=total.input / request_count,
            output_tokens=total.output / request_count,
            cache_hit_rate=total.cached / total.input if total.input else 0,
        )
        return estimate_units(self._model, averages).units


def _find_cheapest(options: Iterable[PlanOption]) -> PlanOption:
    """Return the cheapest of `options`. A tie goes to the smallest commitment."""
    return min(options, key=lambda option: (option.monthly_cost, option.units, option.term_months))


def choose_renewal_option(plan: Plan, model: Model, remaining_units: int) -> PlanOption | None:
    """Return the cheapest option to top `remaining_units` up to, or None if buying nothing is cheapest."""
    if remaining_units >= plan.cheapest.units:
        return None
    min_units, months = remaining_units + model.effective_min_units, plan.peak.term_months
    options = [
        option for option in plan.options if option.units == remaining_units or option.units >= min_units
    ]
    if min_units > plan.peak.units:  # the plan has no option above the peak
        cost = min_units * get_unit_prices(model)[months]
        options.append(PlanOption(units=min_units, term_months=months, overflow_share=0, monthly_cost=cost))
    cheapest = min(options, key=lambda option: option.monthly_cost, default=None)
    return cheapest if cheapest and cheapest.units > remaining_units else None
