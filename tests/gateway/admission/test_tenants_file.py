import codecs
import errno
import hashlib
import logging
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.runtime.errors import InvalidRequest, StartupError
from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission.keys import Key
from tercet_gateway.admission.salvage import Salvage
from tercet_gateway.admission.tenants import ANONYMOUS, Tenant, Tenants
from tercet_gateway.admission.tenants_file import MAX_BYTES, TenantConfig, parse


def digest(key):
    return hashlib.sha256(key.encode()).digest()


def read(text):
    """Each tenant's terms and keys, from a file that must have no mistake."""
    entries, errors = parse(text if isinstance(text, bytes) else text.encode())
    assert not errors
    return {
        name: (TenantConfig(**entry.model_dump(exclude={"keys"})), [key.digest for key in entry.keys])
        for name, entry in entries.items()
    }


FILE = f"""\
# Café
tenants:
  search:
    keys:
      - sk-secret
      - sha256:{digest("sk-hashed").hex().upper()}
    max_concurrent_requests: 8
    requests_per_minute: 600
    tokens_per_minute: 100_000
    highest_priority: -5
    weight: 2.5
    cache_group: shop
    admin: true
  2024:
    keys: [0123, 1e3, yes, "a:b#c"]
    highest_priority: null
"""
SEARCH = TenantConfig(
    max_concurrent_requests=8,
    requests_per_minute=600,
    tokens_per_minute=100_000,
    highest_priority=-5,
    weight=2.5,
    cache_group="shop",
    admin=True,
)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_however_it_was_saved(mark, encoding, newline):
    def saved(text):
        return mark + text.replace("\n", newline).encode(encoding)

    assert read(saved(FILE)) == {
        "search": (SEARCH, [digest("sk-secret"), digest("sk-hashed")]),
        "2024": (TenantConfig(highest_priority=None), [digest(key) for key in ("0123", "1e3", "yes", "a:b#c")]),
    }
    assert list(parse(saved(FILE.replace("600", "many"))).errors) == ["search"]
    broken = saved(FILE.replace("- sk-secret", "# - sk-secret").replace("]", ""))
    keys = "sk-secret", "sk-hashed", "0123", "a:b#c"
    assert [bool(Salvage(broken, ()).key(Key(digest(key)))) for key in keys] == [False, True, True, True]


def test_a_file_of_the_first_release_opens_whole():
    limits = {"max_concurrent_requests": 32, "requests_per_minute": 600, "tokens_per_minute": 200_000}
    hashed = bytes.fromhex("b17fc4f5e9a4bbdb3a1d7f0d7f7c0e2b5c1e8a9d3f6b4c2a1908e7d6c5b4a392")
    assert read(Path(__file__).with_name("tenants-first-release.yaml").read_bytes()) == {
        "search": (
            TenantConfig(**limits, highest_priority=-10, weight=3, cache_group="shop"),
            [digest("sk-4f1c9a7e02b84d55"), digest("Zm9vYmFyYmF6+/9x==")],
        ),
        "batch.eu@example": (
            TenantConfig(requests_per_minute=600, highest_priority=None, weight=0.5),
            [hashed, digest("p@ss#w0rd!$x"), digest("00123456789")],
        ),
        "2024": (
            TenantConfig(admin=True),
            [digest("3f2b8c1e-7d4a-4e9b-a6c5-0f1e2d3c4b5a"), digest("9c1185a5c5e9fc54612808977ee8f548b2258d31")],
        ),
        "équipe": (TenantConfig(), []),
    }


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("tokens_per_minute: 200k", {"tokens_per_minute": 200_000}),
        ("tokens_per_minute: 1.5M", {"tokens_per_minute": 1_500_000}),
        ("max-concurrent-requests: '8'", {"max_concurrent_requests": 8}),
        ("Weight: 2", {"weight": 2}),
        ("highest_priority: ~", {"highest_priority": None}),
        *((f"{field}:", {}) for field in TenantConfig.model_fields if field != "models"),
        *((f"{field}: null", {}) for field in TenantConfig.model_fields if field != "highest_priority"),
        *((f"cache_group: {word}", {}) for word in ("none", "None", "'none'", "false", "off", "''")),
        *((f"requests_per_minute: {words}", {}) for words in ("no limit", "none", "unlimited")),
    ],
)
def test_as_people_write_it(line, config):
    assert read(f"tenants:\n  a:\n    keys: k1\n    {line}") == {"a": (TenantConfig(**config), [digest("k1")])}


