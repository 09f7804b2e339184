"""The counter store that several machines share, in Redis or Valkey."""
