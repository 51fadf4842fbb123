"""Names, expiry and lists of models, as the file gives them and as they are logged."""

import asyncio
import json
import logging
import time
from datetime import datetime
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission.salvage import Salvage
from tercet_gateway.admission.tenants import KeyRevoked, Tenants
from tercet_gateway.admission.tenants_file import parse

FILE = """\
tenants:
  search:
    keys:
      - sk-secret-plain
      - key: sk-secret-ci
        name: ci
        expires: 2999-01-31
      - {key: sk-secret-laptop, name: laptop}
    models: [small, org/large]
    weight: 2
  ops:
    keys: [sk-secret-ops]
    weight: 3
  other:
    keys: [sk-secret-other]
    models:
      - org/large
"""


@pytest.fixture
def tenants(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (path := tmp_path / "t.yaml").write_text(FILE)
    tenants = Tenants(HttpSettings(tenants_file=path))

    def rewrite(text):
        path.write_text(text)
        tenants.poll()
        tenants.poll()

    tenants.rewrite = rewrite
    return tenants


def working(tenants):
    return [name for name in ("plain", "ci", "laptop", "ops") if tenants.find(f"sk-secret-{name}".encode())]


def test_the_file_that_the_release_documents_opens_unchanged():
    tenants = Tenants(HttpSettings(tenants_file=Path(__file__).with_name("tenants-5c0477e.yaml")))
    found = [tenants.find(key) for key in (b"sk-search-one", b"sk-search-two", b"sk-batch", b"sk-ops")]
    assert [(one.owner, one.config.admin, one.config.tokens_per_minute) for one in found] == [
        *[("search ", False, 200_000)] * 2,
        ("batch ", False, None),
        ("ops ", True, None),
    ]
    assert {(one.config.models, one.key.expires) for one in found} == {(None, None)}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((text, "2027-02-01T00:00Z") for text in ("2027-01-31", "'2027-01-31'", "2027/1/31", "2027-01-31 UTC")),
        *((f"2027-01-31{text}", "2027-01-31T18:00Z") for text in (" 18:00", "T18:00:00Z", " 18:00:00.5 utc")),
        *((f"2027-01-31 18:00{zone}", "2027-01-31T18:00+01:00") for zone in ("+01:00", " +0100", " UTC+1")),
        ("2027-01-31 9:05 -03:30", "2027-01-31T09:05-03:30"),
        *((text, None) for text in ("", "never", "null", "9999-12-31")),
    ],
)
def test_an_expiry_as_people_write_it(written, meant):
    key = parse(FILE.replace("2999-01-31", written).encode()).entries["search"].keys[1]
    assert (key.name, key.expires) == ("ci", meant and datetime.fromisoformat(meant))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        *(
            ("2999-01-31", text, "entry 2, expires: write the year first")
            for text in ("01/02/2027", "30d", "2027-01-31 18:00 CET", "2027-01-31 6:00 pm", "2027-01-31-18", "[1]")
        ),
        ("2999-01-31", "2027-31-01", "no such date"),
        ("2999-01-31", "2027-01-31 18:00 +30", "no such offset"),
        ("expires", "expire", "entry 2, expire: did you mean expires?"),
        ("expires", "sk-secret", "entry 2, an unknown field"),
        ("expires: 2999-01-31", "name: again", "entry 2, name: it is given twice"),
        ("key: sk-secret-ci\n        ", "", "entry 2, key: it is missing"),
        ("sk-secret-ci", "$KEY", "entry 2, key: a key looks like a variable"),
        ("sk-secret-ci", "sk-secret-ops", "entry 2: this key is given twice"),
        ("name: laptop", "name: ci", "entry 3, name: entry 2 has it too"),
        ("name: ci", "name: sk-secret-ops", "entry 2, name: it is also a key"),
        ("name: ci", f"name: {'5e' * 24}", "looks like a key"),
        ("name: ci", "name: =sk-secret()", "a name is 1 to 64"),
        ("[small, org/large]", "", "models: it is blank"),
        ("[small, org/large]", "small, large", "an entry of its own"),
        ("[small, org/large]", "['org/*']", "whole name"),
        ("[small, org/large]", "{small: 1}", "a list of names"),
    ],
)
def test_a_mistake_names_its_place_and_no_key(old, new, complaint):
    [message] = parse(FILE.replace(old, new, 1).encode()).errors["search"]
    assert complaint in message
    assert "secret" not in message


@pytest.mark.parametrize(("written", "models"), [("small", ("small",)), ("[]", ()), ("all", None), ("[all]", ("all",))])
def test_a_list_of_models(written, models):
    assert parse(FILE.replace("[small, org/large]", written).encode()).entries["search"].models == models


BREAKS = {
    "nothing": lambda text: text,
    "its own field": lambda text: text.replace("weight: 2", "weight: x").replace("weight: 3", "weight: x"),
    "the yaml": lambda text: text + "]",
    "windows": lambda text: (text + "]").replace("\n", "\r\n"),
    "json": lambda text: json.dumps(yaml.load(text, yaml.BaseLoader))[:-1],
}


