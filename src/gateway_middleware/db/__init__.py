"""The ledger: reservations, and the services and limits set through the API, stored in SQL.

Every module except `ledger_state` and `merge` imports SQLAlchemy, and is loaded only if there is a ledger.
"""
