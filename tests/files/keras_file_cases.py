"""A Keras model against its own files. `test_own_files.py` runs these in a child process."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import layerscope
from layerscope import LayerscopeError, compare, warm_start
from tests.files.properties import FLOATS, Format, for_formats

X = np.ones((1, 2, 4), "float32")
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


class Gate(layers.Layer):
    def build(self, shape):
        self.count = self.add_weight(name="count", shape=(4,), trainable=False)
        self.shift = self.add_weight(name="shift", shape=(4,))
        self.factor = self.add_weight(name="factor", shape=(4,))

    def call(self, x):
        return x * self.factor + self.shift + self.count


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.second, self.first = layers.Dense(4), layers.Dense(4, name="a")
        self.blocks = [Gate(), keras.Sequential([layers.Dense(4), layers.Dropout(0.1)])]
        self.gate, self.inner = self.blocks  # TensorFlow's checkpoints miss the list.
        self.temperature = self.add_weight(shape=(), name="temperature")

    def call(self, x):
        return self.blocks[1](self.blocks[0](self.second(self.first(x)))) * self.temperature


def sequential():
    return keras.Sequential(
        [
            keras.Input((2, 4)),
            layers.Dense(4, use_bias=False),
            layers.BatchNormalization(scale=False),
            layers.LayerNormalization(center=False),
            layers.Dropout(0.5),
            layers.Dense(4),
            Gate(),
        ]
    )


def functional():
    x = inputs = keras.Input((2, 4))
    shared = layers.Dense(4, name="shared")
    x = keras.Sequential([layers.Dense(4), layers.Dense(4)])(shared(x))
    x = layers.MultiHeadAttention(2, 2)(x, shared(x))
    return keras.Model(inputs, layers.Bidirectional(layers.GRU(2, unroll=True))(x))


def subclassed():
    model = Subclassed()
    model(X)
    return model


def randomised(model, seed):
    random = np.random.default_rng(seed)
    model.set_weights([random.uniform(1, 9, w.shape).astype(w.dtype) for w in model.get_weights()])
    return model


def same(one, other):
    return all(map(np.array_equal, one.get_weights(), other.get_weights()))


def save(model, folder, form):
    path = str(folder / form)
    if form == "unzipped":
        keras.saving.save_model(model, path, zipped=False)
    elif form == "m.weights.json":
        model.save_weights(path, max_shard_size=200 / 2**30)
    elif form == "export":
        model.export(path, verbose=False)
    elif form == "checkpoint":
        import tensorflow as tf

        return tf.train.Checkpoint(net=model).save(path)
    else:
        (model.save_weights if "weights" in form else model.save)(path)
    return path


def forget_names(path):
    """Make a file like those of Keras 2, and of Keras 3 before it recorded names."""
    with h5py.File(path, "r+") as file:
        file.visititems(lambda _, item: item.attrs.clear())
    return path


FORMS = ["m.keras", "unzipped", "m.weights.h5", "m.weights.json", "m.h5", "nameless.weights.h5"]
FORMS += ["export", "checkpoint"] * ON_TENSORFLOW


@pytest.mark.parametrize("build", [sequential, functional, subclassed])
def test_a_model_matches_each_of_its_files(build, tmp_path):
    # The second model has other default names.
    model, other = randomised(build(), 0), build()
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    for form in FORMS:
        path = save(model, tmp_path, form)
        if "nameless" in form:
            forget_names(path)
        result = compare(path, model)
        assert result.passed, (form, result)
        assert len(result.table) >= len(model.weights)
        report = warm_start(randomised(other, 1), path)
        assert same(other, model), (form, report)
        assert not report.missing
        for variable in model.weights[-1], model.optimizer.variables[-1]:
            variable.assign(variable + 1)
        failed = ~compare(model, path).table["passed"]
        assert failed.sum() == (1 if form == "export" else 2), form


def test_names_from_the_config(tmp_path):
    norms = [
        layers.BatchNormalization(scale=False, name="a"),
        layers.BatchNormalization(center=False, name="b"),
        layers.LayerNormalization(scale=False, name="c"),
    ]
    model = randomised(keras.Sequential([keras.Input((4,)), *norms], name="net"), 0)
    expected = {weight.path.removeprefix("net/"): weight.numpy() for weight in model.weights}
    forget_names(f"{save(model, tmp_path, 'unzipped')}/model.weights.h5")
    for path in save(model, tmp_path, "m.keras"), tmp_path / "unzipped":
        assert compare(dict(layerscope.load(path)), expected).passed
    other = keras.Sequential([keras.Input((4,)), layers.BatchNormalization(center=False, name="a")])
    assert warm_start(other, tmp_path / "m.keras").missing == ["a/gamma"]


@pytest.mark.parametrize("mode", ["lora", "int8", "int4", "float8", "int8 lora"])
def test_lora_and_quantised_layers(mode, tmp_path):
    parts = layers.Embedding(5, 4), layers.Dense(4, use_bias=False), layers.Dense(4)
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *parts])
    for layer in parts[mode == "float8" :]:
        if mode != "lora":
            layer.quantize(mode.split()[0])
        if "lora" in mode:
            layer.enable_lora(2, b_initializer="ones")
    path = save(model, tmp_path, "m.keras")
    assert compare(path, model).passed, compare(path, model)
    if "lora" in mode:
        parts[1].lora_kernel_b.assign(-9 * parts[1].lora_kernel_b)
        assert not compare(path, model).passed
    else:
        layerscope.save(model, tmp_path / "m.npz")
        assert compare(path, tmp_path / "m.npz").passed


def stack(*names):
    return keras.Sequential([keras.Input((2,)), *(layers.Dense(2, name=name) for name in names)])


@pytest.mark.parametrize("form", ["m.keras", "m.weights.h5", "m.h5"])
def test_warm_start_never_mixes_layers_up(form, tmp_path):
    source = randomised(stack("dense_1", "dense_2"), 0)
    path = save(source, tmp_path, form)
    warm_start(shifted := stack("dense", "dense_1"), path)
    assert same(shifted, source)
    with pytest.raises(LayerscopeError, match="Keras made up"):
        warm_start(shifted, source)
    longer = stack("dense", "dense_1", "dense_2")
    before = longer.get_weights()
    with pytest.raises(LayerscopeError, match="Keras made up"):
        warm_start(longer, path)
    assert all(map(np.array_equal, before, longer.get_weights()))
    for way in {"exclude": "dense"}, {"rename": lambda name: name}:
        assert len(warm_start(longer, path, **way).loaded) == 4

    path = save(source := randomised(stack("a", "b"), 0), tmp_path, f"named.{form}")
    warm_start(swapped := stack("b", "a"), path)
    assert same(swapped.get_layer("a"), source.get_layer("a"))
    assert not compare(path, randomised(stack("b", "a"), 0)).passed


@pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow")
@pytest.mark.parametrize("names", [("dense", "dense_1", "dense_2"), ("dense_2",)])
def test_a_checkpoint_needs_the_same_layers(names, tmp_path):
    path = save(stack("dense_1", "dense_2"), tmp_path, "checkpoint")
    with pytest.raises(LayerscopeError, match="Nothing"):
        warm_start(stack(*names), path)


def test_a_file_without_names_needs_the_same_layers(tmp_path):
    path = forget_names(save(stack("a", "b", "c"), tmp_path, "m.weights.h5"))
    with pytest.raises(LayerscopeError, match="does not name its layers"):
        warm_start(stack("dense", "dense_1"), path)


def test_an_older_file_is_named_by_its_list_of_layers(tmp_path):
    with h5py.File(path := tmp_path / "old.h5", "w") as file:
        file.attrs["layer_names0"], file.attrs["layer_names1"] = ["dense_1"], ["dense_2"]
        for value, (layer, scope) in enumerate([("dense_1", "dense"), ("dense_2", "dense_1")]):
            names = [f"{scope}/kernel:0", f"{scope}/bias:0"]
            file.create_group(layer).attrs["weight_names"] = names
            file[layer].update({names[0]: np.full((2, 2), value, "f4"), names[1]: np.ones(2, "f4")})
    assert layerscope.load(path)["dense_2/kernel"][0, 0] == 1
    warm_start(model := stack("dense_1", "dense_2"), path)
    assert [kernel[0, 0] for kernel in model.get_weights()[::2]] == [0, 1]


def test_every_entry_is_accounted_for(tmp_path):
    path = save(model := stack("a"), tmp_path, "m.keras")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("assets/vocabulary.txt", "word")
    assert compare(path, model).passed
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("assets/table.npy", "more")
    assert compare(path, model).first_divergence.name == "assets/table.npy"

    with h5py.File(path := tmp_path / "other.h5", "w") as file:
        file.update(w=[1.0], label="text", pairs=np.zeros(2, "f4,i4"))
        file["w"].attrs["scale"] = 2.0
    path.write_bytes(path.read_bytes() + b"more")
    with pytest.warns(layerscope.LayerscopeWarning):
        source = layerscope.load(path)
    assert (set(source), set(source.skipped)) == ({"w", "w@scale"}, {"label"})
    assert set(source.unread) == {"pairs", "(stray bytes)"}


def test_shards_must_be_whole_and_in_the_folder(tmp_path):
    save(functional(), tmp_path, "m.weights.json")
    index = json.loads((path := tmp_path / "m.weights.json").read_text())
    assert len(layerscope.load(tmp_path)) == 20
    for file, message in [("../m.h5", "outside"), ("no.h5", "missing"), (None, "lacks")]:
        places = index["weight_map"] | {"/more/vars": file or "m_00000.weights.h5"}
        path.write_text(json.dumps({"weight_map": places}))
        with pytest.raises(LayerscopeError, match=message):
            layerscope.load(path)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow")
def test_an_export_matches_the_keras_file(tmp_path):
    model = stack("a", "b")
    assert compare(save(model, tmp_path, "export"), save(model, tmp_path, "m.keras")).passed


@pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow")
def test_files_of_keras_2(tmp_path):
    import tf_keras

    def build(module):
        inner = module.Sequential([module.layers.Dense(4), module.layers.Dense(4)], name="inner")
        norm = module.layers.BatchNormalization(scale=False)
        rest = module.layers.LSTM(4, unroll=True), inner, norm, module.layers.Dense(4, name="head")
        return module.Sequential([module.Input((2, 4)), *rest])

    old, new = randomised(build(tf_keras), 0), build(keras)
    for name in "whole.h5", "whole.keras", "weights.h5", "m.weights.h5", "objects":
        (old.save if "whole" in name else old.save_weights)(path := str(tmp_path / name))
        warm_start(randomised(new, 1), path)
        assert same(new, old), name
        assert compare(path, new).passed, name


class Holder(keras.Layer):
    def __init__(self, tensors):
        super().__init__(name="holder")
        for name, array in tensors.items():
            weight = self.add_weight(
                array.shape, "zeros", array.dtype.name, trainable=False, name=name
            )
            weight.assign(array)
            setattr(self, name, weight)  # TensorFlow's checkpoints save only attributes.
        self.built = True

    def call(self, x):
        return x

    def get_config(self):
        return {}


def row(form, *dtypes, **options):
    def write(tensors, folder):
        inputs = keras.Input((1,))
        return save(keras.Model(inputs, Holder(tensors)(inputs)), folder, form)

    return Format(form, write, (*FLOATS[:2], "int8", "int32", *dtypes), cuts=8, **options)


@for_formats(
    row("m.keras", "bfloat16"),
    row("unzipped", "bfloat16", spare=("metadata.json",)),
    row("m.weights.h5", "bfloat16"),
    row("m.weights.json", "bfloat16"),
    row("m.h5"),
)
def test_no_false_pass(check, format, tmp_path):
    check(format, tmp_path)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow")
@for_formats(row("export", spare=("*.pb",)), row("checkpoint", spare=("checkpoint",)))
def test_no_false_pass_through_tensorflow(check, format, tmp_path):
    check(format, tmp_path)


@pytest.mark.parametrize("form", ["m.keras", "m.weights.h5", "m.h5"])
def test_two_files_have_one_row_for_each_weight(form, tmp_path):
    def file(folder, *names):
        (tmp_path / folder).mkdir()
        return save(randomised(stack(*names), 0), tmp_path / folder, form)

    first = file("first", "dense", "dense_1")
    others = [file("same", "dense", "dense_1")]
    others += [file("rebuilt", "dense_1", "dense_2")] * (form != "m.h5")
    for other in others:
        result = compare(other, first)
        assert result.passed, result
        assert list(result.table["name"]) == list(layerscope.load(first))
    for key in layerscope.load(first).aliases:
        assert len(compare(others[0], first, names=key).table) == 1
