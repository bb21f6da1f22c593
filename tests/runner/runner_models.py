"""Models for the runner's tests."""

import os
import signal

import keras
import numpy as np
import tensorflow as tf

from layerscope import runner

ROWS = 43
X = np.random.default_rng(0).normal(size=(ROWS, 5)).astype("float32")
Y = (X[:, 0] + X[:, 1] > 0).astype("int64")


def train_input_fn(params):
    # Each epoch ends with a batch of one example.
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(ROWS).batch(7)
    epochs = params["train_input"].get("epochs")
    return data if epochs is None else data.repeat(epochs).prefetch(1)


def eval_input_fn(params):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)


class Plain(runner.Model):
    """Has one of Keras's losses, one of TensorFlow's, a regulariser and clipping."""

    def __init__(self, params):
        super().__init__(params["model"].get("mixed_precision", False))
        self.params = params
        self.hidden = keras.layers.Dense(params["model"]["width"], "tanh", kernel_regularizer="l2")
        self.head = keras.layers.Dense(2, name="head", dtype="float32")
        self.accuracy = keras.metrics.SparseCategoricalAccuracy()

    def build_model(self, features, mode):
        logits = self.head(self.hidden(features))
        if mode == "infer":
            return {"logits": logits, "word": tf.gather(["no", "yes"], tf.argmax(logits, -1))}
        return logits

    def build_total_loss(self, model_outputs, features, labels, mode):
        entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        small = 0.1 * tf.reduce_mean(model_outputs**2)
        return entropy(labels, model_outputs) + small + sum(self.hidden.losses)

    def build_train_ops(self, total_loss):
        rate, every = self.params["optimizer"]["rate"], self.params["optimizer"].get("every")
        sgd = keras.optimizers.SGD(
            rate, 0.9, global_clipnorm=0.5, gradient_accumulation_steps=every
        )
        scaled = self.params["optimizer"].get("scaled")
        return keras.optimizers.LossScaleOptimizer(sgd) if scaled else sgd

    def build_eval_metric_ops(self, model_outputs, labels, features=None):
        right = tf.argmax(model_outputs, -1) == labels
        fresh = keras.metrics.Mean()
        fresh.update_state(tf.cast(right, tf.float32))
        self.accuracy.update_state(labels, model_outputs)
        mean = tf.reduce_mean(tf.cast(right, tf.float32))
        kept = {"kept": self.accuracy, "result": self.accuracy.result() * 1}
        return {"each": right, "mean": mean, "fresh": fresh} | kept


class Noisy(Plain):
    """Has every kind of state that a resumed training must get back."""

    def __init__(self, params):
        super().__init__(params)
        self.parts = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
        self.seeds = keras.random.SeedGenerator()
        self.gain = tf.Variable(tf.random.uniform([], 0.5, 1.5))

    def build_model(self, features, mode):
        x = self.hidden(features)
        for part in self.parts:
            x = part(x)
        x = tf.cast(x, tf.float32) * self.gain
        if mode == "train":
            x = tf.nn.dropout(x, 0.2) + tf.random.normal(tf.shape(x), stddev=0.1)
            x = keras.random.dropout(keras.random.dropout(x, 0.1, seed=self.seeds), 0.1)
            if tf.reduce_mean(x) > 0:
                x += 0.1 * tf.random.uniform([])
        return self.head(x)

    def build_train_ops(self, total_loss):
        schedule = keras.optimizers.schedules.ExponentialDecay(0.01, 10, 0.5)
        return keras.optimizers.Adam(schedule)

    def train_input_fn(self, params):
        def jitter(x, y):
            return x + tf.random.normal(tf.shape(x), stddev=0.1), y

        return train_input_fn(params).map(jitter, num_parallel_calls=2).prefetch(3)


class Killed(Noisy):
    """Is killed between the data and the index of its third checkpoint."""

    def __init__(self, params):
        super().__init__(params)
        replace = os.replace

        def replace_or_die(source, target):
            if str(target).endswith("ckpt-15.index"):
                os.kill(os.getpid(), signal.SIGKILL)
            replace(source, target)

        os.replace = replace_or_die


class Interrupted(Plain):
    """Gets Ctrl-C during its third step."""

    def build_total_loss(self, model_outputs, features, labels, mode):
        steps = []

        def count():
            steps.append(None)
            if len(steps) == 3:
                os.kill(os.getpid(), signal.SIGINT)

        tf.py_function(count, [], [])
        return super().build_total_loss(model_outputs, features, labels, mode)


