"""A classifier for scikit-learn's digits. From the repository's root:

layerscope train --params examples/digits/params.yaml --model examples/digits/model.py:Digits
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from layerscope import runner


class Digits(runner.Model):
    def __init__(self, params):
        super().__init__(mixed_precision=params["model"]["mixed_precision"])
        self.learning_rate = params["optimizer"]["learning_rate"]
        self.hidden = keras.layers.Dense(params["model"]["width"], "relu", name="hidden")
        self.dropout = keras.layers.Dropout(params["model"]["dropout"])
        self.head = keras.layers.Dense(10, name="head", dtype="float32")

    def build_model(self, features, mode):
        return self.head(self.dropout(self.hidden(features), training=mode == "train"))

    def build_total_loss(self, model_outputs, features, labels, mode):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model_outputs))

    def build_train_ops(self, total_loss):
        return keras.optimizers.Adam(self.learning_rate)

    def build_eval_metric_ops(self, model_outputs, labels, features=None):
        return {"accuracy": tf.argmax(model_outputs, axis=-1) == labels}


def digits(held_out):
    images, labels = load_digits(return_X_y=True)
    data = (images / 16).astype("float32"), labels.astype("int64")
    parts = train_test_split(*data, test_size=0.25, random_state=0, stratify=labels)
    return tf.data.Dataset.from_tensor_slices(tuple(parts[1::2] if held_out else parts[::2]))


def train_input_fn(params):
    return digits(held_out=False).shuffle(2000).repeat().batch(params["train_input"]["batch_size"])


def eval_input_fn(params):
    return digits(held_out=True).batch(params["eval_input"]["batch_size"])
