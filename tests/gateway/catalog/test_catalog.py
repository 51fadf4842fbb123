"""Which version a name stands for, on a real `Fleet` whose services are only described."""

from collections import Counter
from types import SimpleNamespace

import pytest

from tercet.runtime.errors import NotFound, Unavailable
from tercet.runtime.settings import GatewaySettings
from tercet.v1 import worker_pb2 as pb
from tercet.v1.model_pb2 import TASK_EMBED, TASK_GENERATE, ModelCard
from tercet.v1.render_pb2 import DescribeResponse
from tercet_gateway.catalog.catalog import ANY_TASK, Catalog, VersionHints
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.render_link import RenderInfo
from tercet_gateway.fleet.spec import FleetSpec
from tercet_gateway.fleet.weights import draw
from tercet_gateway.fleet.worker_state import WorkerState

OPENINGS = [b"%d" % number for number in range(4000)]


def fleet_of(weights, *served, down=(), adapters=None, task=TASK_GENERATE, **spec):
    fleet = Fleet(GatewaySettings(render=["127.0.0.1:1"], workers=["127.0.0.1:1"]))
    fleet.apply(FleetSpec(weights=weights, **spec))
    fleet._probed = True
    for names in served:
        card = ModelCard(names=names.split(), task=task, pooling={"output_size": 8} if task == TASK_EMBED else None)
        own = [pb.Adapter(name=name, digest=f"{name} of {names}") for name in (adapters or {}).get(names, ())]
        worker = WorkerState(pb.GenerateResponse(info=pb.WorkerInfo(model=card), adapters=pb.Adapters(adapters=own)))
        worker.broken = names in down
        fleet._workers.links[names] = SimpleNamespace(stream=worker)
        fleet._renders.links[names] = SimpleNamespace(info=RenderInfo(DescribeResponse(model=card), None, ""), up=True)
    return fleet


def chosen(fleet, name, earlier=None, opening=b"", allowed=None, pin=""):
    catalog = Catalog(fleet, allowed, VersionHints(pin))
    catalog.choose(name, ANY_TASK, opening, earlier)
    return catalog.model(name, ANY_TASK)


def test_draws_follow_the_weights_and_a_larger_canary_keeps_its_openings():
    small, large = (
        {one: draw(weights, one) for one in OPENINGS} for weights in ({"a": 90, "b": 10}, {"a": 5, "b": 3, "c": 2})
    )
    assert Counter(small.values()) == pytest.approx({"a": 3600, "b": 400}, abs=60)
    assert Counter(large.values()) == pytest.approx({"a": 2000, "b": 1200, "c": 800}, abs=100)
    assert "a" not in {large[one] for one in OPENINGS if small[one] == "b"}


def test_an_embedding_model_is_never_split_and_never_falls_back():
    weights = {"e": {"e@1": 40, "e@2": 60}}
    fleet = fleet_of(weights, "e@1", "e@2", task=TASK_EMBED)
    assert {chosen(fleet, "e", opening=one).name for one in OPENINGS[:50]} == {"e@2"}
    assert Catalog(fleet).model("e@1", ANY_TASK).name == chosen(fleet, "e", pin="e@1").name == "e@1"
    for without in (
        fleet_of(weights, "e@1", "e@2", task=TASK_EMBED, down=["e@2"]),
        fleet_of(weights, "e@1", task=TASK_EMBED),
    ):
        with pytest.raises(Unavailable, match="e@2 needs"):
            Catalog(without).model("e", ANY_TASK)


def test_a_version_that_is_loading_gets_nothing_and_one_with_no_weight_stands_in_for_none():
    assert chosen(fleet_of({"m": {"m": 1, "m@2": 99}}, "m"), "m").name == "m"
    with pytest.raises(Unavailable, match="m@2 needs"):
        chosen(fleet_of({"m": {"m": 0, "m@2": 1}}, "m"), "m")
    with pytest.raises(Unavailable, match="m@2 is still loading"):
        Catalog(fleet_of({"m": {"m": 1, "m@2": 1}}, "m")).model("m@2")


@pytest.mark.parametrize("task", [TASK_GENERATE, TASK_EMBED])
def test_new_weights_wait_until_their_version_is_ready_everywhere_and_then_hold_for_good(task):
    fleet, found = fleet_of({}, "m", "m@2", down=["m@2"], task=task), []
    new, fleet.weights.known_everywhere = fleet._workers.links["m@2"].stream, set()
    fleet.apply(FleetSpec(weights={"m": {"m": 0, "m@2": 1}}))
    for new.broken, fleet.weights.known_everywhere in (True, {"m"}), (False, {"m"}), (False, {"m", "m@2"}), (False, ()):
        fleet.weights.review()
        found.append(chosen(fleet, "m").name)
    assert found == ["m", "m", "m@2", "m@2"]
    new.broken = True
    with pytest.raises(Unavailable):
        chosen(fleet, "m")


