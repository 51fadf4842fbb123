"""The fleet file, as operators write it."""

import pytest

from tercet.runtime.errors import StartupError
from tercet.runtime.settings import GatewaySettings
from tercet_gateway import check
from tercet_gateway.fleet import spec
from tercet_gateway.serving.gateway import Gateway

CLEAN = "version: 1\nweights:\n  chat:\n    chat: 90\n    chat@1.10: 10\nrender: [a:1]\nworkers: [b:2, c:3]\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("90", "90%").replace(": 10", ": '10 %'").encode(),
        CLEAN.replace("weights", "Weights").replace("version: 1", "expected-models:").encode(),
        CLEAN.replace("[b:2, c:3]", "b:2, c:3").replace("[a:1]", "\n- a:1  # the canary").encode(),
    ],
)
def test_other_ways_to_write_it_mean_the_same(content):
    found = spec.parse(content)
    assert found == spec.parse(CLEAN.encode())
    assert (found.weights, found.workers) == ({"chat": {"chat": 90, "chat@1.10": 10}}, ["b:2", "c:3"])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (CLEAN, "", "the file must have one of the sections"),
        ("version: 1", "version: 2", "this gateway reads version 1"),
        ("weights", "wieghts", "there is no section 'wieghts'; try weights"),
        ("version: 1", "hidden: [chat]", "there is no section 'hidden'"),
        ("version: 1", "render: [d:4]", "render: it is given twice"),
        ("chat@1.10", "chat", "weights, chat, chat: it is given twice"),
        *(
            (": 10", f": {typed}", "weights, chat, chat@1.10: a weight is a number")
            for typed in ("", "-1", "nan", "0,5", "[1]")
        ),
        (": 10", ": 5%", "weights, chat: the percentages add up to 95"),
        ("90\n    chat@1.10: 10", "0", "weights, chat: at least one version needs a weight"),
        ("    chat@1.10", "  chat@1.10", "weights, chat@1.10: it should hold lines"),
        ("chat@1.10", '"a\\nb"', "a name is 1 to 1024 printable characters"),
        ("b:2", "b", "workers: 'b' is not host:port"),
        ("b:2", "{b: 2}", "workers, entry 1"),
        ("    chat:", "\tchat:", "line 4 is not YAML"),
    ],
)
def test_a_mistake_is_named_by_check_and_stops_a_gateway(tmp_path, capsys, old, new, complaint):
    (path := tmp_path / "fleet.yaml").write_text(CLEAN.replace(old, new))
    assert check.run(["--fleet-file", str(path)]) == 1
    assert complaint in capsys.readouterr().out
    with pytest.raises(StartupError) as refusal:
        Gateway(GatewaySettings(fleet_file=path))
    assert complaint in str(refusal.value)


def test_check_knows_the_file_by_its_text_or_its_flag(tmp_path, capsys):
    (path := tmp_path / "fleet.yaml").write_text(CLEAN)
    assert (check.run([str(path)]), check.run(["gateway", "--fleet-file", str(path)])) == (0, 0)
    assert capsys.readouterr().out.count("has weights for 1 name.") == 2
    assert (check.run(["gateway", "--fleet-file", str(tmp_path / "none")]), check.run(["gateway"])) == (1, 1)
