"""A run's hyperparameters: those that the user gives, and those that are found without asking.

values.py     turns nested settings into flat names and plain values, and says which are safe
gatherer.py   asks each source, settles clashes between them, and writes the result
arguments.py  the command line, as argparse, Click, Typer, Abseil or Hydra parsed it
program.py    the user's running code: its files, and the configs in its variables
models.py     the settings of models and trainers, and the seed
git.py        the commit of the user's code

Each framework describes its optimizers in its own `optimizer_settings.py`. To add another source,
write a function that yields dicts or configs, and list it in `HparamGatherer.gather`.
"""
