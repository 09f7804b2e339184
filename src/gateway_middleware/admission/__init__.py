"""Admission: which limits apply to a request, whether it fits them, and what it is charged.

`AdmissionController.acquire` returns a `Lease`. Only this package reads or changes the counter store.
"""
