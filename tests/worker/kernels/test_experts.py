"""Every back end's experts against float64 mathematics, written here without the operations' help."""

import math

import pytest
import torch

from tercet_worker.kernels.operations.experts import Expert, ExpertActivation, ExpertOperations, Routing
from tercet_worker.kernels.quantized_weight import widen
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.quantization.columns import take_inputs, with_group_index
from tests.support.models import needs_gpu
from tests.worker.gpu.formats import FORMATS, UNUSUAL, random_weight

SILU, RELU2 = ExpertActivation(), ExpertActivation("relu2")
ACTIVATIONS = SILU, ExpertActivation("gelu_tanh"), ExpertActivation("clamped_swiglu", 1.702, 0.8), RELU2
ON_A_GPU = [pytest.param(name, marks=needs_gpu) for name in ("triton-bfloat16", "triton-float16")]


def on(*names):
    """And Triton on a GPU. Only the tests without this mark run under its interpreter."""
    return pytest.mark.parametrize("kernels", [*names, *ON_A_GPU], indirect=True)


def random(*shape, scale=1.0):
    """Values that every dtype holds."""
    return (scale * torch.randn(shape)).bfloat16().half().float()


def plain_weight(rows, columns):
    return random(rows, columns, scale=columns**-0.5)


def quantized(name):
    return lambda rows, columns: random_weight(name, rows, columns)


def random_expert(hidden, inner, activation=SILU, *, bias=False, gate=plain_weight, up=None, down=None):
    parts = [make(inner, hidden) for make in (gate, up or gate)[: 1 + activation.gated]]
    biases = (random(len(parts) * inner, scale=0.5), random(hidden, scale=0.2)) if bias else ()
    return Expert(parts, (down or gate)(hidden, inner), *biases)


def best(scores, count):
    return sorted(range(len(scores)), key=lambda index: (-scores[index], index))[:count]


def routing_weights(logits, routing):
    """`[rows, experts]`, with zeros for those that are not chosen."""
    all_scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    weights, size = torch.zeros_like(logits), logits.shape[1] // routing.num_groups
    for row, scores in zip(weights, all_scores, strict=True):
        choice = (scores if routing.choice_bias is None else scores + routing.choice_bias).tolist()
        groups = [sum(sorted(choice[first : first + size])[-2:]) for first in range(0, len(choice), size)]
        kept = best(groups, routing.top_groups)
        chosen = best([score if n // size in kept else -math.inf for n, score in enumerate(choice)], routing.top_k)
        row[chosen] = scores[chosen] / (scores[chosen].sum() if routing.renormalize else 1)
    return weights if routing.scales is None else weights * routing.scales


def apply_expert(x, expert, activation):
    inner = x @ widen(expert.up, torch.float64).T + (0 if expert.up_bias is None else expert.up_bias)
    gate, up = inner.tensor_split(2, dim=1)
    match activation.kind:
        case "relu2":
            inner = inner.clamp(min=0) ** 2
        case "silu":
            inner = gate / (1 + (-gate).exp()) * up
        case "gelu_tanh":
            inner = gate / 2 * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) * up
        case "clamped_swiglu":
            gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
            inner = gate / (1 + (-activation.alpha * gate).exp()) * (up + 1)
    return inner @ widen(expert.down, torch.float64).T + (0 if expert.down_bias is None else expert.down_bias)


class Layer:
    """Of which the back end holds the experts in `own`."""

    def __init__(self, kernels, experts, routing, activation=SILU, *, own=None, router=None, router_bias=None):
        self.kernels, self.operations = kernels, kernels.operations(ExpertOperations)
        self.experts, self.routing, self.activation = experts, routing, activation
        self.own, self.hidden = own or range(len(experts)), experts[0].down.shape[0]
        self.router = plain_weight(len(experts), self.hidden) if router is None else router
        self.router_bias = router_bias
        self.packed_router = self.operations.router(self.router, router_bias)
        self.matrices = self.operations.pack((experts[n] for n in self.own), len(self.own), activation, self.own.start)

    def __call__(self, x, added=None):
        device, dtype = self.kernels.device, self.kernels.activation_dtype
        routing = Routing(*(part.to(device) if isinstance(part, torch.Tensor) else part for part in self.routing))
        x, added = (None if rows is None else rows.to(device, dtype) for rows in (x, added))
        routes = self.operations.route(x, self.packed_router, routing)
        return self.operations.experts(x, self.matrices, routes, added).cpu()

    def expected(self, x):
        x = x.double()
        logits = x @ self.router.double().T + (0 if self.router_bias is None else self.router_bias)
        weights = routing_weights(logits, self.routing)
        return sum(weights[:, n, None] * apply_expert(x, self.experts[n], self.activation) for n in self.own)

    def check(self, x, added=None, tolerance=None):
        """Of each row, so that one that went to a wrong expert shows."""
        tolerance = tolerance or (1e-4 if self.kernels.activation_dtype == torch.float32 else 0.02)
        actual, expected = self(x, added), self.expected(x) + (0 if added is None else added)
        assert (actual.shape, actual.dtype) == (expected.shape, self.kernels.activation_dtype)
        errors, sizes = (actual - expected).norm(dim=1), expected.norm(dim=1)
        assert (errors <= tolerance * torch.maximum(sizes, sizes.mean())).all(), (errors / sizes).max()


def probes(count):
    """Each gives one in its own column whatever its input, so a layer's result is its routing weights."""
    hidden = max(count, 32)
    up, down = [torch.zeros(16, hidden)] * 2, torch.zeros(hidden, 16)
    return [Expert(up, down, torch.zeros(32), column) for column in torch.eye(count, hidden)]


def check_routes(layer, x):
    actual, expected = layer(x).double(), layer.expected(x)
    assert torch.equal(actual != 0, expected != 0)
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-4 if layer(x).dtype == torch.float32 else 0.01)