def test_a_conversation_leaves_a_version_that_is_down_only_if_it_has_no_weight():
    assert chosen(fleet_of({"m": {"m": 1, "m@2": 0}}, "m", "m@2", down=["m@2"]), "m", "m@2").name == "m"
    with pytest.raises(Unavailable):
        chosen(fleet_of({"m": {"m": 99, "m@2": 1}}, "m", "m@2", down=["m@2"]), "m", "m@2")


def test_an_adapter_follows_the_weights_among_the_versions_that_have_it():
    fleet = fleet_of({"m": {"m": 0, "m@2": 1}}, "m", "m@2", adapters={"m": ["sql", "law"], "m@2": ["sql"]})
    found = [chosen(fleet, "sql"), chosen(fleet, "sql", "m"), chosen(fleet, "law"), chosen(fleet, "sql", pin="m")]
    assert [model.adapter for model in found] == ["sql of m@2", "sql of m", "law of m", "sql of m"]
    assert [model.key.name for model in found] == ["m@2", "m", "m", "m"]
    assert {name: base for name, (base, _) in Catalog(fleet).adapters().items()} == {"sql": "m@2", "law": "m"}


def test_names_are_listed_in_their_services_order_and_versions_last():
    fleet = fleet_of({"b": {"b@1": 1, "b@2": 2}}, "a", "b@1", "c", "b@2", "old", hidden=["old"])
    assert list(Catalog(fleet).cards()) == ["a", "b", "c", "b@1", "b@2"]
    assert Catalog(fleet_of({"b": {"b@1": 1}}, "b@1", "c")).model(None).name == "b@1"


@pytest.mark.parametrize(
    ("allowed", "visible"),
    [(["m"], ["m", "alias", "m@2"]), (["alias"], ["m", "alias", "m@2"]), (["m@2"], ["m@2"]), (["other"], ["other"])],
)
def test_a_tenant_sees_the_versions_of_its_models_and_no_others(allowed, visible):
    fleet = fleet_of({"m": {"m": 1, "m@2": 1}}, "m alias", "m@2", "other")
    assert list(Catalog(fleet, allowed).cards()) == visible
    for name in {"m", "m@2", "other"} - set(visible):
        with pytest.raises(NotFound, match=f"The models are: {', '.join(visible)}.$"):
            Catalog(fleet, allowed).model(name)
    with pytest.raises(NotFound):
        Catalog(fleet, ["m@2"], VersionHints("m")).model("m@2")


def test_a_versions_further_name_opens_no_other_version_and_all_names_are_one_model():
    fleet = fleet_of({name: {"m": 1, "m@2": 1} for name in ("alias", "m")}, "m alias", "m@2 alias")
    assert list(Catalog(fleet, ["m@2"]).cards()) == ["m@2"]
    assert {Catalog(fleet).versions_of(name, ANY_TASK).group for name in ("alias", "m", "m@2")} == {"m"}


def test_only_a_name_that_ran_without_weights_keeps_unknown_conversations_and_only_for_a_while(monkeypatch):
    def untracked(fleet):
        return Catalog(fleet).untracked_version(Catalog(fleet).versions_of("m", ANY_TASK))

    weights = {"m": {"m": 0, "m@2": 1}}
    (later := fleet_of({}, "m", "m@2")).apply(FleetSpec(weights=weights))
    assert (untracked(later), untracked(fleet_of(weights, "m", "m@2"))) == ("m", None)
    monkeypatch.setattr("tercet_gateway.fleet.weights._UNTRACKED_S", 0)
    assert untracked(later) is None


def test_a_request_keeps_its_version_once_that_is_hidden_and_so_does_one_that_is_taken_over():
    catalog = Catalog(fleet := fleet_of({"m": {"m": 1}}, "m", "m@2"))
    card = catalog.model("m").description.model
    fleet.apply(FleetSpec(weights={"m": {"m@2": 1}}, hidden=["m"]))
    assert (catalog.model("m").name, catalog.in_use, Catalog(fleet).model("m").name) == ("m", ["m"], "m@2")
    assert Catalog(fleet).resume("m", card).name == "m"
