"""Addresses are judged here and never dialled."""

from ipaddress import ip_address

import pytest

from pytest_lemans.bench.task import Network
from pytest_lemans.bench.values import parse_host_entry
from pytest_lemans.sandboxes.egress.rules import Rules, own_addresses, parse_host

PUBLIC = Rules(Network("public"))
GUARDED = """
    127.0.0.1 127.255.0.9 127.1 2130706433 0x7f000001 0X7F.1 0177.0.0.1 127.0.0.1. 0 0.0.0.0 0.1.2.3 :: ::1
    0:0:0:0:0:0:0:1 ::ffff:127.0.0.1 ::ffff:7f00:1 ::ffff:0.0.0.0 ::127.0.0.1 64:ff9b::7f00:1 169.254.169.254
    0xa9fea9fe ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe fe80::1 fe80::1%eth0 fd00:ec2::254 100.100.100.200
"""


def allowlist(*hosts):
    return Rules(Network("allowlist", hosts))


def allows(rules, host, address=None):
    return rules.refusal(parse_host(host), address and ip_address(address)) is None


def test_an_allowlist_takes_names_suffixes_addresses_and_ranges():
    rules = allowlist("Index.Test.", "*.cdn.test", "bücher.test", "192.0.2.7", "10.1.2.3/8", "[2001:db8::1]")
    allowed = "index.test INDEX.test. a.cdn.test a.b.cdn.test xn--bcher-kva.test 192.0.2.7 ::ffff:192.0.2.7 10.9.9.9"
    refused = "a.index.test myindex.test index.test.other.test cdn.test acdn.test 192.0.2.8 11.0.0.1 2001:db8::2"
    assert [host for host in (*allowed.split(), "2001:db8::1") if not allows(rules, host)] == []
    assert [host for host in refused.split() if allows(rules, host)] == []
    assert not allows(rules, "other.test", "10.0.0.1")


def test_none_allows_nothing_and_public_allows_the_rest_of_the_world():
    for host in ("index.test", "192.0.2.7", "11.0.0.1", "2001:db8::1", "64:ff9b::c000:207"):
        assert allows(PUBLIC, host)
        assert not allows(Rules(Network("none")), host)


def test_public_reaches_private_addresses_only_where_they_are_listed():
    private = ["10.0.0.1", "172.31.0.1", "192.168.1.1", "100.64.0.1", "fd12::1", "::ffff:10.0.0.1", "64:ff9b::a00:1"]
    for address in (*private, *map(str, own_addresses())):
        assert not allows(PUBLIC, address)
        assert not allows(PUBLIC, "index.test", address)
    rules = Rules(Network("public", ("10.0.0.0/24", "mirror.test")))
    assert all(allows(rules, *asked) for asked in (["10.0.0.1"], ["a.test", "10.0.0.1"], ["mirror.test", "10.9.0.1"]))
    assert allows(rules, "index.test", "192.0.2.7")
    assert not allows(rules, "10.9.0.1")
    assert not allows(rules, "mirror.test", "169.254.169.254")


def test_the_hosts_own_addresses_are_refused_however_they_are_spelt_or_reached():
    for rules in (PUBLIC, allowlist("index.test", "0.0.0.0/0", "::/0")):
        assert allows(rules, "index.test", "192.0.2.7")
        for spelling in GUARDED.split():
            assert "own machine" in rules.refusal(parse_host(spelling)), spelling
            assert not allows(rules, "index.test", str(parse_host(spelling))), spelling
        assert not allows(rules, "index.test", "::ffff:127.0.0.1")
        assert not allows(rules, "localhost", "127.0.0.1")


def test_an_allowlist_opens_only_the_guarded_addresses_that_it_names():
    rules = allowlist("index.test", "127.0.0.2", "169.254.7.0/24", "::ffff:127.0.0.4", "localhost")
    assert all(allows(rules, host) for host in ("127.0.0.2", "127.2", "169.254.7.1", "127.0.0.4"))
    assert not any(allows(rules, host) for host in ("127.0.0.1", "169.254.169.254", "::1", "0.0.0.0"))
    assert allows(rules, "index.test", "127.0.0.2")
    assert not allows(rules, "index.test", "127.0.0.1")
    assert allows(rules, "localhost", "127.0.0.1")
    assert not allows(rules, "localhost", "169.254.169.254")


@pytest.mark.parametrize("host", ["", "a..test", "a b", "a\0.test", "1.2.3.4.5", "*.a.test", "é.test", "a." * 200])
def test_a_malformed_host_is_no_host(host):
    with pytest.raises(ValueError, match="the host is"):
        parse_host(host)


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        ("https://index.test/simple", 'write "index.test"'),
        ("index.test:443", 'write "index.test"'),
        ("index.test/path", 'write "index.test"'),
        ("10.0.0.1:80", 'write "10.0.0.1"'),
        ("[2001:db8::1]:80", 'write "2001:db8::1"'),
        (".index.test", 'write "*.index.test"'),
        ("*", "`mode: public`"),
        ("a.test, b.test", "its own entry"),
        ("10.0.0.0/33", "a range such as"),
        ("10.0.*", "a range such as"),
        ("127.1", "an address such as"),
        ("a.*.test", '"*.suffix"'),
    ],
)
def test_a_malformed_entry_names_its_fix(entry, fix):
    with pytest.raises(ValueError, match="is not a host") as caught:
        parse_host_entry(entry)
    assert fix in str(caught.value)
