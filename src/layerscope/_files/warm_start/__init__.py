"""Copies the tensors of any source into a model's weights, for ``layerscope.warm_start``.

loading.py   pairs the names, checks shapes and values, and only then assigns
guesses.py   refuses pairs that the names do not settle
torch.py, keras.py, tensorflow.py   list one framework's weights, each as an `AssignableWeight`
"""
