"""Structure from shapes. Each oracle is the forward pass, written out in torch."""

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import leaky_relu, linear, relu

from evalsvc.system.errors import BadInput
from tests.checkpoints.kit import (
    PONG,
    SCREENS,
    STATES,
    assert_q,
    dueling,
    mlp,
    read,
    refusal,
    saved,
    small_convs,
    standard,
)

X, PIXELS = torch.tensor(STATES), torch.tensor(SCREENS) / 255


def through(layers, x):
    for layer in layers[:-1]:
        x = relu(layer(x))
    return layers[-1](x)


def square_dueling(torso, value, advantage, order):
    """Every hidden layer is 8 wide, so shapes alone allow many wirings."""
    sizes = {torso[0]: (4, 8), value[-1]: (8, 1), advantage[-1]: (8, 2)}
    layers = {name: nn.Linear(*sizes.get(name, (8, 8))) for name in order}
    state = {f"{name}.{k}": v for name in order for k, v in layers[name].state_dict().items()}
    v, a = (through([layers[name] for name in torso + end], X) for end in (value, advantage))
    return state, dueling(v, a)


NAMINGS = [
    (["fc1"], ["fc_value", "value"], ["fc_adv", "adv"]),
    (["fc1", "fc2"], ["V"], ["A"]),
    (["inp", "fc2"], ["fc_value"], ["advantage"]),
    (["fc"], ["fc_h_v", "fc_z_v"], ["fc_h_a", "fc_z_a"]),
    (["l1", "l2", "l3"], ["Vlinear1", "Vlinear2"], ["Alinear1", "Alinear2"]),
    (["body.0", "body.2", "body.4"], ["left"], ["right"]),
    (["body.0", "body.2"], ["left.0", "left.2", "left.4"], ["right.0", "right.2", "right.4"]),
    (["body.0"], ["advantage.0", "advantage.2"], ["value.0", "value.2"]),  # misleading names
    (["fc1"], ["val"], ["adv1", "adv2"]),
    (["stem"], ["north1", "north2"], ["south1", "south2"]),
]


@pytest.mark.parametrize("order", ["value first", "advantage first", "interleaved", "sorted"])
@pytest.mark.parametrize(("torso", "value", "advantage"), NAMINGS)
def test_dueling_streams_in_any_order(tmp_path, torso, value, advantage, order):
    streams = advantage + value if order == "advantage first" else value + advantage
    if order == "interleaved":
        streams = sorted(streams, key=lambda x: (value if x in value else advantage).index(x))
    state, q = square_dueling(torso, value, advantage, torso + streams)
    path = saved(tmp_path, state)
    if order == "sorted":
        safetensors.torch.save_file(state, path)
    assert_q(standard(path), STATES, q)


@pytest.mark.parametrize("heads", [("fc4", "fc5"), ("value", "advantage")])
def test_layers_that_could_be_shared_or_separate_are_refused(tmp_path, heads):
    parts = ["fc1"], ["fc3", heads[0]], ["fc2", heads[1]]
    state, q = square_dueling(*parts, ["fc1", "fc2", "fc3", *heads])
    path = saved(tmp_path, state)
    assert "value_stream = [" in refusal(standard, path)
    assert_q(standard(path, value_stream=parts[1], q_stream=parts[2]), STATES, q)
    assert_q(standard(path, torso=parts[0], value_stream=parts[1], q_stream=parts[2]), STATES, q)


@given(st.data())
def test_anonymous_layers_are_read_rightly_or_refused(tmp_path, data):
    def widths(least):
        return st.lists(st.sampled_from([5, 6, 7]), min_size=least, max_size=2)

    torso, value = data.draw(widths(0)), data.draw(widths(0))
    advantage = data.draw(
        st.lists(st.sampled_from([5, 6]), min_size=len(value), max_size=len(value))
    )
    trunk = mlp(4, *torso)[::2]
    streams = [
        mlp([4, *torso][-1], *hidden, end)[::2] for hidden, end in ((value, 1), (advantage, 2))
    ]
    layers = [*trunk, *(x for stream in data.draw(st.permutations(streams)) for x in stream)]
    state = nn.ModuleDict({f"l{i}": layer for i, layer in enumerate(layers)}).state_dict()
    try:
        agent = standard(saved(tmp_path, state))
    except BadInput as error:
        assert "q_stream" in str(error)
        assert len(set(torso + value + advantage)) < len(torso + value + advantage)
    else:
        assert_q(agent, STATES, dueling(*(through([*trunk, *stream], X) for stream in streams)))


def test_streams_with_their_own_convolutions(tmp_path):
    net = nn.ModuleDict(
        {k: nn.Sequential(*small_convs(), *mlp(294, 9, n)) for k, n in (("x", 6), ("y", 1))}
    )
    agent = standard(saved(tmp_path, net.state_dict()), PONG)
    assert_q(agent, SCREENS, dueling(net.y(PIXELS), net.x(PIXELS)))