class Ported(Plain):
    """Has a nested layer, a schedule on the old global step, and no use for features."""

    def __init__(self, params):
        super().__init__(params)
        self.head = keras.Sequential([self.head])

    def build_train_ops(self, total_loss):
        step = tf.compat.v1.train.get_global_step()
        return keras.optimizers.SGD(tf.compat.v1.train.exponential_decay(0.1, step, 1, 0.5))

    @staticmethod
    def train_input_fn(config, input_context):
        return train_input_fn(config)

    def build_eval_metric_ops(self, model_outputs, labels):
        return {"step": tf.compat.v1.train.get_or_create_global_step()}


class Estimating(Plain):
    def build_model(self, features, mode):
        return self.head(features, training=mode == tf.estimator.ModeKeys.TRAIN)


class Minimising(Plain):
    def build_train_ops(self, total_loss):
        return tf.compat.v1.train.AdamOptimizer().minimize(total_loss)


class Streaming(Plain):
    def build_eval_metric_ops(self, model_outputs, labels, features=None):
        return {"accuracy": tf.compat.v1.metrics.accuracy(labels, tf.argmax(model_outputs, -1))}


class Homeless(Plain):
    def build_model(self, features, mode):
        return keras.layers.Dense(2)(self.hidden(features))


class Unoptimised(Plain):
    def build_train_ops(self, total_loss):
        return total_loss


class Dropping(Plain):
    """Notes which units each replica's dropout keeps."""

    def __init__(self, params):
        super().__init__(params)
        self.drop = keras.layers.Dropout(0.5)

    def build_model(self, features, mode):
        if mode == "train":
            noise = tf.random.get_global_generator().uniform([64], 0, 2, tf.int32)
            for mask in self.drop(tf.ones(64)), tf.nn.dropout(tf.ones(64), 0.5), 2 * noise:
                tf.print("kept", mask, summarize=-1)
        return super().build_model(features, mode)


class Spread(keras.Layer):
    def call(self, x):
        self.add_loss(0.3 * tf.reduce_mean(x**2))
        tf.summary.scalar("top", tf.reduce_mean(x[:, 0]))
        return x


class Penalised(Plain):
    """Has a nested regulariser, a second one and an added loss, and adds what ``adds`` says."""

    def __init__(self, params):
        super().__init__(params)
        self.body = keras.Sequential([self.hidden, Spread()], name="body")
        self.head = keras.layers.Dense(2, name="head", kernel_regularizer="l1")
        if params["model"].get("adds") == "function":
            self.penalty = tf.function(lambda: sum(self.head.losses))

    def build_model(self, features, mode):
        x = self.body(features)
        if tf.distribute.has_strategy() and not tf.executing_eagerly():
            # The replicas take turns here, as they do at a synchronised batch norm.
            tf.distribute.get_replica_context().merge_call(lambda _: None)
        return self.head(x)

    def build_total_loss(self, model_outputs, features, labels, mode):
        loss, adds = tf.reduce_mean(model_outputs**2), self.params["model"].get("adds")
        tf.summary.scalar("loss", loss, step=0)
        tf.compat.v1.summary.scalar("penalty", sum(self.head.losses), family="head")
        step = tf.compat.v1.train.get_global_step()
        if step == 1:
            tf.summary.scalar("branch", 7)
        with tf.summary.record_if(step == 0):
            tf.summary.scalar(name="first", data=0.1)
        if adds == "function":
            return loss + self.penalty()
        weight = {"body": 1, "double": 2}.get(adds)
        return loss + weight * tf.add_n(self.body.losses) if weight else loss


class Sampling(Plain):
    """Draws candidate classes from a sampler whose state a checkpoint can hold, or cannot."""

    def build_total_loss(self, model_outputs, features, labels, mode):
        learns = self.params["model"].get("learns")
        sampler = "learned_unigram" if learns else "log_uniform"
        drawn = getattr(tf.random, f"{sampler}_candidate_sampler")(labels[:, None], 1, 3, True, 50)
        scale = tf.cast(tf.reduce_sum(drawn.sampled_candidates), tf.float32) / 50
        return scale * tf.reduce_mean(model_outputs**2) + sum(self.hidden.losses)
