"""Loading a config from a file, a mapping or a `Config`."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from gateway_middleware.config.decode import decode_value
from gateway_middleware.config.schema import Config, Upstream, parse_sqlite_path
from gateway_middleware.config.validation import validate_config
from gateway_middleware.errors import ConfigError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | None


def resolve_config_path(source: ConfigSource) -> Path | None:
    """Return the absolute path of `source`, or None if it is not a path. None selects `GATEWAY_CONFIG`."""
    if source is None:
        source = os.environ.get("GATEWAY_CONFIG")
        if not source:
            raise ConfigError('config: none was given. Pass config="gateway.toml", or set GATEWAY_CONFIG.')
    return Path(source).absolute() if isinstance(source, str | os.PathLike) else None


def load_config(source: ConfigSource = None, *, has_identify: bool = False) -> Config:
    """Load and validate the config in `source`, or raise `ConfigError`.

    `has_identify` is true if the middleware has an `identify` function. Relative paths are resolved
    against the config file's directory, or against the working directory if `source` is not a file.
    """
    path = resolve_config_path(source)
    config = decode_value(read_toml(path) if path else source, Config)
    config = _resolve_paths(config, path.parent if path else Path.cwd())
    validate_config(config, has_identify=has_identify)
    return config


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`, or raise `ConfigError`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text, parse_float=_parse_float)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8. Save it again with the UTF-8 encoding.") from None
    except tomllib.TOMLDecodeError as error:
        fix = _suggest_syntax_fix(text, str(error))
        raise ConfigError(f"{path}: is not valid TOML. {error}.{fix}") from None
    except ValueError, RecursionError:
        raise ConfigError(f"{path}: a number is too long or nesting is too deep. Remove it.") from None


def _parse_float(text: str) -> float | str:
    """Keep an ambiguous `text` like `20.000` as a string, which float keys accept and integer keys reject."""
    return text if re.fullmatch(r"[1-9]\d{0,2}\.000", text) else float(text)


def _suggest_syntax_fix(text: str, error: str) -> str:
    """Return a hint for the TOML `error` in `text`. The line is not quoted, as it may contain an API key."""
    position = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(position[1]) - 1 if position else -1]
    if number := re.search(r"\b(\w+) *= *(\d{1,3}(?:,\d{3})+)\b", line):
        return f" Write {number[1]} = {number[2].replace(',', '_')}."
    if re.search("[\xa0\u2018\u2019\u201c\u201d]", line):
        return " That line has a no-break space or a curly quote. Replace it with ASCII."
    return ""


def _resolve_paths(config: Config, base_directory: Path) -> Config:
    def resolve_path(path: str | None) -> str | None:
        return path and str(base_directory / os.path.expanduser(path))

    def resolve_key_files[U: Upstream](upstreams: dict[str, U]) -> dict[str, U]:
        return {
            name: replace(upstream, api_key_file=resolve_path(upstream.api_key_file))
            for name, upstream in upstreams.items()
        }

    ledger_url = config.storage.ledger
    if ledger_url and (sqlite_path := resolve_path(parse_sqlite_path(ledger_url))):
        ledger_url = f"sqlite:///{quote(sqlite_path)}"
    storage = replace(config.storage, dir=resolve_path(config.storage.dir), ledger=ledger_url)
    endpoints, models = resolve_key_files(config.endpoints), resolve_key_files(config.models)
    return replace(config, endpoints=endpoints, models=models, storage=storage)
