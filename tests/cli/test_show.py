import json
import math

import pytest
from rich.cells import cell_len

import layerscope


def output(name):
    return ("activation", name, name)


def line_of(result, start):
    (line,) = (line for line in result.stdout.splitlines() if line.startswith(start + " "))
    return line.split()[1:]


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_layers_come_in_execution_order_with_their_tensors_joined(cli, make_run):
    run = make_run(
        {
            output("z"): lambda step: [-step, step],
            output("a"): lambda step: [-2, 2],
            ("grad", "a.weight", "a"): lambda step: [3],
            ("grad", "a.bias", "a"): lambda step: [4],
            ("weight", "a.weight", "a"): lambda step: [6, 8],
            ("weight", "a.frozen", "a"): lambda step: [1000],
            ("update", "a.weight", "a"): lambda step: [0.5],
        },
        scalars={"loss": lambda step: 10 - step},
    )
    data = strict(cli("show", run, "--json").stdout)
    z, a = data["layers"]
    assert (z["layer"], z["activation_std"]["last"], z["grad_norm"]) == ("z", 9, None)
    assert (a["grad_norm"]["last"], a["update_ratio"]["last"]) == (5, 0.05)
    assert [data["scalars"][0][key] for key in ("name", "last", "max")] == ["loss", 1, 10]
    assert line_of(cli("show", run), "a")[::2] == ["2.00", "5.00", "0.0500"]


@pytest.mark.parametrize("name", ["loss", "train/loss"])
def test_a_nan_in_the_loss_comes_before_that_steps_gradients(cli, make_run, name):
    run = make_run(
        {("grad", "a.weight", "a"): lambda step: [1 if step < 3 else math.nan]},
        scalars={name: lambda step: 1 if step < 3 else math.nan},
    )
    assert "First NaN or Inf: step 3, in the loss" in cli("show", run).stdout


def test_nan_zero_and_not_recorded_look_different(cli, make_run):
    story = [[1, 3], [0, 0], None, [1, math.nan], [1, math.inf]]
    run = make_run(
        {
            output("story"): lambda step: story[step],
            output("zero"): lambda step: [0],
            output("nan"): lambda step: [math.nan],
        },
        steps=5,
    )
    result = cli("show", run)
    assert line_of(result, "story") == ["Inf", "▄0·!!", "-", "-"]
    assert line_of(result, "zero")[:2] == ["0", "00000"]
    assert line_of(result, "nan")[:2] == ["NaN", "!!!!!"]
    assert "First NaN or Inf: step 0, activation nan" in result.stdout
    layers = strict(cli("show", run, "--json").stdout)["layers"]
    assert [layer["activation_std"]["last"] for layer in layers] == ["Infinity", 0, "NaN"]
    assert layers[0]["activation_std"]["first_non_finite_step"] == 3


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("options", [[], ["--stat", "mean"]])
def test_long_names_fit_and_lose_nothing(cli, make_run, columns, options):
    name = "encoder.layer.11.attention.output.LayerNorm"
    kinds = ("activation", "grad", "weight", "update")
    tensors = {(kind, name, name): lambda step: [-3.21e-12, 1.23e-12] for kind in kinds}
    result = cli("show", make_run(tensors, steps=100), *options, columns=columns)
    lines = result.stdout.splitlines()
    assert max(map(cell_len, lines)) <= columns
    assert "…" not in result.stdout
    assert name in "".join(line.split()[0] for line in lines if line)
    assert ("-9.90e-13" if options else "2.22e-12") in result.stdout


@pytest.mark.parametrize("options", [[], ["--name", "*"]])
def test_names_stay_text(cli, make_run, options):
    name = "[/bold]:smile:\x1b[2J\n\u202e"
    gap = (2, "gap", {"last_step": 4, "reason": name})
    run = make_run({output(name): lambda step: [1]}, scalars={name: float}, events=[gap])
    shown = cli("show", run, *options).stdout
    assert shown.count(r"[/bold]:smile:\x1b[2J\n\u202e") == 3
    assert "Gap: steps 2-4" in shown


def test_filters_choose_tensors_and_statistic(cli, make_run):
    names = ("fc.weight", "fc.bias")
    kinds = ("grad", "weight")
    run = make_run({(k, n, "fc"): lambda step: [0] * step + [1] for k in kinds for n in names})
    options = ("--kind", "grad", "--name", "*.bias", "--stat", "zeros", "--json")
    (row,) = strict(cli("show", run, *options).stdout)["tensors"]
    assert [row[key] for key in ("kind", "name", "min", "last")] == ["grad", "fc.bias", 0, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--kind", "grads"], "Did you mean 'grad'?"),
        (["--stat", "nrom"], "Did you mean 'norm'?"),
        (["--name", "layer2"], "Did you mean 'layer1'?"),
        (["--kind", "buffer"], "It has: activation."),
    ],
)
def test_bad_filters_are_one_line(cli, make_run, options, message):
    result = cli("show", make_run({output("layer1"): lambda step: [1]}), *options)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_a_run_with_no_steps_says_so(cli, make_run):
    run = make_run({}, steps=0)
    assert "No statistics yet" in cli("show", run).stdout
    assert strict(cli("show", run, "--json").stdout)["steps"]["last"] is None


def test_damage_is_named_and_the_rest_shown(cli, make_run):
    run = make_run({output("a"): lambda step: [1]}, scalars={"loss": float})
    (segment,) = (run / "stats").glob("*.parquet")
    segment.write_bytes(segment.read_bytes()[:-20])
    result = cli("show", run)
    assert result.exit_code == 0
    assert line_of(result, "loss")[0] == "9.00"
    assert f"Damaged: stats/{segment.name}" in result.stdout
    (warning,) = result.stderr.splitlines()
    assert warning.startswith("warning: ")


@pytest.mark.parametrize("stat", ["idle_units", "dead_units"])
def test_units_are_shown_only_where_they_were_counted(cli, tmp_path, stat):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())
    model[0].bias.data.fill_(-99)
    with layerscope.watch(model, path=tmp_path / "run"):
        for _ in range(20):
            model(torch.ones(8, 4)).sum().backward()
    rows = strict(cli("show", tmp_path / "run", "--stat", stat, "--json").stdout)["tensors"]
    last = {(row["kind"], row["name"]): row["last"] for row in rows}
    assert (last["activation", "0"], last["activation", "1"]) == (0, 3)
    assert ("weight", "0.weight") not in last