@pytest.mark.parametrize("centring", ["max", "none"])
def test_centring(tmp_path, centring):
    net = nn.ModuleDict({"v": mlp(4, 5, 1), "a": mlp(4, 6, 2)})
    shift = net.a(X).amax(1, keepdim=True) if centring == "max" else 0
    agent = standard(saved(tmp_path, net.state_dict()), centring=centring)
    assert_q(agent, STATES, net.v(X) + net.a(X) - shift)


def test_other_strides_come_from_the_spec_or_the_pickled_module(tmp_path):
    convs = nn.Conv2d(4, 3, 5, 5, 1), nn.ReLU(), nn.Conv2d(3, 2, 5, 5, 1), nn.ReLU()
    net = nn.Sequential(*convs, nn.Flatten(), nn.Linear(18, 6, bias=False))
    path = saved(tmp_path, net.state_dict())
    assert "strides" in refusal(standard, path, PONG)
    assert_q(standard(path, PONG, strides=5, padding=1), SCREENS, net(PIXELS))
    assert_q(standard(saved(tmp_path, net), PONG), SCREENS, net(PIXELS))


def test_a_pickled_module_states_its_activations(tmp_path):
    net = nn.Sequential(*mlp(4, 5, 6, activation=nn.Tanh), *mlp(6, 7, 2, activation=nn.SELU))
    assert_q(standard(saved(tmp_path, net)), STATES, net(X))
    listed = standard(saved(tmp_path, net.state_dict()), activation=["tanh", "none", "SELU"])
    assert_q(listed, STATES, net(X))
    for odd in (nn.LeakyReLU(0.2), nn.Softplus()):
        path = saved(tmp_path, nn.Sequential(nn.Linear(4, 5), odd, nn.Linear(5, 2)))
        assert "--model" in refusal(standard, path)


def test_a_pickled_module_that_leaves_its_activation_in_doubt(tmp_path):
    net = nn.ModuleDict({"fc": nn.Linear(4, 5), "act": nn.Tanh(), "out": nn.Linear(5, 2)})
    assert_q(standard(saved(tmp_path, net)), STATES, net.out(net.fc(X).tanh()))
    net = nn.ModuleDict({"fc": nn.Linear(4, 5), "head": mlp(5, 6, 2, activation=nn.Tanh)})
    assert "which activation follows fc" in refusal(standard, saved(tmp_path, net))


def trained_norms(net):
    for name, tensor in net.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if "var" in name else tensor.normal_()
    return net.eval()


@pytest.mark.parametrize("order", ["c1 b1 c2 b2 fc n out", "c1 c2 b1 b2 fc out n"])
def test_batch_and_layer_norms_find_their_layers(tmp_path, order):
    parts = {"c1": nn.Conv2d(4, 3, 8, 4), "c2": nn.Conv2d(3, 3, 4, 2), "fc": nn.Linear(243, 9)}
    parts |= {"b1": nn.BatchNorm2d(3), "b2": nn.BatchNorm2d(3), "n": nn.LayerNorm(9)}
    parts |= {"out": nn.Linear(9, 6)}
    net = trained_norms(nn.ModuleDict({name: parts[name] for name in order.split()}))
    features = relu(net.b2(net.c2(relu(net.b1(net.c1(PIXELS)))))).flatten(1)
    agent = standard(saved(tmp_path, net.state_dict()), PONG)
    assert_q(agent, SCREENS, net.out(relu(net.n(net.fc(features)))))
    assert agent.checkpoint.parameters == sum(p.numel() for p in net.parameters())


def test_a_norm_that_may_follow_the_activation(tmp_path):
    net = trained_norms(
        nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.BatchNorm1d(5), nn.Linear(5, 2))
    )
    path = saved(tmp_path, net.state_dict())
    assert "norm_position" in refusal(standard, path)
    assert_q(standard(path, norm_position="after"), STATES, net(X))
    assert_q(standard(saved(tmp_path, net)), STATES, net(X))


@pytest.mark.parametrize(
    "keys",
    [
        "weight_mu bias_mu weight_sigma bias_sigma weight_epsilon bias_epsilon",
        "weight bias sigma_weight sigma_bias epsilon_weight epsilon_bias",
        "mu_w mu_b sigma_w sigma_b eps_w eps_b",
    ],
)
def test_noisy_layers_use_their_means(tmp_path, keys):
    hidden = nn.Linear(4, 5)
    arrays = [torch.randn(shape) for shape in [(2, 5), (2,)] * 3]
    state = hidden.state_dict(prefix="fc.") | {
        f"out.{k}": a for k, a in zip(keys.split(), arrays, strict=True)
    }
    agent = standard(saved(tmp_path, state))
    assert_q(agent, STATES, linear(relu(hidden(X)), *arrays[:2]))
    assert (agent.body.arrays["q_stream.0.weight_sigma"] == arrays[2].numpy()).all()


