import json

import pytest
from typer.testing import CliRunner

from layerscope._cli import app


def run(*arguments):
    return CliRunner().invoke(app, ["float", *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    ("text", "bits", "value"),
    [
        ("-2", 0xC000, -2),
        ("-.5", 0xB800, -0.5),
        ("-6e-8", 0x8001, -(2.0**-24)),
        ("-0", 0x8000, 0),
        ("-inf", 0xFC00, "-Infinity"),
        ("NaN", 0x7E00, "NaN"),
        ("0x7bff", 0x7BFF, 65504),
        ("0b0011110000000000", 0x3C00, 1),
        ("1e999999999", 0x7C00, "Infinity"),
    ],
)
def test_values(text, bits, value):
    (found,) = json.loads(run(text, "fp16", "--json").stdout)["formats"]
    assert (found["format"], found["bits"], found["value"]) == ("float16", bits, value)
    assert int(found["hex"], 0) == int(found["binary"], 0) == bits
    assert found["hex"] in run(text, "fp16").stdout


def test_a_bit_pattern_picks_the_formats_of_its_width():
    found = json.loads(run("--json", "0x3f80").stdout)["formats"]
    assert {item["format"]: item["value"] for item in found} == {"float16": 1.875, "bfloat16": 1}


def test_losses_are_explained():
    assert "-448.0 to 448.0" in run("500").stdout
    assert "underflow" in run("1e-9", "fp16").stdout
    assert "0.0999755859375" in run("0.1", "fp16").stdout


@pytest.mark.parametrize(
    "arguments", [["ten"], ["1", "int8"], ["0x10000", "fp16"], ["-0x3c00"], ["1", "--jsn"], [""]]
)
def test_bad_input(arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
