"""Latent attention and its indexer on every back end, against float64 mathematics."""

from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from tercet_worker.kernels.base import LatentCache, LayerNorm
from tercet_worker.kernels.operations.latent import LatentNorms, LatentOperations, Rotation
from tercet_worker.kernels.reference import ReferenceKernels
from tests.support.batches import make_batch, shuffled_tables


class Shape(NamedTuple):
    heads: int
    latent: int
    rotary: int
    plain: int  # of a query head's values, those that do not turn
    value: int
    query: int  # compressed
    index_heads: int
    index_size: int
    block_size: int
    interleaved: bool


SHAPES = {
    "deepseek": Shape(128, 512, 64, 128, 128, 1536, 64, 128, 64, False),
    "glm5": Shape(64, 512, 64, 192, 256, 2048, 32, 128, 16, True),
    "flash": Shape(20, 512, 64, 192, 256, 768, 32, 128, 32, True),
    "eighth": Shape(16, 512, 64, 128, 128, 1536, 64, 128, 48, True),
    "odd": Shape(3, 40, 6, 10, 12, 0, 5, 22, 16, False),
}


@pytest.fixture
def operations(kernels, request):
    """Triton's interpreter has time for the smallest shape alone."""
    case = request.node.callspec.params
    if interpreted(kernels) and (case.get("name", "odd") != "odd" or kernels.dtype != torch.bfloat16):
        pytest.skip("needs a GPU: too slow under Triton's interpreter")
    return kernels.operations(LatentOperations)


def interpreted(kernels):
    return kernels.name == "triton" and kernels.device.type == "cpu"


def random(*shape):
    """Values that every dtype holds exactly."""
    return (torch.randn(shape) * 32).round().clamp(-127, 127).double() / 32


