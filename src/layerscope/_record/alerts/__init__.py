"""Tells the user of findings while the training runs.

    live.py --findings--> Dispatcher --a queue and a thread each--> the AlertReceivers

dispatch.py    `Alert`, the `AlertReceiver` protocol, and `Dispatcher`, which sends each finding once.
receivers.py   The receivers that the options ask for. To add one, start in `receivers_for`.
"""
