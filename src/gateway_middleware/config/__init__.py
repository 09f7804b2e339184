"""The config schema, and its loading and validation."""

from gateway_middleware.config.load import ConfigSource, load_config
from gateway_middleware.config.schema import Config, Endpoint, Key, Limit, Limits, Model, Service

__all__ = ["Config", "ConfigSource", "Endpoint", "Key", "Limit", "Limits", "Model", "Service", "load_config"]
