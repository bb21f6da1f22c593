"""What `--help` prints."""

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from layerscope._cli import app


def help_of(*command):
    return CliRunner().invoke(app, [*command, "--help"], prog_name="layerscope").stdout


def test_each_command_is_listed_with_its_whole_first_sentence():
    listed = " ".join(help_of().split())
    for name, command in get_command(app).commands.items():
        assert f"{name} {command.help.splitlines()[0]}" in listed


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("run", "SCRIPT [ARGS]..."),
        ("list", "[DIR]"),
        ("diagnose", "RUN..."),
        ("compare", "TARGET REFERENCE [NAME]..."),
    ],
)
def test_the_usage_line_brackets_only_what_is_optional(name, arguments):
    assert help_of(name).splitlines()[0] == f"Usage: layerscope {name} [OPTIONS] {arguments}"
