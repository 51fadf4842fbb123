"""Which version takes requests, for gateways that hear each other through workers."""

import itertools
from unittest import mock

import pytest

from tercet.v1 import worker_pb2 as pb
from tercet.v1.model_pb2 import ModelCard
from tercet.v1.render_pb2 import DescribeResponse
from tercet_gateway.fleet.model import render_version
from tercet_gateway.fleet.render_link import RenderInfo
from tercet_gateway.fleet.versions import VersionSelector, VersionTracker
from tercet_gateway.fleet.worker_state import WorkerState


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize(
    ("fleets", "chosen"),
    [
        ("ooo ooon oon oonn onn onnn nnn", "oooonnn"),  # each new worker starts before an old one stops
        ("ooo oo oon on onn nn nnn", "oooonnn"),  # or after
        ("oo oon oonn onn oonn oon oo", "ooonnoo"),  # rolled back half way
        ("o on o on o on", "oooooo"),  # the new one keeps crashing
        ("oo oonn onn oonn onn oonn", "oonnnn"),  # an old one does
        ("oo oonnn oonn oonnn oonn", "onnnn"),
    ],
)
def test_old_and_new_gateways_agree_and_never_swing_back_and_forth(names, fleets, chosen):
    gateways, relayed, spelled = [], {}, str.maketrans("on", names)

    def announce(reported):
        relayed.update(reported)
        for gateway in gateways:
            gateway.update(reported)

    for fleet, expected in zip(fleets.translate(spelled).split(), chosen.translate(spelled), strict=True):
        gateways.append(VersionTracker(announce))
        gateways[-1].update(relayed)
        assert {gateway.choose("m", fleet) for gateway in gateways} == {expected}


def test_gateways_that_chose_apart_at_once_come_to_agree():
    reported = [{}, {}]
    gateways = [VersionTracker(own.update) for own in reported]
    for gateway, first in zip(gateways, "ab", strict=True):
        assert [gateway.choose("m", fleet) for fleet in (first, "ab")] == [first] * 2
    for gateway, news in itertools.product(gateways, reported):
        gateway.update(news)
    assert len({gateway.choose("m", "ab") for gateway in gateways}) == 1


def card(tokenizer, root=""):
    return ModelCard(names=["m"], context_len=100, tokenizer_fingerprint=tokenizer, root=root)


def worker(weights, tokenizer="t", **adapters):
    listed = pb.Adapters(adapters=[pb.Adapter(name=name, digest=digest) for name, digest in adapters.items()])
    info = pb.WorkerInfo(model=card(tokenizer), weights_fingerprint=weights)
    return WorkerState(pb.GenerateResponse(info=info, adapters=listed))


def render(template="", tokenizer="t", root=""):
    description = DescribeResponse(model=card(tokenizer, root), prompt_fingerprint=template)
    return RenderInfo(description, None, render_version(description))


def in_any_order(renders, workers):
    for own_renders, own_workers in itertools.product(itertools.permutations(renders), itertools.permutations(workers)):
        yield VersionSelector(own_renders.__iter__, lambda found=own_workers: found, VersionTracker(lambda _: None))


def test_most_renders_decide_the_template_wherever_their_files_lie():
    for selector in in_any_order([render("a", root="/x"), render("a", root="/y"), render("b")], [worker("w")]):
        assert selector.model("m", True).description.prompt_fingerprint == "a"


def test_the_render_follows_the_workers_tokenizer_and_workers_with_no_render_do_not_count():
    workers = [worker("a", "t"), worker("b", "u"), worker("b", "u")]
    for renders, tokenizer in (([render(), render(), render(tokenizer="u")], "u"), ([render()], "t")):
        for selector in in_any_order(renders, workers):
            assert selector.model("m", True).description.model.tokenizer_fingerprint == tokenizer


def test_an_adapter_has_one_version_on_the_weights_in_use_if_they_have_it():
    workers = [worker("a", sql="1"), worker("a", sql="1"), worker("a", sql="2"), worker("b", sql="3", law="4")]
    for selector in in_any_order([render()], workers):
        assert {name: found["m"].digest for name, found in selector.adapters().items()} == {"sql": "1", "law": "4"}
        assert selector.of_one_version("m", workers[2:]) == [workers[2]]


def test_an_idle_gateway_goes_over_adapters_only_after_a_change():
    reported, workers = {}, [worker("a", sql="1"), worker("a", sql="1")]
    selector = VersionSelector(lambda: [render()], lambda: workers, VersionTracker(reported.update))
    with mock.patch.object(selector, "adapter", wraps=selector.adapter) as choose:
        selector.review_adapters()
        selector.review_adapters()
        assert choose.call_count == 1
    workers[0].update_known_adapters(pb.Adapters(version=1, adapters=[pb.Adapter(name="sql", digest="2")]))
    selector.review_adapters()
    assert reported["Adapter sql of m"].fingerprint == "1"
    workers[1].retired = True
    selector.review_adapters()
    assert reported["Adapter sql of m"].fingerprint == "2"
