import copy
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from toys import uniform

import jaxrobust as jrb
from jaxrobust.cli import main

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("compile_quickly")]

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

X = torch.tensor(uniform(6, 3, 8, 10))
THREAT = jrb.Linf(0.02)


class Lambda(nn.Module):
    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)

    def forward(self, x):
        return self.fn(x, *self.layers)


def cnn(*more):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), *more, nn.Dropout(), nn.Flatten()
    module = nn.Sequential(*layers, nn.LazyLinear(3))
    module(X)
    return module


def answers(module, x):
    with torch.no_grad():
        return copy.deepcopy(module).eval()(torch.as_tensor(x)).numpy()


def test_a_module_is_audited_on_its_own_tensors_and_left_as_it_was(compilations):
    module = cnn()
    before, y = copy.deepcopy(module.state_dict()), torch.tensor(answers(module, X).argmax(axis=1))
    x = X.clone().requires_grad_().to(memory_format=torch.channels_last)
    threat = jrb.Linf(torch.tensor([0.001, 0.2] * 3), (torch.zeros(3, 1, 1), 1))
    audit = jrb.audit(module, x, y, threat)
    assert audit.verdicts.tolist() == ["certified", "broken"] * 3
    assert audit.x_adv.shape == X.shape
    np.testing.assert_array_equal(
        answers(module, audit.x_adv).argmax(axis=1) != y.numpy(), audit.broken
    )
    assert all(layer.training for layer in module.modules())
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert all(weight.grad is None for weight in module.parameters())
    assert (
        "data:image/png" in jrb.report.audit_report(module, x, audit).html.partition("Broken ex")[2]
    )

    jrb.predict(module, X)
    module[0].weight.data *= -1
    with compilations() as seen:
        np.testing.assert_allclose(jrb.predict(module, X), answers(module, X), atol=1e-5)
    assert not seen


def test_normalisation_and_transformations_know_the_channel_axis():
    module, mean = cnn(), [0.2, 0.5, 0.9]
    model = jrb.with_normalization(module, mean, torch.tensor(0.5))
    expected = answers(module, (X - torch.tensor(mean)[:, None, None]) / 0.5)
    np.testing.assert_allclose(jrb.predict(model, X), expected, atol=1e-5)
    last = jrb.as_model(lambda x: model(x.transpose(0, 3, 1, 2)))
    change = jrb.transforms.Compose(jrb.transforms.Rotation(90), jrb.transforms.Blur(1))
    ours = jrb.certify.monte_carlo(model, X, change, samples=200, risk=0.5)
    theirs = jrb.certify.monte_carlo(last, X.permute(0, 2, 3, 1), change, samples=200, risk=0.5)
    np.testing.assert_allclose(ours.risk_bound, theirs.risk_bound)
    assert np.ptp(ours.risk_bound) > 0.1
    jrb.report.example_figure(X, None, {"module": (model, X)})


def attend(x, encoder):
    return encoder(x.flatten(2).transpose(1, 2))


LAYERS = {
    "norms and curves": lambda: [
        *(nn.GroupNorm(2, 4), nn.Mish(), nn.InstanceNorm2d(4), nn.SELU(), nn.RMSNorm(8)),
        *(nn.LocalResponseNorm(3), nn.Hardswish(), nn.PReLU(4), nn.GELU(), nn.GLU(1)),
    ],
    "resampling": lambda: [
        *(nn.ConvTranspose2d(4, 4, 3, 2, groups=2), nn.Upsample(scale_factor=1.5, mode="bilinear")),
        *(nn.PixelShuffle(2), nn.Upsample((9, 7)), nn.ReflectionPad2d(1), nn.MaxPool2d(2)),
        nn.AdaptiveAvgPool2d(1),
    ],
    "transformer": lambda: [Lambda(attend, nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))],
    "recurrent": lambda: [
        Lambda(
            lambda x, lstm, gru: gru(lstm(x.mean(1))[0])[0][:, -1],
            nn.LSTM(8, 3, batch_first=True, bidirectional=True),
            nn.GRU(6, 5, batch_first=True),
        )
    ],
    "functions": lambda: [
        Lambda(lambda x: torch.einsum("ncab,ncdb->nad", *x.chunk(2, 1)).roll(1, 1).flip(2)),
        Lambda(lambda x: functional.normalize(sum(x.unbind(1)).cumsum(1)).view(x.size(0), -1)),
    ],
    "nearest pixels": lambda: [nn.Upsample(14), nn.Upsample((46, 23)), nn.Upsample(None, 1.7)],
    "a fixed batch": lambda: [Lambda(lambda x: x.view(len(x), -1))],
    "weight norm": lambda: [nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))],
}