@pytest.mark.parametrize("order", ["action-major", "quantile-major"])
@pytest.mark.parametrize("head", ["quantile", "categorical"])
@pytest.mark.parametrize("is_dueling", [False, True])
def test_distributions_in_either_order(tmp_path, order, head, is_dueling):
    net = nn.ModuleDict({"a": mlp(4, 9, 10)} | ({"v": mlp(4, 8, 5)} if is_dueling else {}))
    z = net.a(X).view(-1, 2, 5) if order == "action-major" else net.a(X).view(-1, 5, 2).mT
    z = dueling(net.v(X)[:, None], z) if is_dueling else z
    q = z.mean(2) if head == "quantile" else z.softmax(2) @ torch.linspace(-3, 7, 5)
    path = saved(tmp_path, net.state_dict())
    assert 'head = "quantile"' in refusal(standard, path)
    assert "v_min and v_max" in refusal(standard, path, head="categorical")
    support = {"v_min": -3, "v_max": 7} if head == "categorical" else {}
    assert_q(standard(path, head=head, order=order, **support), STATES, q)


def test_a_stored_support_or_list_of_taus_settles_the_head(tmp_path):
    net, atoms = mlp(4, 9, 10), torch.linspace(-3, 7, 5)
    z = net(X).view(-1, 2, 5)
    path = saved(tmp_path, {"model": net.state_dict(), "taus": [0.1, 0.3, 0.5, 0.7, 0.9]})
    assert_q(standard(path), STATES, z.mean(2))
    weights = {"atoms": atoms, **net.state_dict(prefix="network.")}
    args = {"env_id": "CartPole-v1", "gamma": 0.9, "n_atoms": 5, "seed": 3}
    path = saved(tmp_path, {"model_weights": weights, "args": args}, "c51.cleanrl_model")
    agent = read(path, assume="cleanrl")
    assert_q(agent, STATES, z.softmax(2) @ atoms)
    assert (agent.training.gamma, agent.training.reward_clip, agent.play.serve) == (0.9, None, None)
    assert "stores a support from -3 to 7" in refusal(standard, path, v_min=-10, v_max=10)


def test_cleanrl_on_atari(tmp_path):
    net = nn.Sequential(*small_convs(), *mlp(294, 9, 6))
    path = saved(tmp_path, net.state_dict(prefix="network."), "dqn_atari.cleanrl_model")
    agent = read(path, env="PongNoFrameskip-v4", assume="cleanrl")
    assert_q(agent, SCREENS, net(PIXELS))
    assert (agent.pixels.pipeline, agent.play.serve) == ("cleanrl", "sb3")
    assert standard(path, PONG).training.model_dump(exclude_none=True) == {}


@pytest.mark.parametrize("first", [0, 1])
def test_iqn_needs_to_know_its_first_cosine(tmp_path, first):
    body = mlp(4, 8, 8).append(nn.ReLU())
    net = nn.ModuleDict({"body": body, "cos_embedding": nn.Linear(8, 8), "head": mlp(8, 8, 2)})
    taus = (torch.arange(32) + 0.5) / 32
    embedding = relu(
        net.cos_embedding(torch.cos(torch.pi * taus[:, None] * (torch.arange(8) + first)))
    )
    path = saved(tmp_path, net.state_dict())
    assert "first_cosine" in refusal(standard, path)
    q = net.head(relu(net.body(X))[:, None] * embedding).mean(1)
    assert_q(standard(path, first_cosine=first), STATES, q)


def test_scaling_and_a_spec_beside_the_file(tmp_path):
    net = mlp(2, 5, 3, activation=nn.LeakyReLU)
    path = saved(tmp_path, net.state_dict())
    spec = 'Env = "MountainCar-v0"\r\nactivation = "Leaky-ReLU"\r\nscaling = "minmax"\r\n'
    (tmp_path / "net.toml").write_text(spec, encoding="utf-8-sig")
    scaled = (X[:, :2] - torch.tensor([-1.2, -0.07])) / torch.tensor([1.8, 0.14])
    assert_q(read(path), STATES[:, :2], net[2](leaky_relu(net[0](scaled))))
    assert read(path, gamma=0.5).training.gamma == 0.5


def test_what_might_change_q_is_never_dropped(tmp_path):
    net = mlp(4, 5, 2)
    path = saved(tmp_path, {"obs_mean": torch.ones(4), **net.state_dict()})
    assert 'ignore = ["obs_mean"]' in refusal(standard, path)
    assert_q(standard(path, ignore="obs_mean", offset=1), STATES, net(X - 1))
    path = saved(tmp_path, {"net": net.state_dict(), "obs_rms": {"mean": STATES[0]}})
    assert "normalised" in refusal(standard, path)
    extra = {"net": net.state_dict(), "curiosity": mlp(4, 7, 7).state_dict()}
    assert "network or ignore" in refusal(standard, saved(tmp_path, extra))
    actor_critic = nn.ModuleDict({"actor": net, "critic": mlp(4, 5, 1)}).state_dict()
    assert "actor-critic" in refusal(standard, saved(tmp_path, actor_critic))


def test_a_layer_saved_under_two_names_counts_once(tmp_path):
    inner = mlp(4, 5, 5, 2)
    net = nn.ModuleDict({"fc1": inner[0], "fc2": inner[2], "fc3": inner[4], "net": inner})
    assert_q(standard(saved(tmp_path, net.state_dict())), STATES, inner(X))
