"""Tells the user of findings while the training runs, and ends the training if that is asked for.

    live.py --findings--> Dispatcher --a queue and a thread each--> the AlertReceivers

dispatch.py    `Alert`, the `AlertReceiver` protocol, and `Dispatcher`, which sends findings once.
receivers.py   The receivers that the options ask for. To add one, start in `receivers_for`.
webhook.py     The receiver that posts JSON.
nans.py        Spots a harmful NaN in rows as they are written, with no diagnosis.
hangs.py       The watchdog, which notices a step that is stuck.
stacks.py      Tells from the threads' stacks where it is stuck, and whether it has a reason.
relay.py       Carries a NaN or a hang from another rank to rank 0.
stopping.py    ``stop_on``.
"""