@pytest.mark.parametrize("name", LAYERS)
def test_logits_and_gradients_are_the_modules(name):
    import jax

    module, x = cnn(*LAYERS[name]()).eval(), X.clone().requires_grad_()
    (expected := module(x))[:, 0].sum().backward()
    model = jrb.as_model(module)
    np.testing.assert_allclose(jrb.predict(model, x), expected.detach(), atol=1e-5)
    gradient = jax.jit(jax.grad(lambda x: model(x)[:, 0].sum()))(X.numpy())
    np.testing.assert_allclose(gradient, x.grad, atol=1e-3 * x.grad.abs().max().item())


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {"scale_factor": 1.3, "mode": "bilinear", "antialias": True}),
        (torch.float32, {"scale_factor": 0.7, "mode": "bicubic", "antialias": True}),
        (torch.float64, {"scale_factor": 1.1, "mode": "bilinear"}),
        (torch.float32, {"size": (3, 82), "mode": "nearest-exact"}),
        (torch.float64, {"size": (3, 82), "mode": "nearest"}),
        (torch.float32, {"size": (5, 3), "mode": "area"}),
    ],
    ids=str,
)
def test_resizing_has_pytorchs_own_pixels_and_is_bounded(dtype, settings):
    def resized(x, _):
        return functional.interpolate(x.permute(0, 3, 1, 2), **settings).flatten(1)

    module, x = Lambda(resized, nn.Linear(1, 1, dtype=dtype)), uniform(2, 6, 4, 4)
    model, expected = jrb.as_model(module), answers(module, torch.tensor(x, dtype=dtype))
    np.testing.assert_allclose(jrb.predict(model, x), expected, atol=1e-6)
    margin = jrb.certify.bounds(model, x, expected.argmax(axis=1), jrb.Linf(0)).margin
    np.testing.assert_allclose(margin, np.diff(np.sort(expected)[:, -2:])[:, 0], atol=1e-4)


def test_float64_scalars_serve_as_exponents_limits_and_fills():
    def body(x, linear):
        x = functional.pad(functional.relu6(x * 2) ** 2, (1, 0), value=0.5)
        return linear(functional.leaky_relu(x - torch.ones_like(x) / 3).flatten(1))

    module = Lambda(body, nn.Linear(264, 3).double())
    model, expected = jrb.as_model(module), answers(module, X.double())
    np.testing.assert_allclose(jrb.predict(model, X), expected, atol=1e-5)
    assert jrb.certify.bounds(model, X, expected.argmax(axis=1), jrb.Linf(1e-6)).certified.any()


def test_logits_are_found_among_several_outputs():
    module = cnn()
    named = Lambda(lambda x, net: {"features": x.flatten(1), "logits": net(x)}, module)
    np.testing.assert_allclose(jrb.predict(named, X), answers(module, X), atol=1e-5)
    pair = Lambda(lambda x, net: (x.flatten(1), net(x)), module)
    with pytest.raises(jrb.InputError, match="which holds the logits is unknown"):
        jrb.predict(pair, X)
    assert jrb.predict(jrb.as_model(pair, output=1), X).shape == (6, 3)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"layer 'odd' \(Lambda\): its control flow"),
        (lambda x: torch.tensor(x.detach().numpy()), r"layer 'odd' \(Lambda\)"),
        (lambda x: x.sort(dim=1).values, r"layer 'odd' \(Lambda\): ONNX's TopK"),
        (torch.special.i0, r"layer 'odd' \(Lambda\)"),
        (lambda x: x + torch.compiler.is_exporting(), "differs from its export"),
    ],
)
def test_a_failed_export_names_the_layer_and_mimic_still_works(fn, cause, capfd):
    module = nn.Sequential(OrderedDict(body=cnn(), odd=Lambda(fn)))
    with pytest.raises(jrb.InputError, match=f"{cause}.*model_mimic"):
        jrb.run_attack(module, X, None, THREAT)
    assert capfd.readouterr() == ("", "")
    result = jrb.blackbox.square_attack(module, X, None, jrb.Linf(0.5), 5)
    assert result.attacked.all()


def test_a_teacher_that_returns_topk_and_the_log_of_another(tmp_path):
    module, x, threat = Lambda(lambda x: torch.topk(x, 2)), [[0, 0.55, 0.5], [0, 0.9, 0.1]], THREAT
    result = jrb.blackbox.square_attack(module, x, [1, 1], threat.with_eps(0.1), 30)
    assert (result.attacked.tolist(), result.success.tolist()) == ([True, True], [True, False])
    options = {"log": tmp_path / "log", "resume": True}
    jrb.blackbox.square_attack(nn.Linear(3, 2), x, None, threat, 2, **options)
    with pytest.raises(jrb.InputError, match="different model"):
        jrb.blackbox.square_attack(nn.Linear(3, 2), x, None, threat, 2, **options)


