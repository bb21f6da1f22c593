"""Models of several styles for the tests of the execution strategies."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from layerscope import runner

# In batches of 14, an epoch ends with one example, and no batch divides into 4 equal parts.
X = np.random.default_rng(0).normal(size=(43, 5)).astype("float32")
Y = (X[:, 0] + X[:, 1] > 0).astype("int64")
# Every instance that has been made, and every optimizer.
MODELS, OPTIMIZERS = [], []


class Stack(runner.Model):
    """A Sequential with regularisers, an averaged loss and clipping."""

    def __init__(self, params):
        super().__init__(params["model"].get("mixed_precision", False))
        MODELS.append(self)
        self.make()

    def make(self):
        first = layers.Dense(6, "tanh", kernel_regularizer="l2", name="a")
        second = layers.Dense(7, "tanh", activity_regularizer="l2", name="b")
        last = [layers.Dense(8, "tanh", name="c"), layers.Dense(2, name="d", dtype="float32")]
        self.net = keras.Sequential([first, second, *last], name="net")

    def build_model(self, features, mode):
        return self.net(features)

    def build_total_loss(self, model_outputs, features, labels, mode):
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model_outputs)
        return tf.reduce_mean(each) + sum(tf.cast(loss, tf.float32) for loss in self.net.losses)

    def build_train_ops(self, total_loss):
        OPTIMIZERS.append(keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5))
        return OPTIMIZERS[-1]

    def build_eval_metric_ops(self, model_outputs, labels, features=None):
        return {}

    def train_input_fn(self, params):
        return tf.data.Dataset.from_tensor_slices((X, Y)).batch(14)

    eval_input_fn = train_input_fn


class Skips(Stack):
    """Is Functional, with a skip and a shared layer. Its loss sums, and omits a regulariser."""

    def make(self):
        inputs, shared = keras.Input((5,)), layers.Dense(6, "tanh", kernel_regularizer="l2")
        first = shared(layers.Dense(6, name="a")(inputs))
        x = shared(layers.LayerNormalization(name="norm")(layers.Dense(6, name="b")(first)))
        self.net = keras.Model(inputs, layers.Dense(2, "softmax")(x + first), name="net")

    def build_total_loss(self, model_outputs, features, labels, mode):
        loss = keras.losses.SparseCategoricalCrossentropy(reduction="sum")
        return 0.01 * loss(labels, model_outputs)


class Loose(Stack):
    """Has an embedding, an RNN, a bare variable, and outputs that are a sum and a mean."""

    def make(self):
        self.head = layers.Dense(2, name="head", activity_regularizer="l2")
        self.gain = tf.Variable(tf.ones(4))
        self.rnn = layers.SimpleRNN(4, name="rnn")
        self.table = layers.Embedding(9, 3, name="table")

    def build_model(self, features, mode):
        x = self.rnn(self.table(tf.cast(tf.abs(features) * 2, tf.int32))) * self.gain
        logits, mean = self.head(x), tf.reduce_mean(x) + sum(self.head.losses)
        tf.summary.scalar("mean", mean)
        return {"logits": logits, "sum": tf.reduce_sum(x**2), "mean": mean}

    def build_total_loss(self, model_outputs, features, labels, mode):
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model_outputs["logits"])
        return tf.reduce_mean(each) + 0.01 * model_outputs["sum"] + model_outputs["mean"] ** 2


class Normalised(Stack):
    def make(self):
        parts = [layers.Dense(6), layers.BatchNormalization(name="norm"), layers.Dense(2)]
        self.net = keras.Sequential(parts, name="net")


class Centred(Stack):
    """Mixes the examples of a batch."""

    def build_model(self, features, mode):
        return self.net(features - tf.reduce_mean(features, 0))


class Keeping(Stack):
    """Is random in evaluation too, and hands its loss a tensor in an attribute, as a VAE may."""

    def build_model(self, features, mode):
        self.code = self.net(features + tf.random.normal(tf.shape(features)))
        return self.code * 2

    def build_total_loss(self, model_outputs, features, labels, mode):
        return tf.reduce_mean(model_outputs) + tf.reduce_mean(self.code**2)


class Compiled(Stack):
    def build_model(self, features, mode):
        self.compiled = vars(self).get("compiled") or tf.function(lambda x: self.net(x))
        return self.compiled(features)

    def make(self):
        self.net = keras.Sequential([keras.Input((5,)), layers.Dense(6), layers.Dense(2)])


class Dropping(Stack):
    """Keeps the masks of Keras's dropout and of TensorFlow's."""

    masks = []  # noqa: RUF012

    def make(self):
        super().make()
        self.dropout = layers.Dropout(0.5)

    def build_model(self, features, mode):
        if not tf.executing_eagerly():
            for mask in self.dropout(tf.ones(64)), tf.nn.dropout(tf.ones(64), 0.5):
                tf.numpy_function(lambda kept: self.masks.append(kept.tobytes()), [mask], [])
        return self.net(features)
