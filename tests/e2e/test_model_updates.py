"""Adding, replacing and removing models under a running `tercet serve`. The tests go on from each other's state."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet.cli import models, status
from tercet.cli.client import ClientError
from tests.support.conversations import Chat, assert_none_moved, steady_chats
from tests.support.models import save_quick_chat_model
from tests.support.processes import alive, eventually, serve

TENANTS = "tenants:\n  ops: {keys: [ops-0123456789], admin: true}\n  app: {keys: [app-0123456789], models: [alias]}\n"
APP = {"Authorization": "Bearer app-0123456789"}


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    return str(save_quick_chat_model(tmp_path_factory.mktemp("new"), seed=1))


@pytest.fixture(scope="module")
def front(tmp_path_factory, quick_model):
    (folder := tmp_path_factory.mktemp("updates")).joinpath("tenants.yaml").write_text(TENANTS)
    flags = "--served-model-name", "quick", "alias", "--allow-model-updates", "--tenants-file", "tenants.yaml"
    with serve(folder, *flags, "--shutdown-timeout", 0, model=quick_model) as process:
        process.http.headers["Authorization"] = "Bearer ops-0123456789"
        yield process.ready()
        assert "Traceback" not in process.log
        assert "Lost worker" not in process.log


def change(front, *words):
    assert models.run([*map(str, words), "--url", front.url, "--api-key", "ops-0123456789"]) == 0


def names(front, **options):
    return [card["id"] for card in front.http.get("/v1/models", **options).json()["data"]]


def services(front, command):
    return [one for one in front.descendants() if alive(one) and one.cmdline()[-2:] == ["tercet", command]]


def test_a_version_is_added_given_weight_and_taken_back_under_streams(front, new_model, capsys):
    held = []
    with steady_chats([front]) as chats:
        change(front, "add", new_model, "--name", "quick@b", "--max-model-len", "1k")
        assert front.http.get("/v1/models/quick@b").json()["max_model_len"] == 1000
        for weights, expected in [("quick=100", 0), ("quick=90 quick@b=10", 10), ("quick@b=1", 100), ("quick=1", 0)]:
            change(front, "weights", "quick", *weights.split())
            begun = [Chat([front], f"Question {number}") for number in range(50 if expected == 10 else 3)]
            share = 100 * [chat.turn() for chat in begun].count("quick@b") / len(begun)
            assert share == expected or 0 < share < 2.5 * expected < 100
            held += begun[:3]
            for chat in held:
                chat.turn()
    assert_none_moved(held + chats)
    assert "quick: quick 90%, quick@b 10%" in capsys.readouterr().out
    assert names(front) == names(front, headers=APP) == ["quick", "alias", "quick@b"]
    assert "Key " in front.log
    assert "of tenant ops asks for a change of the models: add quick@b" in front.log


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("add /no/model --name other", "400: .*/no/model"),
        ("add NEW --name quick", "409: quick is served already.* like quick@v2"),
        ("add NEW --name alias", "409: alias is served already"),
        ("add NEW --name quick@b", "409: quick@b is serving"),
        ("add NEW --name quick@c --convert embed", "409: quick is served for the task generate"),
        ("add NEW --max-model-length 9", "400: 'max_model_length' is not a flag .* try max_model_len"),
        ("add NEW --max-model-len many", "400: --max-model-len is refused"),
        ("add NEW --port 1", "400: 'port' is not a flag of render or worker"),
        ("add NEW --trust-remote-code", "400: --trust-remote-code may only be as the server's command line has it"),
        ("replace quikc NEW", "404: No model named 'quikc' is served. The models are: quick, alias"),
        ("remove quikc", "404: No model named"),
        ("remove quick", "409: quick has the versions quick, quick@b; name one"),
        ("remove quick b", "404: quick has no version 'b'. It has: quick, quick@b"),
        ("remove quick quick", "409: quick has all the weight"),
        ("weights quick v2=10", "404: quick has no version 'v2'"),
        ("weights quick quick=0", "400: .*at least one version needs a weight"),
        ("weights quick quick=", "400: .*a weight is a number"),
        ("weights quick quick@b=10%", "400: .*the percentages add up to 10"),
    ],
)
def test_a_slip_is_named_and_changes_nothing(front, new_model, words, message):
    before = front.http.get("/v1/fleet").json()["weights"]
    with pytest.raises(ClientError, match=f"HTTP {message}"):
        change(front, *words.replace("NEW", new_model).split())
    assert front.http.get("/v1/fleet").json()["weights"] == before


def test_only_an_admin_of_a_server_with_the_flag_changes_models(front, quick_server):
    body = {"name": "quick"}
    assert front.http.post("/v1/fleet/remove_model", json=body, headers=APP).status_code == 403
    refused = quick_server.http.post("/v1/fleet/remove_model", json=body)
    assert (refused.status_code, "--allow-model-updates" in refused.text) == (404, True)
    [gateway] = services(front, "gateway")
    with socket.create_connection(("127.0.0.1", gateway.environ()["_TERCET_SUPERVISOR_PORT"])) as stranger:
        stranger.sendall(b'{"token": "x", "action": "remove", "arguments": {"name": "quick", "version": null}}\n')
        assert stranger.recv(1) == b""
    assert "quick" in names(front)


def test_a_replacement_that_cannot_start_leaves_the_old_one_serving(front, new_model):
    with pytest.raises(ClientError, match=r"The render of .* did not start .* the server's log has its reason"):
        change(front, "replace", "quick", new_model, "--chat-template", "{% broken")
    assert (Chat([front], "Still there?").turn(), len(services(front, "worker"))) == ("quick", 2)


def test_a_replaced_model_drains_for_as_long_as_its_replies_last(front, quick_model):
    held = front.stream(prompt="Once", n=4096, max_tokens=40, ignore_eos=True)  # it waits for its reader
    assert next(held)["model"] == "quick"
    with steady_chats([front]) as chats:
        change(front, "replace", "alias", quick_model)
        assert names(front) == names(front, headers=APP) == ["quick", "alias", "quick@v3"]
        eventually(lambda: "quick@b has stopped" in front.log)
        assert status.run(["--url", front.url, "--api-key", "ops-0123456789", "--interval", "0.01"]) == 0
        assert {next(held)["model"] for _ in range(2000)} == {"quick"}
        assert "quick has stopped" not in front.log
        held.close()
        eventually(lambda: "quick has stopped" in front.log)
    assert {"quick", "quick@v3"} == {version for chat in chats for version in chat.versions}
    assert (len(services(front, "worker")), len(services(front, "render"))) == (1, 1)
    assert front.http.post("/v1/completions", json={"model": "quick@b", "prompt": "a"}).status_code == 404


def test_a_change_goes_on_through_a_restart_of_the_gateway_and_one_can_be_called_off(front, new_model):
    def listed():
        return front.health() and names(front)

    with ThreadPoolExecutor() as pool:
        called_off = pool.submit(change, front, "add", new_model, "--name", "unwanted")
        eventually(lambda: len(services(front, "worker")) == 2)
        change(front, "remove", "unwanted")
        assert "unwanted was removed while it was loading" in str(called_off.exception())
        adding = pool.submit(change, front, "add", new_model, "--name", "vectors", "--convert", "embed")
        eventually(lambda: len(services(front, "worker")) == 2)
        services(front, "gateway")[0].kill()
        assert "hung up" in str(adding.exception())
    eventually(lambda: listed() == ["quick", "alias", "vectors", "quick@v3"], 120)
    assert front.post("/v1/embeddings", input="tea")["model"] == "vectors"
    assert names(front, headers=APP) == ["quick", "alias", "quick@v3"]


def test_an_embedding_model_switches_whole_or_not_at_all(front, quick_model):
    change(front, "add", quick_model, "--name", "vectors@b", "--convert", "embed")
    with pytest.raises(ClientError, match="400: vectors is a pooling model"):
        change(front, "weights", "vectors", "vectors=90", "vectors@b=10")
    before = front.post("/v1/embeddings", input="tea")
    change(front, "weights", "vectors", "vectors@b=1")
    after = front.post("/v1/embeddings", input="tea")
    assert (before["model"], after["model"], before["data"] == after["data"]) == ("vectors", "vectors@b", False)
    [row] = front.http.get("/v1/usage", params={"model": "vectors@b"}).json()["data"]
    assert (row["requests"], row["input_tokens"], row["output_tokens"]) == (1, after["usage"]["prompt_tokens"], 0)


def test_the_last_models_can_be_removed_and_the_server_still_stops(front):
    for name in ("quick", "vectors"):
        change(front, "remove", name, "--all-versions")
    assert (names(front), front.health(), services(front, "worker")) == ([], 503, [])
    front.popen.terminate()
    assert front.popen.wait(60) == 0