def test_other_faults_are_named():
    with pytest.raises(jrb.InputError, match=r"layer '0' \(Conv2d\).*channels first"):
        jrb.predict(cnn(), X.permute(0, 2, 3, 1))
    with pytest.raises(jrb.InputError, match="varies between calls"):
        jrb.predict(cnn(Lambda(functional.dropout)), X)
    with pytest.raises(jrb.InputError, match="varies with the rest of the batch"):
        jrb.predict(cnn(Lambda(lambda x: x if len(x) > 1 else -x)), X)


def step_at(threshold, dtype=torch.float32):
    layer = nn.Linear(1, 1, dtype=dtype)
    layer.weight.data[:], layer.bias.data[:] = 1, -threshold
    return layer


def is_certified(module):
    """For class 1, from 0.6 to 0.8."""
    return jrb.certify.bounds(module, [[0.7]], [1], jrb.Linf(0.1)).certified.item()


def test_a_certificate_is_about_what_the_module_itself_computes():
    wrapper = nn.DataParallel(step_at(0.5))
    assert is_certified(wrapper)
    wrapper.register_forward_hook(lambda _, __, output: output - 0.15)
    assert not is_certified(wrapper)
    for wrapper in nn.DataParallel(step_at(0.5)), torch.compile(step_at(0.5), backend="eager"):
        assert is_certified(wrapper)
        wrapper.forward = torch.no_grad()(lambda x, inner=wrapper.forward: inner(x - 0.15))
        with pytest.raises(jrb.InputError, match="was replaced"):
            is_certified(wrapper)

    # In float32 the ends would be 0.125 apart, and the threshold 0.55.
    ends = torch.tensor([1e6, 1e6 + 0.15], dtype=torch.float64)
    assert not is_certified(
        Lambda(lambda x, f: f(x / (ends[1] - ends[0])), step_at(4.4, ends.dtype))
    )
    mixed = Lambda(lambda x, f, g: g(f(x).to(g.weight.dtype)), step_at(0), step_at(0.5).bfloat16())
    with pytest.raises(jrb.UnsupportedOperation, match="bfloat16"):
        is_certified(mixed)
    eagerly = Lambda(lambda x, f: f(x if torch.compiler.is_exporting() else x % 0.75), step_at(0.5))
    with pytest.raises(jrb.InputError, match="the module itself changes its prediction"):
        is_certified(eagerly)


def test_a_lambda_in_the_module_uses_the_copy():
    inner = nn.Sequential(nn.BatchNorm1d(1), step_at(0.65))
    model = jrb.as_model(Lambda(lambda x, _: inner(x), inner))
    inner[1].bias.data[:] = 0
    assert not is_certified(model)
    assert inner[0].num_batches_tracked == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_attacked_and_never_certified(dtype):
    audit = jrb.audit(cnn().to(dtype), X.to(dtype), None, jrb.Linf([0.001, 0.2] * 3))
    assert audit.verdicts.tolist() == ["undecided", "broken"] * 3
    assert "float16" in " ".join(audit.notes)


def test_the_command_line_turns_images_for_a_module(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.modules[__name__], "NET", cnn(), raising=False)
    pixels = (X * 255).round()
    for row, label in enumerate(answers(cnn(), pixels / 255).argmax(axis=1)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        image = Image.fromarray(pixels[row].permute(1, 2, 0).numpy().astype(np.uint8))
        image.save(tmp_path / f"{label}/{row}.png")
    assert main(["attack", f"{__name__}:NET", "--data", str(tmp_path), "--json"]) == 0
    assert '"clean_accuracy": 1.0' in capsys.readouterr().out
    loaded = jrb.load_data(tmp_path, model=cnn())
    assert loaded[0].shape == X.shape


def test_a_zoo_network_gives_the_verdicts_of_its_onnx_file(shared, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from networks import images_for
    from torch_onnx import FromOnnx

    path = shared / "zoo" / "cifar_cnn_a_mix.onnx"
    (x, y), threat = (a[:16] for a in images_for(path.stem, shared)), jrb.Linf(2 / 255)
    of_file = jrb.audit(jrb.load_model(path), x, y, threat, effort="quick")
    tensor = torch.tensor(x).permute(0, 3, 1, 2)
    of_module = jrb.audit(FromOnnx(path), tensor, y, threat, effort="quick")
    assert of_module.verdicts.tolist() == of_file.verdicts.tolist()
    assert of_file.certified.any()
    assert of_file.broken.any()
