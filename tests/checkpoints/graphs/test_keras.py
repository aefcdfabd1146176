"""Files that Keras saves, against its own predictions."""

import json
import os

import numpy as np
import pytest

from tests.checkpoints.kit import (
    CARTPOLE,
    PONG,
    SCREENS,
    STATES,
    assert_outputs,
    assert_q,
    outputs_along,
    read,
    refusal,
    standard,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def keras(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"KERAS_BACKEND": "torch"})
    monkeypatch.setitem(os.environ, "KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    return keras


def chain(keras, shape, *layers, functional=False):
    if not functional:
        return keras.Sequential([keras.Input(shape), *layers])
    x = source = keras.Input(shape)
    for layer in layers:
        x = layer(x)
    return keras.Model(source, x)


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("name", ["net.keras", "net.h5"])
def test_a_keras_model_describes_itself(tmp_path, keras, name, functional):
    layers, bias = keras.layers, {"bias_initializer": "random_normal"}
    model = chain(
        keras,
        (4,),
        layers.Dense(8, "tanh", name="z", **bias),
        layers.Dense(8, name="dense_9", use_bias=False),
        layers.Activation("elu"),
        layers.Dropout(0.5),
        layers.Dense(8, **bias),
        layers.Dense(2, name="a", **bias),
        functional=functional,
    )
    model.compile("adam", "mse")
    model.train_on_batch(STATES, STATES[:, :2])
    model.save(tmp_path / name)
    assert_q(read(tmp_path / name, env=CARTPOLE), STATES, model(STATES))


@pytest.mark.parametrize("name", ["net.keras", "net.weights.h5"])
def test_keras_flattens_channels_last(tmp_path, keras, name):
    layers = keras.layers
    convs = [layers.Conv2D(*sizes, activation="relu") for sizes in ((3, 8, 4), (5, 4, 2), (6, 3))]
    dense = [layers.Flatten(), layers.Dense(9, "relu"), layers.Dense(6)]
    model = chain(keras, (84, 84, 4), layers.Rescaling(1 / 255), *convs, *dense)
    path = tmp_path / name
    if name == "net.keras":
        model.save(path)
    else:
        model.save_weights(path)
        assert "--assume standard" in refusal(read, path, env=PONG)
    assert_q(standard(path, PONG), SCREENS, model(SCREENS.transpose(0, 2, 3, 1)))


def perturbed(model):
    """So that biases and norms count."""
    generator = np.random.default_rng(0)
    model.set_weights([x + generator.random(np.shape(x)) / 9 for x in model.get_weights()])
    return model


@pytest.mark.parametrize("name", ["net.keras", "net.h5"])
def test_dueling_streams_and_norms(tmp_path, keras, name):
    layers, source = keras.layers, keras.Input((4,))
    x = layers.BatchNormalization()(layers.Dense(8, "relu")(source))
    x = layers.Concatenate()([layers.LeakyReLU()(layers.Dense(5)(x)), source])
    x = layers.PReLU()(layers.LayerNormalization(center=False)(x))
    value, advantage = layers.Dense(1)(x), layers.Dense(2)(x)
    if name == "net.keras":  # Keras cannot load an operator from .h5, so nobody saves one there
        advantage = advantage - keras.ops.mean(advantage, axis=1, keepdims=True) * 0.5
    model = perturbed(keras.Model(source, layers.Add()([value, advantage])))
    model.save(tmp_path / name)
    assert_q(read(tmp_path / name, env=CARTPOLE), STATES, model(STATES))


def test_same_padding_and_pools(tmp_path, keras):
    layers = keras.layers
    model = chain(
        keras,
        (4, 84, 84),
        *(layers.Permute((2, 3, 1)), layers.Conv2D(3, 7, 4, "same", activation="relu")),
        *(layers.MaxPooling2D(padding="same"), layers.AveragePooling2D(3)),
        *(layers.Flatten(), layers.Dense(6)),
    )
    model.save(path := tmp_path / "net.keras")
    assert "--assume standard" in refusal(read, path, env=PONG)
    assert_q(standard(path, PONG), SCREENS[:1], model(SCREENS[:1] / 255))


def test_an_actor_critic_and_an_embedding(tmp_path, keras):
    layers, source, cells = keras.layers, keras.Input((1,)), np.arange(16)
    x = layers.Flatten()(layers.Embedding(16, 5)(source))
    model = keras.Model(source, [layers.Dense(4, "softmax")(x), layers.Dense(1)(x)])
    model.save(tmp_path / "net.keras")
    found = outputs_along(read(tmp_path / "net.keras", env="FrozenLake-v1"), cells)
    assert_outputs(found, **dict(zip(("policy", "value"), model(cells[:, None]), strict=True)))


def test_a_lambda_must_be_explained_and_an_unknown_layer_is_named(tmp_path, keras):
    layers, source, path = keras.layers, keras.Input((4,)), tmp_path / "net.h5"
    x = layers.Dense(8, "tanh")(source)
    join = layers.Lambda(lambda y: y[0] + y[1] - y[1].mean(1, True), output_shape=(2,))
    model = keras.Model(source, join([layers.Dense(1)(x), layers.Dense(2)(x)]))
    model.save(path)
    assert 'centring = "mean"' in refusal(standard, path)
    assert_q(standard(path, centring="mean"), STATES, model(STATES))
    chain(keras, (4,), layers.UnitNormalization(), layers.Dense(2)).save(path)
    assert "UnitNormalization" in refusal(standard, path)


@pytest.mark.parametrize("norm", ["BatchNormalization", "LayerNormalization"])
def test_bare_weights_with_a_norm(tmp_path, keras, norm):
    layers, path = keras.layers, tmp_path / "net.weights.h5"
    model = chain(keras, (4,), layers.Dense(8, "relu"), getattr(layers, norm)(), layers.Dense(2))
    perturbed(model).save_weights(path)
    assert "norm_position" in refusal(standard, path)
    assert_q(standard(path, norm_position="after"), STATES, model(STATES))


def test_arithmetic_as_keras_2_lists_it(tmp_path):
    import h5py

    def layer(kind, name, *nodes, **settings):
        return {"class_name": kind, "config": settings | {"name": name}, "inbound_nodes": nodes}

    over_actions, less = {"axis": 1, "keepdims": True}, {"y": ["mean", 0, 0], "name": None}
    listing = [
        layer("InputLayer", "x", batch_input_shape=[None, 4]),
        layer("Dense", "a", [["x", 0, 0, {}]], activation="linear"),
        layer("TFOpLambda", "mean", ["a", 0, 0, over_actions], function="math.reduce_mean"),
        layer("TFOpLambda", "q", ["a", 0, 0, less], function="math.subtract"),
    ]
    with h5py.File(tmp_path / "net.h5", "w") as file:
        model = {"layers": listing, "output_layers": [["q", 0, 0]]}
        file.attrs["model_config"] = json.dumps({"config": model})
        file["model_weights/a/a/kernel:0"] = kernel = STATES[:4, :2]
    q = STATES @ kernel
    assert_q(read(tmp_path / "net.h5", env=CARTPOLE), STATES, q - q.mean(1, keepdims=True))


def test_an_hdf5_file_cannot_read_another_file(tmp_path):
    import h5py

    (tmp_path / "other").write_bytes(bytes(32))
    with h5py.File(tmp_path / "net.h5", "w") as file:
        file.create_dataset("dense/kernel", (4, 2), "f4", external=[(tmp_path / "other", 0, 32)])
    assert "not one that Keras wrote" in refusal(standard, tmp_path / "net.h5")