def test_a_small_layer_with_everything(kernels):
    experts = [random_expert(48, 24, bias=True) for _ in range(6)]
    routing = Routing(3, "sigmoid", True, 1 + torch.rand(6), random(6, scale=0.2), num_groups=3, top_groups=2)
    Layer(kernels, experts, routing, own=range(1, 5), router_bias=random(6)).check(random(5, 48), random(5, 48))


@on("reference-float32", "cpu-bfloat16")
@pytest.mark.parametrize(
    ("count", "routing", "extras"),
    [
        (1, Routing(1), ""),
        (8, Routing(2), ""),
        (5, Routing(5, renormalize=False), ""),
        (128, Routing(8, renormalize=False), ""),
        (512, Routing(10), ""),
        (33, Routing(4), "router_bias"),
        (24, Routing(3), "scales"),
        (20, Routing(6, "sigmoid", renormalize=False), "choice_bias"),
        (160, Routing(22, "sigmoid"), "choice_bias scales"),
        (256, Routing(8, "sigmoid", num_groups=8, top_groups=4), "choice_bias scales"),
        (30, Routing(6, "sigmoid", num_groups=5, top_groups=1), "choice_bias"),
        (12, Routing(3, "softmax", num_groups=6, top_groups=2), ""),
    ],
    ids=lambda value: "-".join(map(str, value[:3])) if isinstance(value, Routing) else None,
)
def test_routing(kernels, count, routing, extras):
    routing = routing._replace(
        scales=0.5 + torch.rand(count) if "scales" in extras else None,
        choice_bias=0.3 * torch.randn(count) - 1 if "choice_bias" in extras else None,  # below a dropped group's zero
    )
    layer = Layer(kernels, probes(count), routing, router_bias=random(count) if "router_bias" in extras else None)
    check_routes(layer, random(19, layer.hidden))


@on("reference-float32", "cpu-bfloat16")
@pytest.mark.parametrize(
    "routing", [Routing(5), Routing(5, "sigmoid", num_groups=10, top_groups=3)], ids=["", "groups"]
)
def test_ties_go_to_the_lower_index(kernels, routing):
    logits = torch.cat([torch.zeros(1, 40), torch.randint(3, (30, 40)).float()])
    check_routes(Layer(kernels, probes(40), routing, router=torch.eye(40)), logits)


