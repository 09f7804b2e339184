"""The fuzz targets. Each takes arbitrary bytes, and asserts invariants that hold for every input."""

import json
from itertools import pairwise
from random import Random

TARGETS = {}


def register_target(*seeds):
    """Register the decorated function in `TARGETS`. Each of `seeds` is bytes, or is encoded as JSON."""

    def register_function(function):
        corpus = [seed if isinstance(seed, bytes) else json.dumps(seed).encode() for seed in seeds]
        TARGETS[function.__name__] = function, corpus
        return function

    return register_function


def split_into_chunks(data):
    """Split `data` into chunks, at pseudorandom offsets that depend only on `data`."""
    rng = Random(data)
    offsets = sorted(rng.randrange(len(data) + 1) for _ in range(rng.choice((1, 3, 20))))
    return [data[start:end] for start, end in pairwise([0, *offsets, len(data)])]


class JsonPairs(list):
    """A JSON object as a list of key-value pairs, which preserves duplicate keys."""


def parse_lenient_json(data):
    """Parse `data` with the standard library, as an upstream might. Return None if it is invalid."""
    try:
        return json.loads(data, object_pairs_hook=JsonPairs)
    except ValueError, RecursionError:
        return None


def find_values(document, key):
    """Return every value that an upstream could read for `key`, ignoring case and including duplicates."""
    return [value for name, value in document if name.lower() == key] if type(document) is JsonPairs else []
