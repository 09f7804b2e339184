"""The compiled snapshot that requests are served from, and config reloading."""
