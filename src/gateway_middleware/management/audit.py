"""The audit log."""

import msgspec
from sqlalchemy import RowMapping

from gateway_client.wire.base import Page, Text
from gateway_client.wire.errors import Code
from gateway_client.wire.usage import AuditEntry
from gateway_middleware.db.ledger import read_audit_entries
from gateway_middleware.errors import build_api_error
from gateway_middleware.management.context import ReadContext
from gateway_middleware.management.operation import read_operation
from gateway_middleware.management.pagination import Paging


class AuditQuery(Paging, frozen=True, kw_only=True):
    """Audit log filters. Each is an exact match, and `target` also matches its subpaths."""

    principal: Text | None = None
    action: Text | None = None
    target: Text | None = None


@read_operation
def list_audit_entries(context: ReadContext, query: AuditQuery) -> Page[AuditEntry]:
    """List the changes to the resources that the principal manages, newest first."""
    if not context.is_admin and not context.managed_subjects:
        raise build_api_error(Code.PERMISSION_DENIED, "The audit log needs MANAGE on a model or a service.")
    filters = {key: value for key in ("principal", "action", "target") if (value := getattr(query, key))}
    subjects = None if context.is_admin else context.managed_subjects
    with context.ledger.database.transaction(write=False) as connection:
        rows = read_audit_entries(connection, filters, subjects, query.decode_cursor(int), query.limit + 1)
    return query.build_page(rows, lambda row: row["id"], _to_wire)


def _to_wire(row: RowMapping) -> AuditEntry:
    states = {key: row[key] and msgspec.json.decode(row[key]) for key in ("before", "after")}
    return AuditEntry(**{key: row[key] for key in AuditEntry.__struct_fields__} | states)
