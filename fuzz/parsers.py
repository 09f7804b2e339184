"""Fuzz the parsers with atheris: `python -m fuzz.parsers TARGET [libFuzzer options]`.

With no TARGET, it lists the targets. A failing input is saved as `crash-…`. Pass that path to reproduce it.
"""

import pkgutil
import re
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris

from fuzz import targets

with atheris.instrument_imports(include=["gateway_middleware", "gateway_client"]):
    for module in pkgutil.iter_modules(targets.__path__, "fuzz.targets."):
        import_module(module.name)

_EDGE_CASE_TOKENS = [
    b"\r\n",
    b"\r",
    b"\n\n",
    b"\xef\xbb\xbf",
    b"\\u006d",
    b"\\ud800",
    b"1e999",
    b"NaN",
    b"/../",
    b"\\u0000",
]


def build_dictionary(seeds):
    """Return a libFuzzer dictionary of the tokens in `seeds`. Parsers written in C give it no coverage."""
    tokens = {*_EDGE_CASE_TOKENS, *re.findall(rb'"\w+": ?|"[^"]{1,40}"|[\w/:-]{3,40}', b" ".join(seeds))}
    escaped_tokens = ("".join(f"\\x{byte:02x}" for byte in token) for token in sorted(tokens))
    return "".join(f'"{token}"\n' for token in escaped_tokens)


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in targets.TARGETS:
        sys.exit(f"TARGET must be one of: {', '.join(targets.TARGETS)}.")
    test_input, seeds = targets.TARGETS[sys.argv[1]]
    arguments = sys.argv[2:]
    directory = Path(tempfile.mkdtemp(prefix="fuzz-"))
    corpus_directory, dictionary_path = directory / "corpus", directory / "dictionary"
    corpus_directory.mkdir()
    for index, seed in enumerate(seeds):
        (corpus_directory / str(index)).write_bytes(seed)
    dictionary_path.write_text(build_dictionary(seeds))
    if all(argument.startswith("-") for argument in arguments):
        arguments.append(str(corpus_directory))
    defaults = [f"-dict={dictionary_path}", "-max_total_time=30", "-timeout=10", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *defaults, *arguments], test_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
