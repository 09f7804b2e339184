"""Databases for ledger tests: a SQLite file, or a database on a PostgreSQL server started by the test run."""

import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import psycopg
import pytest


class PostgresServer:
    """A PostgreSQL server on loopback, with its data in a temporary directory."""

    def __init__(self, bin_directory):
        self._bin_directory = bin_directory
        self._directory = Path(tempfile.mkdtemp(prefix="gateway-postgres-"))
        self._user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL cannot run as root
        self._database_ids = count()
        if self._user:
            shutil.chown(self._directory, self._user)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self._run_program(
            "initdb", "--username=gateway", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"
        )
        self.start()

    def start(self):
        # A non-UTC time zone exposes timestamps that are read back without conversion to UTC.
        options = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off -c timezone=Asia/Kathmandu"
        self._run_program("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self):
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def remove(self):
        self.stop()
        shutil.rmtree(self._directory)

    def create_database(self):
        name = f"ledger{next(self._database_ids)}"
        server = f"postgresql://gateway@127.0.0.1:{self._port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run_program(self, program, *arguments):
        command = [self._bin_directory / program, "--pgdata=data", *arguments]
        result = subprocess.run(command, cwd=self._directory, user=self._user, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


class PostgresDatabase:
    def __init__(self, server):
        self._server = server
        self.url = server.create_database()

    def execute_sql(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            result = connection.execute(statement)
            return result.fetchall() if result.description else None

    @contextmanager
    def simulate_outage(self):
        self._server.stop()
        try:
            yield
        finally:
            self._server.start()

    @contextmanager
    def hold_exclusive_lock(self):
        with psycopg.connect(self.url) as connection:
            connection.execute("LOCK TABLE gateway_audit")
            yield


class SqliteDatabase:
    def __init__(self, directory):
        self.file = directory / "ledger" / "ledger.db"
        self.url = f"sqlite:///{self.file}"

    def execute_sql(self, statement):
        with closing(sqlite3.connect(self.file, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    @contextmanager
    def simulate_outage(self):
        moved_directory = self.file.parent.rename(self.file.parent.with_name("unmounted"))
        try:
            yield
        finally:
            moved_directory.rename(self.file.parent)

    @contextmanager
    def hold_exclusive_lock(self):
        with closing(sqlite3.connect(self.file, isolation_level=None)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield


_SERVER_KEY = pytest.StashKey[PostgresServer]()


def open_database(dialect, directory, pytest_config):
    """Return an empty database for `dialect`. Without PostgreSQL, skip the test, or fail it in CI."""
    if dialect == "sqlite":
        return SqliteDatabase(directory)
    if _SERVER_KEY not in pytest_config.stash:
        candidates = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
        initdb = next(filter(None, candidates), None)
        if initdb is None:
            abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            abort_test("PostgreSQL is not installed, so the ledger is tested on SQLite alone.")
        server = pytest_config.stash[_SERVER_KEY] = PostgresServer(Path(initdb).resolve().parent)
        pytest_config.add_cleanup(server.remove)
    return PostgresDatabase(pytest_config.stash[_SERVER_KEY])
