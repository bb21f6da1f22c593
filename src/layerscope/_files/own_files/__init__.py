"""Matches a model with a file that its own framework wrote, where names alone would not.

A file may number what the model names, spell names differently, or hold more than the weights.

    matching.py       `match_file`, which ``compare`` and ``warm_start`` call
    source.py         `Match`, and the source that shows a file under a model's names
    keras.py          pairs a Keras model's variables with a file's, if the file's record agrees
    keras_layouts.py  where each of Keras's formats puts a model's variables
    peft.py           pairs a PEFT model with one of its saved adapters

For another kind of model, write a function that returns a `Match`, and call it in `match_file`.
"""
