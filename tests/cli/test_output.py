import sys

from gateway_middleware.cli.output import print_line, print_result


def test_control_characters_are_escaped(capsys):
    print_line("a\x1b[2Jb")
    print_result(["c\nd\x9b"], {"name": str})
    output = capsys.readouterr().out
    assert r"a\x1b[2Jb" in output
    assert r"c\nd\x9b" in output


def test_table_wider_than_the_terminal_does_not_truncate_cells(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "30")
    print_result(["a" * 20], {"id": str, "endpoint": str.upper})
    assert capsys.readouterr().out == f"id        {'a' * 20}\nendpoint  {'A' * 20}\n"