@on("reference-float32", "cpu-bfloat16")
def test_a_router_keeps_float32_weights_and_sums(kernels):
    router = torch.zeros(4, 32)
    router[:, 0] = 1 + 2.0**-15 * torch.arange(4)
    assert Layer(kernels, probes(4), Routing(1), router=router)(torch.eye(1, 32)).argmax() == 3


@on("reference-float32", "cpu-bfloat16")
def test_logits_of_any_size_give_finite_weights(kernels):
    logits = torch.tensor([[-2000.0] * 31 + [-1000.0], [3000.0] + [0.0] * 31])
    result = Layer(kernels, probes(32), Routing(2), router=torch.eye(32))(logits)
    assert torch.equal(result.float(), torch.eye(32)[[31, 0]])
    assert not Layer(kernels, probes(32), Routing(2, "sigmoid"), router=torch.eye(32))(logits[:1]).any()


@on("reference-float32", "cpu-bfloat16", "cpu-float16", "cpu-float32")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
def test_activations_and_biases(kernels, activation, bias):
    layer = Layer(kernels, [random_expert(64, 96, activation, bias=bias) for _ in range(5)], Routing(2), activation)
    for rows in (1, 37):
        layer.check(random(rows, 64), random(rows, 64, scale=0.3) if bias else None)


@on("reference-float32", "cpu-bfloat16")
@pytest.mark.parametrize(("hidden", "inner"), [(7, 3), (50, 1), (100, 37), (129, 200), (1100, 530)])
def test_shapes_that_nothing_divides(kernels, hidden, inner):
    for activation in (SILU, RELU2):
        experts = [random_expert(hidden, inner, activation, bias=True) for _ in range(3)]
        Layer(kernels, experts, Routing(2), activation).check(random(67, hidden))


@on("reference-float32", "cpu-bfloat16")
@pytest.mark.parametrize("own", [range(3), range(3, 8), range(10, 11)], ids=str)
def test_experts_of_other_ranks_add_nothing(kernels, own):
    layer = Layer(kernels, [random_expert(64, 32, bias=True) for _ in range(11)], Routing(2), own=own)
    x, added = random(60, 64), random(60, 64)
    layer.check(x)
    assert (elsewhere := ~layer.expected(x).any(1)).any()
    assert torch.equal(layer(x, added)[elsewhere].float(), added[elsewhere])
    assert not layer(x[elsewhere][:1]).any()


@on("reference-float32", "cpu-bfloat16")
def test_every_row_may_choose_the_same_experts(kernels):
    favourites = torch.tensor([0, 0, 30, 0, 0, 0, 31.0])
    layer = Layer(kernels, [random_expert(32, 32) for _ in range(7)], Routing(2), router_bias=favourites)
    layer.check(random(700, 32))


def check_quantized(kernels, experts, activation=SILU):
    """A back end may round activations to eight bits."""
    layer = Layer(kernels, experts, Routing(2), activation)
    for rows in (1, 70):
        layer.check(random(rows, layer.hidden), tolerance=1e-4 if kernels.name == "reference" else 0.08)
    return layer


@on("reference-float32", "cpu-bfloat16")
@pytest.mark.parametrize("name", [*FORMATS, *UNUSUAL])
def test_quantized_experts(kernels, name):
    layer = check_quantized(kernels, [random_expert(512, 256, gate=quantized(name)) for _ in range(3)])
    if kernels.name != "reference" and name in FORMATS:
        assert layer.matrices.nbytes < 3 * 3 * 512 * 256 * (FORMATS[name]["bits"] + 3) / 8


@on("reference-float32", "cpu-bfloat16")
@pytest.mark.parametrize("activation", ACTIVATIONS[2:], ids=lambda activation: activation.kind)
@pytest.mark.parametrize(
    ("name", "hidden", "inner"), [("MXFP4", 288, 96), ("int4", 100, 37), ("FP8 by block", 200, 72)]
)
def test_quantized_experts_with_biases_in_odd_shapes(kernels, name, hidden, inner, activation):
    experts = [random_expert(hidden, inner, activation, bias=True, gate=quantized(name)) for _ in range(3)]
    check_quantized(kernels, experts, activation)