def assert_close(kernels, actual, expected):
    """Each row is held to its own size, so that one wrong row cannot hide among many."""
    tolerance = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}[kernels.cache_dtype]
    assert actual.shape == expected.shape
    assert ((actual.cpu().double() - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


class Sequences:
    """Inputs for every token of some sequences, and a cache of NaN with strided blocks in the second group."""

    def __init__(self, operations, shape, lengths):
        self.operations, self.kernels, self.shape = operations, operations.kernels, shape
        self.tables, self.num_blocks = shuffled_tables(lengths, shape.block_size)
        self.angles = torch.rand(max(lengths) + 7, shape.rotary // 2).double() * 7
        self.rotation = Rotation(
            self.on_device(torch.cat([self.angles.cos(), self.angles.sin()], 1)), shape.interleaved
        )
        self.weights = [
            1 + random(size) / 4 for size in (shape.query, shape.latent, shape.index_size, shape.index_size)
        ]
        self.compressed = [random(length, shape.query + shape.latent + shape.rotary) for length in lengths]
        self.index_inputs = [random(length, shape.index_size + shape.index_heads) for length in lengths]
        width, size = shape.latent + shape.rotary, shape.block_size
        memory = torch.full((self.num_blocks, size * (width + shape.index_size) + 48), torch.nan)
        latents, keys, _ = self.on_device(memory, self.kernels.cache_dtype).split_with_sizes(
            [size * width, size * shape.index_size, 48], 1
        )
        self.cache = LatentCache(latents.unflatten(1, (size, -1)), keys.unflatten(1, (size, -1)), group=1)

    def on_device(self, tensor, dtype=torch.float32):
        return tensor.to(self.kernels.device, dtype)

    def activations(self, rows):
        return self.on_device(rows, self.kernels.activation_dtype)

    def batch(self, spans):
        """Each span is a sequence's number, a start and an end. A token's angles are 7 rows past its position."""
        first, own = (
            make_batch([(tables[n], start, end) for n, start, end in spans], self.shape.block_size, self.kernels.device)
            for tables in ([[0] * len(table) for table in self.tables], self.tables)
        )
        return own._replace(
            slots=torch.cat([first.slots, own.slots]),
            block_starts=torch.cat([first.block_starts, own.block_starts + len(first.block_ids)]),
            block_ids=torch.cat([first.block_ids, own.block_ids]),
            rotary_rows=own.positions + 7,
        )

    def rotated(self, x, positions):
        """Of `[rows, heads, size]`, as products of complex numbers."""
        half, out = self.shape.rotary // 2, x.clone()
        real = torch.arange(half) * (1 + self.shape.interleaved)
        imaginary = real + (1 if self.shape.interleaved else half)
        turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * self.angles[positions + 7, None]).exp()
        out[..., real], out[..., imaginary] = turned.real, turned.imag
        return out

    def cache_latents(self, spans):
        norms = LatentNorms(*map(self.on_device, self.weights[:2]), 1e-2)
        x = self.activations(rows_of(self.compressed, spans))
        return self.operations.cache_latents(x, norms, self.rotation, self.cache, self.batch(spans))

    def attend(self, queries, spans, chosen=None):
        batch = self.batch(spans)
        return self.operations.attend(self.activations(queries), self.cache, batch, 0.1, self.shape.latent, chosen)

    def expected_attention(self, queries, spans, chosen=None):
        keys, results, size = {}, [], self.shape.latent
        for row, (number, position) in enumerate(tokens_of(spans)):
            if number not in keys:
                _, latent, end = self.compressed[number].split([self.shape.query, size, self.shape.rotary], 1)
                end = self.rotated(end[:, None], torch.arange(len(end)))[:, 0]
                keys[number] = torch.cat([rms_norm(latent, self.weights[1]), end], 1)
            seen = keys[number][: position + 1] if chosen is None else keys[number][chosen[row]]
            results.append((0.1 * queries[row].view(self.shape.heads, -1) @ seen.T).softmax(1) @ seen[:, :size])
        return torch.stack(results).flatten(1)

    def choose(self, queries, spans, top_k):
        norm, x = LayerNorm(*map(self.on_device, self.weights[2:]), 1e-2), rows_of(self.index_inputs, spans)
        inputs = self.activations(queries), self.activations(x), norm, self.rotation, self.cache, self.batch(spans)
        return self.operations.choose_keys(*inputs, top_k)

    def fill(self, spans, index=False):
        """Cache these tokens. The indexer has room for all of them, so it scores none."""
        operations = self.operations
        if interpreted(self.kernels):  # the reference has the same layout, and is quick
            self.operations = LatentOperations(self.kernels)
        self.cache_latents(spans)
        if index:
            queries = torch.zeros(len(tokens_of(spans)), self.shape.index_heads * self.shape.index_size)
            self.choose(queries, spans, max(end for _, _, end in spans))
        self.operations = operations

    def expected_scores(self, query, number, position):
        size = self.shape.index_size
        keys, weights = self.index_inputs[number][: position + 1].tensor_split([size], 1)
        keys = functional.layer_norm(keys, (size,), *self.weights[2:], 1e-2)
        keys = self.rotated(keys[:, None], torch.arange(position + 1))[:, 0]
        heads = self.rotated(query.view(1, -1, size), torch.tensor([position]))[0]
        return weights[position] @ (heads @ keys.T).relu()


def rms_norm(x, weight):
    return weight * x / (x.square().mean(1, keepdim=True) + 1e-2).sqrt()


def rows_of(inputs, spans):
    return torch.cat([inputs[number][start:end] for number, start, end in spans])


def tokens_of(spans):
    return [(number, position) for number, start, end in spans for position in range(start, end)]


def positions_of(chosen, spans):
    return [row[: position + 1].long() for row, (_, position) in zip(chosen.cpu(), tokens_of(spans), strict=True)]


def test_the_queries_are_normalized(operations):
    sequences = Sequences(operations, SHAPES["flash"], [5])
    expected = rms_norm(sequences.compressed[0][:, :768], sequences.weights[0])
    assert_close(operations.kernels, sequences.cache_latents([(0, 0, 5)]), expected)


@pytest.mark.parametrize(("name", "interleaved"), [("flash", True), ("eighth", False), ("odd", True), ("odd", False)])
def test_the_products_of_the_heads(operations, name, interleaved):
    shape = SHAPES[name]._replace(interleaved=interleaved)
    sequences, spans = Sequences(operations, shape, [90, 9]), [(1, 8, 9), (0, 20, 90)]
    key_up, value_up = random(shape.heads, shape.plain, shape.latent).mT, random(shape.heads, shape.value, shape.latent)
    queries, averages = random(71, shape.heads, shape.plain + shape.rotary), random(71, shape.heads, shape.latent)
    key_matrices, value_matrices = map(operations.head_matrices, (key_up, value_up))

    def run(rows, spans):
        x, y = (sequences.activations(one[rows].flatten(1)) for one in (queries, averages))
        absorbed = operations.absorb(x, key_matrices, sequences.rotation, sequences.batch(spans))
        return absorbed, operations.expand(y, value_matrices)

    absorbed, expanded = run(slice(None), spans)
    products, ends = absorbed.unflatten(1, (shape.heads, -1)).tensor_split([shape.latent], 2)
    positions, kernels = torch.tensor(tokens_of(spans))[:, 1], operations.kernels
    assert_close(kernels, products.flatten(1), (key_up @ queries[..., : shape.plain].permute(1, 2, 0)).flatten(0, 1).T)
    assert_close(kernels, ends.flatten(1), sequences.rotated(queries[..., shape.plain :], positions).flatten(1))
    assert_close(kernels, expanded, (value_up @ averages.permute(1, 2, 0)).flatten(0, 1).T)
    if kernels.name != "reference":
        for alone, together in zip(run(slice(70, 71), [(0, 89, 90)]), (absorbed, expanded), strict=True):
            assert torch.equal(alone, together[70:])


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("top_k", [0, 260], ids=["dense", "sparse"])
def test_attention_on_a_ragged_batch(operations, name, top_k):
    """Each token must also get the same bits alone, when its keys are shared out, and as the end of a shorter chunk."""
    shape, kernels = SHAPES[name], operations.kernels
    sequences = Sequences(operations, shape, [270, 1, 13, 20, 3])
    spans = [(1, 0, 1), (3, 19, 20), (2, 0, 13), (4, 2, 3), (0, 254, 263)]
    sequences.fill([(0, 0, 254), (3, 0, 19), (4, 0, 2)], index=bool(top_k))
    queries = random(25, shape.heads * (shape.latent + shape.rotary))
    index_queries = random(25, shape.index_heads * shape.index_size)

    def run(rows, spans):
        sequences.cache_latents(spans)
        chosen = sequences.choose(index_queries[rows], spans, top_k) if top_k else None
        return sequences.attend(queries[rows], spans, chosen), positions_of(chosen, spans) if top_k else None

    together, chosen = run(slice(None), spans)
    assert_close(kernels, together, sequences.expected_attention(queries, spans, chosen))
    if kernels.name != "reference":
        for first, end in ((255, 256), (256, 257), (262, 263), (259, 262)):
            rows = slice(first - 238, end - 238)
            assert torch.equal(run(rows, [(0, first, end)])[0], together[rows])


@pytest.mark.parametrize("name", ["flash", "eighth", "deepseek"])
def test_attention_whose_parts_take_several_turns(operations, name):
    shape, kernels = SHAPES[name], operations.kernels
    on_a_gpu = kernels.device.type == "cuda"
    length, crowd = (35_000, 140) if on_a_gpu else (2_200, 9)
    sequences, spans = Sequences(operations, shape, [length]), [(0, length - 2, length)]
    sequences.fill([(0, 0, length)])
    queries = random(2, shape.heads * (shape.latent + shape.rotary))
    prefill = sequences.attend(queries, spans)
    assert_close(kernels, prefill, sequences.expected_attention(queries, spans))
    for rows in (1, 5, crowd) if kernels.name != "reference" else ():
        decode = sequences.attend(queries[1:].repeat(rows, 1), [(0, length - 1, length)] * rows)
        assert torch.equal(decode, prefill[1:].expand(rows, -1))


@pytest.mark.parametrize(("name", "interleaved"), [("deepseek", False), ("glm5", True), ("odd", True), ("odd", False)])
def test_the_best_keys_are_chosen_in_order(operations, name, interleaved):
    shape, kernels = SHAPES[name]._replace(interleaved=interleaved), operations.kernels
    length, top_k = (20_000, 2048) if kernels.device.type == "cuda" and name != "odd" else (70, 12)
    sequences = Sequences(operations, shape, [length, top_k + 3, 40])
    spans = [(2, 39, 40), (1, top_k - 3, top_k + 3), (0, length - 4, length)]
    sequences.fill([(0, 0, length - 4), (1, 0, top_k - 3), (2, 0, 39)], index=True)
    queries = random(11, shape.index_heads * shape.index_size)
    chosen = positions_of(sequences.choose(queries, spans, top_k), spans)
    for query, own, (number, position) in zip(queries, chosen, tokens_of(spans), strict=True):
        assert own.tolist() == sorted(set(own.tolist()) & set(range(position + 1)))
        scores = sequences.expected_scores(query, number, position)
        slack = scores.std() * (0.03 if kernels.cache_dtype == torch.bfloat16 else 0.004)
        assert scores[own].min() >= scores.index_fill(0, own, -torch.inf).max() - slack
    if kernels.name != "reference":
        assert torch.equal(sequences.choose(queries[-1:], [(0, length - 1, length)], top_k)[0].long().cpu(), chosen[-1])


@pytest.mark.parametrize("sign", [1, -1])
def test_ties_go_to_the_earlier_key(operations, sign):
    """Three keys meet the query, and all the others score zero: more than those three if the weights are negative."""
    length, top_k = (9_000, 8_500) if operations.kernels.device.type == "cuda" else (40, 8)
    sequences, special = Sequences(operations, SHAPES["odd"], [length]), [2, length - 9, length - 1]
    sequences.weights[2:] = torch.ones(22), torch.zeros(22)
    inputs, query = sequences.index_inputs[0], torch.zeros(1, 5, 22)
    inputs[:, 21], inputs[special, 21], inputs[:, 22:], query[..., 21] = -4, 4, sign, 1
    sequences.fill([(0, 0, length - 1)], index=True)
    others = [position for position in range(length) if position not in special]
    expected = sorted(special + others[: top_k - 3]) if sign > 0 else others[:top_k]
    assert sequences.choose(query.flatten(1), [(0, length - 1, length)], top_k)[0].tolist() == expected


def test_scores_that_are_not_numbers_still_choose_cached_keys(operations):
    sequences = Sequences(operations, SHAPES["odd"], [20])
    sequences.fill([(0, 0, 18)], index=True)
    sequences.index_inputs[0][:, 22:] = torch.nan
    for row in sequences.choose(random(2, 110), [(0, 18, 20)], 8).tolist():
        assert row == sorted(set(row) & set(range(20)))


def test_the_check_at_start_up_passes(operations):
    if interpreted(operations.kernels):
        pytest.skip("needs a GPU: too slow under Triton's interpreter")
    expected = LatentOperations(ReferenceKernels(operations.kernels.device, torch.float32)).sample_results()
    for name, actual in operations.sample_results().items():
        assert (actual.float() - expected[name]).norm() < 0.03 * expected[name].norm(), name