@pytest.mark.parametrize("broken", BREAKS)
def test_what_an_edit_takes_away_holds_whatever_else_is_wrong(tenants, broken):
    def after(old, new):
        tenants.rewrite(FILE)
        tenants.rewrite(BREAKS[broken](FILE.replace(old, new, 1)))
        return working(tenants), *(tenants.find(key).config.models for key in (b"sk-secret-plain", b"sk-secret-ops"))

    everyone, both = ["plain", "ci", "laptop", "ops"], ("small", "org/large")
    assert after("", "") == (everyone, both, None)
    assert tenants.stale == (broken != "nothing")
    for edit in ("expires: 2020-01-31", "expires: soon", "expiry: 2020-01-31"):
        assert after("expires: 2999-01-31", edit) == (["plain", "laptop", "ops"], both, None)
    assert after("name: laptop", "expires: '2020-01-31 10:00'")[0] == ["plain", "ci", "ops"]
    assert after("expires: 2999-01-31", "expires:")[0] == everyone
    assert after(", org/large]", "]  # org/large") == (everyone, ("small",), None)
    assert after("models: [small, org/large]", "model: [small]")[1] == ("small",)
    assert after("[small, org/large]", "")[1] == ()
    limited = after("weight: 3", "models: [small]\n    weight: 3")[2]
    assert ("small" in limited, "org/large" in limited) == (True, False)


def test_a_name_that_is_also_a_field_is_not_taken_for_it(tenants):
    text = FILE.replace("other:", "admin:").replace("    models: [", "    admin: true\n    models: [")
    tenants.rewrite(text := text.replace("weight: 3", "cache_group: models\n    weight: 3"))
    tenants.rewrite(text.replace(", org/large]", "]") + "]")
    found = (tenants.find(key).config.models for key in (b"sk-secret-plain", b"sk-secret-ops", b"sk-secret-other"))
    assert list(found) == [("small",), None, ("org/large",)]


def test_a_mistake_grants_nothing(tenants):
    tenants.rewrite(expired := FILE.replace("2999", "2020"))
    tenants.rewrite(expired.replace("2020", "2999").replace("[small, org/large]", "all") + "]")
    assert (working(tenants), tenants.find(b"sk-secret-plain").config.models) == (
        ["plain", "laptop", "ops"],
        ("small", "org/large"),
    )


@given(st.integers(0, len(FILE)), st.integers(0, 9), st.text("\n \t\"'\\[]{}:,-?!&*#|>%@`<~xU", max_size=4))
def test_no_edit_crashes_or_quotes_a_key(place, cut, typed):
    content = (FILE[:place] + typed + FILE[place + cut :]).encode()
    assert "cret" not in str(parse(content).errors)
    assert set(Salvage(content, {"search", "ops"}).models("search", ("small",))) <= {"small"}


def test_changes_are_logged_by_name(tenants, caplog):
    label = tenants.find(b"sk-secret-plain").key_name
    edited = FILE.replace("- sk-secret-plain", "- {key: sk-secret-new, name: new}").replace("2999", "2020")
    tenants.rewrite(edited.replace("name: laptop", "name: desk").replace("org/large]", "sk-secret-slip]"))
    tenants.review()
    tenants.review()
    assert [message.removeprefix("Tenant search: ") for message in caplog.messages[1:]] == [
        f"key {label} removed",
        "key new added, expires never",
        "key ci now expires 2020-02-01 00:00:00 UTC",
        "key laptop renamed to desk",
        "models changed from ['small', 'org/large'] to ['small', '...']",
        "key ci expired at 2020-02-01 00:00:00 UTC",
    ]


def test_a_flood_of_refusals_neither_fills_the_log_nor_hides_a_known_key(tenants, caplog, monkeypatch):
    tenants.rewrite(FILE.replace("2999", "2020").replace("sk-secret-laptop", "sk-secret-next"))
    tenants.review()
    caplog.clear()
    for number in range(1000):
        tenants.log_refusal([b"sk-secret-%d" % number], f"10.0.0.{number % 200}")
    for key in (b"sk-secret-ci", b"sk-secret-ci", b"sk-secret-laptop"):
        tenants.log_refusal([b"", key], "10.0.0.1")
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    tenants.review()
    assert caplog.messages == [
        *(f"Refused a request from '10.0.0.{number}': its key is unknown" for number in range(10)),
        "Refused a request from '10.0.0.1': key ci of tenant search has expired",
        "Refused a request from '10.0.0.1': key laptop of tenant search has been removed",
        "Refused 991 more requests for their keys in the last 60 s",
    ]


def test_the_clock_alone_ends_a_keys_work(tenants, monkeypatch):
    async def work(key):
        async with tenants.while_key_works(tenants.find(key)):
            await asyncio.Future()

    async def both():
        expiring, other = (asyncio.create_task(work(key)) for key in (b"sk-secret-ci", b"sk-secret-plain"))
        await asyncio.sleep(0)
        monkeypatch.setattr(time, "time", datetime.fromisoformat("2999-02-01T00:00Z").timestamp)
        tenants.review()
        with pytest.raises(KeyRevoked):
            await expiring
        assert not other.done()

    asyncio.run(both())
    assert working(tenants) == ["plain", "laptop", "ops"]


def test_a_job_follows_its_own_key(tenants):
    begun = tenants.find(b"sk-secret-ci")
    tenants.rewrite((rotated := FILE.replace("sk-secret-ci", "sk-secret-next")) + "]")
    found, keyless = tenants.by_owner(begun.owner, begun.key_fingerprint), tenants.by_owner(begun.owner)
    assert (found.key_name, tenants.works(found), tenants.is_revoked(found)) == ("ci", False, False)
    tenants.rewrite(rotated)
    assert (tenants.is_revoked(found), tenants.works(keyless), keyless.key_name) == (True, True, "")
    assert tenants.by_owner(begun.owner, "of a file that has not come yet") is None