def act_order(rows, columns):
    return with_group_index(random_weight("W4A16", rows, columns), torch.randperm(columns) // 128, "g_idx")


def from_within_a_group(rows, columns):
    return take_inputs(random_weight("W4A16", rows, columns + 40), 40, columns + 40)


@on("reference-float32", "cpu-bfloat16")
@pytest.mark.parametrize(
    "formats",
    [
        pytest.param([(quantized("Q4_K"), quantized("Q4_K"), quantized("Q6_K"))] * 3, id="down"),
        pytest.param([(quantized("Q4_0"), quantized("Q8_0"), plain_weight)] * 3, id="gate and up"),
        pytest.param([(make,) * 3 for make in (quantized("int8"), plain_weight, quantized("AWQ"))], id="experts"),
        pytest.param([(make,) * 3 for make in (quantized("W4A16"), quantized("AWQ")) * 2], id="zero points"),
        pytest.param([(act_order,) * 3] * 3, id="act-order"),
        pytest.param([(quantized("W4A16"), quantized("W4A16"), from_within_a_group)] * 3, id="a rank's part"),
    ],
)
def test_formats_may_differ_within_a_layer(kernels, formats):
    check_quantized(kernels, [random_expert(256, 256, gate=gate, up=up, down=down) for gate, up, down in formats])


@on("reference-float32", "cpu-bfloat16")
def test_weights_may_be_views_and_are_copied(kernels):
    stacks = [(plain_weight(64, 96).T, plain_weight(48, 64).T) for _ in range(3)]
    layer = Layer(kernels, [Expert([fused[0::2], fused[1::2]], down) for fused, down in stacks], Routing(2))
    layer.check(x := random(9, 64))
    before = layer(x)
    for tensor in (layer.router, *(tensor for pair in stacks for tensor in pair)):
        tensor.zero_()
    assert torch.equal(layer(x), before)


@on("reference-float32", "cpu-bfloat16")
@pytest.mark.parametrize("make", [plain_weight, quantized("int4")], ids=["plain", "int4"])
@pytest.mark.parametrize("routing", [Routing(3), Routing(3, "sigmoid", num_groups=3, top_groups=2)], ids=["", "groups"])
def test_a_row_that_is_not_finite_spoils_no_other(kernels, routing, make):
    layer, x = Layer(kernels, [random_expert(64, 64, gate=make) for _ in range(6)], routing), random(40, 64)
    expected, bad = layer(x), torch.arange(40) % 13 == 0
    x[0], x[13, 5], x[26, 7], x[39] = math.nan, math.nan, math.inf, -math.inf
    actual = layer(x)
    torch.testing.assert_close(actual[~bad], expected[~bad], atol=1e-5 * (kernels.name == "reference"), rtol=0)
    assert not actual[bad].isfinite().all(1).any()


@on("cpu-bfloat16")
@pytest.mark.parametrize("name", [None, "int4", "MXFP4", "FP8 by block"])
def test_a_row_has_the_same_bits_in_any_batch(kernels, name):
    experts = [random_expert(256, 128, bias=True, gate=quantized(name) if name else plain_weight) for _ in range(12)]
    layer, x, added = Layer(kernels, experts, Routing(3)), random(3000, 256), random(3000, 256)
    whole = layer(x, added)
    for count in (1, 1, 2, 3, 8, 16, 17, 33, 64, 65, 130, 513, 1100):
        rows = torch.randperm(len(x))[:count]
        assert torch.equal(layer(x[rows], added[rows]), whole[rows]), count


@on("cpu-bfloat16")
def test_sample_results_agree_with_the_reference(kernels):
    expected = ReferenceKernels(torch.device("cpu"), torch.float32).operations(ExpertOperations).sample_results()
    actual = kernels.operations(ExpertOperations).sample_results()
    assert actual.keys() == expected.keys()
    for name, result in actual.items():
        assert (result.cpu().float() - expected[name]).norm() < 0.02 * expected[name].norm(), name
