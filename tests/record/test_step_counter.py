"""The step counter's states, and the order in which it tells its listener of them."""

import pytest

from layerscope._record.steps import COMPLETE, IDLE, OPEN, StepCounter


class Listener:
    def __init__(self, first=0):
        self.heard, self.paused = [], False
        self.steps = StepCounter(first, self)

    def on_open(self):
        self.heard.append(("open", self.steps.number))
        return not self.paused

    def before_complete(self):
        assert self.steps.state is not COMPLETE

    def on_complete(self):
        self.heard.append(("complete", self.steps.number))

    def before_end(self):
        self.heard.append(("ending", self.steps.number))

    def on_end(self):
        self.heard.append(("ended", self.steps.number))


def test_a_complete_step_lasts_until_the_next_one_opens():
    listener = Listener(first=7)
    steps = listener.steps
    steps.count_optimizer_steps()
    for event in (steps.open, steps.open, steps.complete_call, steps.complete, steps.complete):
        event()
    steps.skip_update()
    steps.note_bad_loss()
    assert (steps.number, steps.upcoming, steps.state) == (7, 8, COMPLETE)
    steps.open()
    assert (steps.number, steps.upcoming, steps.next_to_open, steps.state) == (8, 8, 9, OPEN)
    assert (steps.skips, steps.loss_is_bad) == ([], False)
    assert listener.heard == [
        ("open", 7),
        ("complete", 7),
        ("ending", 7),
        ("ended", 7),
        ("open", 8),
    ]


def test_a_step_that_opened_in_a_pause_is_offered_again():
    listener = Listener()
    listener.paused = True
    listener.steps.open()
    listener.paused = False
    listener.steps.open()
    listener.steps.open()
    assert listener.heard == [("open", 0), ("open", 0)]


def test_a_step_by_hand_stops_the_counting_of_calls():
    steps = Listener().steps
    steps.count_model_calls()
    for _ in range(3):
        steps.complete_call()
        steps.open()
    assert (steps.number, steps.upcoming) == (2, 3)
    steps.complete_by_hand()
    for _ in range(3):
        steps.complete_call()
        steps.open()
    assert (steps.number, steps.upcoming) == (3, 3)


@pytest.mark.parametrize(
    ("counting", "after"), [("count_optimizer_steps", (0, OPEN)), ("count_model_calls", (1, IDLE))]
)
def test_a_last_pass_is_a_step_only_without_an_optimizer(counting, after):
    steps = Listener().steps
    getattr(steps, counting)()
    steps.open()
    steps.end_last()
    assert (steps.number, steps.state) == after
