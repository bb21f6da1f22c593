"""What the tests of the budget in Keras and JAX share."""

from layerscope._record import budget

# The first steps that these tests have recorded in full. Four light ones follow, to compare.
FIRST = 3


def strides(monkeypatch):
    """Return a list whose one number is the stride that the budget finds, whatever the times."""
    chosen = [1]
    stride = property(lambda _: chosen[0], lambda *_: None)
    monkeypatch.setattr(budget.CostMeter, "stride", stride, raising=False)
    return chosen


def full_steps(run):
    steps = run.steps()
    flagged = steps["step"][steps["recorded"]].tolist()
    assert flagged == sorted(set(run.stats("grad")["step"]))
    return flagged


def norms_of(run, name):
    """Return a parameter's gradient norm in each step, from the signal or else from its rows."""
    rows = run.stats("grad").query("name == @name")
    signal = run.sql(f"SELECT * FROM signals WHERE name = 'grad_norm' AND layer = '{name}'")
    found = dict(zip(rows["step"], rows["norm"], strict=True))
    found |= zip(signal["step"], signal["value"], strict=True)
    return [found[step] for step in range(len(run.steps()))]