def test_the_example_in_the_docs_works_once_its_keys_are_replaced():
    page = (Path(__file__).parents[3] / "docs/tenants.md").read_text()
    example = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    assert list(parse(example.encode()).errors) == ["search", "batch", "ops"]
    assert list(read(example.replace("replace-me", "sk").replace("sha256:9", "sha256:0"))) == ["search", "batch", "ops"]
    assert all(f"| `{field}` |" in page for field in TenantConfig.model_fields)


KEY = "tenant search, keys, entry 1: .*"


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (FILE, "", "one section, `tenants`"),
        (FILE, "sk-secret", "one section"),
        (FILE, "tenants:\n- sk-secret", "one section"),
        (FILE, "tenants:\n  sk-secret: a", "tenant number 1 must be a mapping"),
        (FILE, "tenants:\n  a:\n    keys:\n      -sk-secret", "tenant a, keys: .*dash needs a space"),
        (FILE, "tenants: {a: {keys: none}}", "tenant a, keys, entry 1: .*placeholder"),
        (FILE, "- " * 5000, "nested too deeply"),
        (FILE, "tenants: {}\n---\ntenants: {}", "line 2 .*another document"),
        (FILE, "tenants: {}\ntenants: {}", "one section"),
        ("tenants:", "sk-secret:", "one section"),
        ("  2024:", "  search:", "tenant search is given twice"),
        ("  2024:", "  sk-secret two:", "tenant number 2: a name is"),
        ("  2024:", "  default:", "belongs to the keys of --api-key"),
        ("weight", "sk-secret", "tenant search, an unknown field"),
        ("requests_per", "request_per", "tenant search, request_per_minute: did you mean requests_per_minute"),
        ("weight: 2.5", "admin: false", "tenant search, admin: it is given twice"),
        ("weight: 2.5", "keys: [sk-secret-2]", "tenant search, keys: it is given twice"),
        ("weight: 2.5", "requests-per-minute: 1", "requests_per_minute: it is given twice"),
        ("weight: 2.5", "<<: {weight: 1}", "an unknown field"),
        ("600", "sk-secret", "tenant search, requests_per_minute: it should be a valid integer"),
        ("600", "0", "greater than or equal to 1"),
        ("600", "6.000", "no point"),
        ("600", "6,000", "no point or comma"),
        ("600", "0.0001k", "valid integer"),
        ("600", "[sk-secret]", "valid integer"),
        ("-5", "none", "highest_priority: it should be a valid integer"),
        ("2.5", "nan", "weight: it should be"),
        ("shop", "sk-secret two", "cache_group: .* should match"),
        ("true", "sk-secret", "admin: it should be a valid boolean"),
        ("sk-secret", "sk-secret two", KEY + "visible ASCII"),
        ("sk-secret", "sk-secreté", KEY + "visible ASCII"),
        ("sk-secret", "", KEY + "empty"),
        ("sk-secret", "sk-secret: 1", KEY + "plain text"),
        ("sk-secret", "!env sk-secret", KEY + "no tag"),
        *(("sk-secret", text, KEY + "variable") for text in ("${sk-secret}", "$KEY", "<KEY>")),
        *(("sk-secret", text, KEY + "placeholder") for text in ("null", "~", "none", "replace-me-4")),
        ("sk-secret", "sk-secret,k2", KEY + "comma"),
        ("sk-secret", digest("k").hex(), KEY + "looks like a hash"),
        ("sk-secret", f"SHA-256:{digest('k').hex()}", KEY + "looks like a hash"),
        ("sk-secret", f"sha256: {digest('k').hex()}", KEY + "no space after `sha256:`"),
        ("sk-secret", "sha256:sk-secret", KEY + "64 hexadecimal digits"),
        ("sk-secret", f"sha256:{digest('').hex()}", KEY + "hash of an empty key"),
        ("sk-secret", "sk-hashed", KEY + "given twice"),
        ("sk-secret", "1e3", KEY + "given twice"),
        ("sk-secret", "sk-secret-flag", KEY + "given twice"),
        ("sk-secret", "*sk-secret", "line 5 .*undefined alias ..."),
        ("sk-secret", "!sk-secret!x y", "line 5 .*undefined tag handle ..."),
        ("sk-secret", "@sk-secret", "line 5 .*character '@' that cannot start"),
        ("sk-secret", r'"sk-secret\UFFFFFFFF"', "out of range"),
        ("sk-secret", "sk-secret\0", "not UTF-8 text"),
        ("weight: ", "weight:\xa0", "not YAML.*no-break space"),
        ("    weight", "\tweight", r"line 11 .*character '\\t'"),
        ('"a:b#c"]', "sk-secret", "line 16 .*expected ',' or ']', but got ':', in what begins on line 15"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_names_its_place_and_no_key(old, new, complaint, tmp_path):
    (path := tmp_path / "t.yaml").write_text(FILE.replace(old, new))
    with pytest.raises(StartupError) as refusal:
        Tenants(HttpSettings(tenants_file=path, api_key=["sk-secret-flag"]))
    where, _, message = str(refusal.value).partition(": ")
    assert where == str(path)
    assert re.search(complaint, message)
    assert "secret" not in message


def test_another_encoding_is_named():
    assert "not UTF-8" in parse(FILE.encode("latin-1")).errors[""][0]


@given(st.integers(0, len(FILE)), st.integers(0, 9), st.text("\n \t\"'\\[]{}:,-?!&*#|>%@`<~xU", max_size=4))
def test_no_edit_crashes_or_quotes_a_key(place, cut, typed):
    assert "cret" not in str(parse((FILE[:place] + typed + FILE[place + cut :]).encode()).errors)


def test_a_file_that_cannot_be_read_stops_start_up(tmp_path):
    (large := tmp_path / "large").write_bytes(b"#" * (MAX_BYTES + 1))
    for path, complaint in ((tmp_path / "none", "No such file"), (tmp_path, "Is a directory"), (large, "larger than")):
        with pytest.raises(StartupError, match=complaint):
            Tenants(HttpSettings(tenants_file=path))


def test_keys(tmp_path):
    assert Tenants(HttpSettings()).find(b"") is ANONYMOUS
    plain = Tenants(HttpSettings(api_key=["one", "two"]))
    one, two, *others = (plain.find(key) for key in (b"one", b"two", b"on", b""))
    assert (one.name, one.config, two.name, others) == ("default", ANONYMOUS.config, "default", [None, None])
    elsewhere = Tenants(HttpSettings(api_key=["two"])).find(b"two")
    assert one.cache_scope(None) != two.cache_scope(None) == elsewhere.cache_scope(None)
    assert not plain.several

    (path := tmp_path / "t.yaml").write_text(FILE)
    both = Tenants(HttpSettings(api_key=["one"], tenants_file=path))
    assert [both.find(key).name for key in (b"one", b"sk-secret", b"sk-hashed")] == ["default", "search", "search"]
    assert both.find(f"sha256:{digest('sk-hashed').hex()}".encode()) is None
    assert both.several

    path.write_text("tenants: {}")
    assert Tenants(HttpSettings(tenants_file=path)).find(b"") is None


def test_a_key_with_no_name_has_one_label_everywhere(tmp_path):
    (path := tmp_path / "t.yaml").write_text(FILE)
    listed = Tenants(HttpSettings(tenants_file=path))
    label = listed.find(b"sk-hashed").key_name
    assert re.fullmatch("key-[0-9a-f]{8}", label)
    assert label[4:] not in digest("sk-hashed").hex()
    assert Tenants(HttpSettings(api_key=["sk-hashed"])).listed_keys() == [("default", label, None)]
    assert ("search", label, None) in listed.listed_keys()
    assert len({key.name for key in listed.listed_keys()}) == 6
    assert ANONYMOUS.key_name == ""


class Followed:
    def __init__(self, path, caplog):
        path.write_text(FILE)
        self.path, self.tenants, self._caplog = path, Tenants(HttpSettings(tenants_file=path)), caplog
        caplog.set_level(logging.INFO)

    def after(self, text, looks=4):
        """Which of the keys work, and the levels of what was logged."""
        self._caplog.clear()
        self.path.unlink() if text is None else self.path.write_text(text)
        for _ in range(looks):
            self.tenants.poll()
        working = [key for key in ("sk-secret", "sk-hashed", "0123", "sk-new") if self.tenants.find(key.encode())]
        return " ".join(working), [stats.levelname for stats in self._caplog.records if stats.name.endswith("tenants")]


@pytest.fixture
def file(tmp_path, caplog):
    return Followed(tmp_path / "t.yaml", caplog)


ALL = "sk-secret sk-hashed 0123"
REVOKED = FILE.replace("      - sk-secret\n", "")


@pytest.mark.parametrize(
    ("text", "working", "stale"),
    [
        (FILE.replace("sk-secret", "sk-new"), "sk-hashed 0123 sk-new", False),
        (re.sub(r" +- s.*\n", "", FILE), "0123", False),
        (re.sub(r" +(- s.*|keys:)\n", "", FILE), "0123", False),
        ("tenants:", "", False),
        (REVOKED.replace("600", "many"), "sk-hashed 0123", True),
        (REVOKED.replace("null", "many"), "sk-hashed 0123", True),
        (FILE.replace(" sk-secret", ""), "sk-hashed 0123", True),
        (REVOKED.replace("]", ""), "sk-hashed 0123", True),
        (REVOKED + "oops  # sk-secret", "sk-hashed 0123", True),
        (FILE.replace("sk-secret", "sk-secret-2") + "oops", "sk-hashed 0123", True),
        (FILE.replace("sk-secret", "sk-new").replace("null", "many"), "sk-hashed 0123 sk-new", True),
        (FILE.replace("sk-secret", "sk-new").replace("600", "many"), "sk-hashed 0123", True),
        (FILE.replace("sk-secret", "sk-new") + "stray: 1", "sk-hashed 0123 sk-new", True),
        ('{"tenants":{"search":{"keys":["sk-hashed"]},"2024":{"keys":["0123"]', "sk-hashed 0123", True),
        ("", "", True),
        (None, "", True),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_key_that_has_left_the_file_stops_working_whatever_else_is_wrong(file, text, working, stale):
    assert (*file.after(text), file.tenants.stale) == (working, ["ERROR" if stale else "INFO"], stale)
    assert (*file.after(FILE), file.tenants.stale) == (ALL, ["INFO"], False)


def test_a_file_that_is_still_being_written_changes_nothing(file):
    assert file.after("", looks=1) == file.after(FILE) == (ALL, [])


def test_a_tenant_with_a_mistake_keeps_its_limits_and_is_no_admin(file, caplog):
    file.after(None)
    assert file.after(FILE.replace("requests_per", "request_per").replace("null", "7"))[0] == ALL
    assert "tenant search, request_per_minute" in caplog.text
    held, other = (file.tenants.find(key).config for key in (b"sk-secret", b"0123"))
    assert (held.requests_per_minute, held.admin, other.highest_priority) == (600, False, 7)


def test_a_key_that_is_copied_to_another_tenant_stays_with_its_own(file):
    file.after(FILE.replace("sk-secret", "'0123'").replace("null", "7"))
    found = file.tenants.find(b"0123")
    assert (found.name, found.config.highest_priority, file.tenants.stale) == ("2024", 7, True)


def test_running_out_of_file_descriptors_locks_nobody_out(file, monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(file.tenants, "_read", refuse)
    assert (*file.after(FILE), file.tenants.stale) == (ALL, ["ERROR"], True)


@pytest.mark.parametrize(
    ("highest", "asked", "given"),
    [(0, 0, 0), (0, 3, 3), (0, -1, None), (-5, -5, -5), (-5, -6, None), (5, 0, 5), (5, 4, None), (None, -99, -99)],
)
def test_the_priority_ceiling(highest, asked, given):
    tenant = Tenant("t", TenantConfig(highest_priority=highest))
    if given is None:
        with pytest.raises(InvalidRequest, match=f"may use {highest} and above"):
            tenant.priority(asked)
    else:
        assert tenant.priority(asked) == given


def test_no_name_or_salt_reaches_another_tenants_cache():
    tenants = [Tenant("a", TenantConfig()), Tenant("ab", TenantConfig()), Tenant("c", TenantConfig(cache_group="a"))]
    assert len({tenant.cache_scope(salt) for tenant in tenants for salt in (None, "b", "\0b")}) == 9
