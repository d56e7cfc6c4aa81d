"""`sidelane check`: what is read alike, and what is refused with which words."""

import json
import subprocess

import pytest
import yaml

from offline.scene import sidelane
from rig import binary

CLEAN = """\
version: 1
connections: 1000000
ports:
  - name: uplink
    device: eth0
networks:
  - name: lan
    vlan: 100
    addresses: [10.1.0.2/24]
    routes: [{to: 0.0.0.0/0, via: 10.1.0.1}]
services:
  - name: café
    vips: [192.0.2.10]
    ports:
      - {protocol: tcp, port: 80}
    mode: full-nat
    tracking: true
    idle_timeout: 15m
    backends:
      - name: a
        addresses: [10.1.0.11]
        mac: "02:00:00:00:01:0b"
        weight: 2
      - name: b
        addresses: [10.1.0.12]
        weight: 2
"""
MAC = '"02:00:00:00:01:0b"'
BGP = "{local_asn: 1, peers: [{address: 10.1.0.1, asn: 2}]}"
KEY = "networks[0].bgp"


def edited(*pairs):
    text = CLEAN
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new, 1)
    return text


def with_bgp(*pairs):
    return edited("vlan: 100", f"announce: bgp\n    bgp: {BGP}", *pairs)


def understood(content):
    return json.loads(sidelane("check", "--print", "-", stdin=content).stdout)


@pytest.fixture(scope="module")
def clean():
    return understood(CLEAN)


def test_what_was_understood_reads_back_the_same(clean):
    [service] = clean["services"]
    assert (service["name"], service["ports"]) == ("café", [{"protocol": "tcp", "port": 80}])
    assert service["backends"][0]["mac"] == "02:00:00:00:01:0b"
    assert understood(json.dumps(clean)) == clean


ALIKE = {
    "comments everywhere": CLEAN.replace("\n", "  # why\n# more\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "a latin-1 comment": "# für später\n".encode("latin-1") + CLEAN.encode(),
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0"),
    "document markers": f"---\n{CLEAN}...\n---\n",
    "json with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "compact json": json.dumps(yaml.safe_load(CLEAN), separators=(",", ":")),
    "letter case": edited("tcp", "TCP", "full-nat", "FullNAT", "15m", "15M", "true", "TRUE"),
    "quotes": edited("80", '"80"', "100\n", "'100'\n", "true", '"yes"', "2\n", '" 2"\n'),
    "floats": edited("1000000", "1e+06", "80", "80.0"),
    "digit groups": edited("1000000", "1_000_000"),
    "another unit": edited("15m", "900s"),
    "one value for a list": edited("[192.0.2.10]", "192.0.2.10", "- {protocol", "{protocol"),
    "empty values": edited("    mode:", "    hash:\n    network: ~\n    groups: []\n    mode:"),
    "an unquoted mac": edited(MAC, MAC.strip('"')),
    "a mac with dashes": edited(MAC, "02-00-00-00-01-0B"),
    "a mac with dots": edited(MAC, "0200.0000.010b"),
    "a mac without zeros": edited(MAC, "2:0:0:0:1:b"),
    "a bare mac": edited(MAC, "02000000010B"),
    "an alias": edited("weight: 2", "weight: &usual 2", "weight: 2", "weight: *usual"),
    "merge keys": edited(
        "version",
        "x-usual: &usual {name: z, weight: 2}\nversion",
        *["weight: 2\n", "<<: *usual\n"] * 2,
    ),
}


@pytest.mark.parametrize("case", ALIKE)
def test_files_as_people_save_them(clean, case):
    assert understood(ALIKE[case]) == clean


SECOND = "  - {name: other, vips: 192.0.2.10, ports: {protocol: tcp, port: 1-99}}\n"
SCTP = ("tcp", "sctp")
DSR = ("full-nat", "dsr")


def with_key(line, *edits):
    """With another key of the service, on line 16."""
    return edited("    mode:", f"    {line}\n    mode:", *edits)


# The file, then the first problem's line, its key, and words of its cause or remedy.
REFUSED = [
    (edited("backends", "bakends"), 19, "services[0].bakends", "did you mean `backends`"),
    (edited("vips", "VIP"), 13, "services[0].VIP", "did you mean `vips`"),
    (edited("idle_timeout", "idleTimeout"), 18, "services[0].idleTimeout", "`idle_timeout`"),
    (edited("vlan: 100", "colour:"), 8, "networks[0].colour", "one of name, port"),
    (edited("port: 80", "port:80"), 15, "services[0].ports[0].port:80", "space after the colon"),
    (edited("    vips: [192.0.2.10]\n", ""), 12, "services[0].vips", "required"),
    (edited("[192.0.2.10]", "[]"), 13, "services[0].vips", "no VIP"),
    (edited("192.0.2.10", "192.0.2.10/32"), 13, "services[0].vips[0]", "alone: 192.0.2.10"),
    (edited("192.0.2.10", "192.0.2.300"), 13, "services[0].vips[0]", "not an IP address"),
    (edited("192.0.2.10", "0.0.0.0"), 13, "services[0].vips[0]", "no host's address"),
    (edited("10.1.0.2/24", "10.1.0.2"), 9, "networks[0].addresses[0]", "10.1.0.2/24"),
    (edited("tcp", "quic"), 15, "services[0].ports[0].protocol", "tcp, udp, sctp"),
    (edited("80", "70000"), 15, "services[0].ports[0].port", "1 to 65535"),
    (edited("80", "90-80"), 15, "services[0].ports[0].port", "write 80-90"),
    (edited("15m", "900"), 18, "services[0].idle_timeout", "give a unit"),
    (edited("15m", "6d"), 18, "services[0].idle_timeout", "1s to 5d"),
    (edited("true", "maybe"), 17, "services[0].tracking", "true or false"),
    (edited("weight: 2", "weight: -1"), 23, "services[0].backends[0].weight", "whole number"),
    (edited("weight: 2", "weight: 1.000"), 23, "services[0].backends[0].weight", "whole number"),
    (edited("weight: 2", "weight: 70000"), 23, "services[0].backends[0].weight", "65535"),
    (edited(MAC, "02:00:00:00:01"), 22, "services[0].backends[0].mac", "not a MAC"),
    (edited(MAC, "01:00:5e:00:00:01"), 22, "services[0].backends[0].mac", "multicast"),
    (edited("full-nat", "[dsr, gre]"), 16, "services[0].mode", "single value"),
    (edited("version: 1", "version: 2"), 1, "version", "version: 1"),
    (edited("1000000", "0"), 2, "connections", "use 1 to"),
    (edited("100\n", "4095\n"), 8, "networks[0].vlan", "1 to 4094"),
    (edited("vlan: 100", "mtu: 100"), 8, "networks[0].mtu", "576"),
    (edited("vlan: 100", "port: uplnk"), 8, "networks[0].port", "one of uplink"),
    (edited("via: 10.1.0.1", "via: 'fd00::1'"), 10, "networks[0].routes[0].via", "IPv4 gateway"),
    (edited("services", "  - {name: b, vlan: 100}\nservices"), 11, "networks[1].vlan", "`lan`"),
    (edited("services", "  - {name: lan}\nservices"), 11, "networks[1].name", "two networks"),
    (with_key("network: wan"), 16, "services[0].network", "one of lan"),
    (CLEAN + SECOND, 27, "services[1].ports[0]", "`café` and `other` both take tcp port 80"),
    (CLEAN + SECOND.replace("other", "café"), 27, "services[1].name", "two services"),
    (with_key("  - {protocol: tcp, port: any}"), 16, "services[0].ports[1].port", "overlaps"),
    (edited("80", "80, target_port: 81", *DSR), 15, "services[0].ports[0].target_port", "dsr"),
    (
        edited("weight: 2", "target_ports: {81: 82}"),
        23,
        "services[0].backends[0].target_ports.81",
        "no port 81",
    ),
    (edited("10.1.0.12", "'fd00::12'"), 25, "services[0].backends[1].addresses", "`b` has no IPv4"),
    (edited("name: b", f"name: {'b' * 4097}"), 24, "services[0].backends[1].name", "at most 4096"),
    (edited("name: b", "name: a"), 24, "services[0].backends[1].name", "two backends"),
    (edited("[10.1.0.2/24]", "[]"), 16, "services[0].mode", "`nat_addresses`"),
    (edited("full-nat", "gre", "10.1.0.12", "'fd00::12'"), 16, "services[0].mode", "IPv6 address"),
    (edited("true", "false"), 17, "services[0].tracking", "translate replies"),
    (with_key("gue_port: 7000"), 16, "services[0].gue_port", "mode gue"),
    (with_key("multihoming: true"), 16, "services[0].multihoming", "no SCTP port"),
    (
        with_key("multihoming: no\n    association_group: g", *SCTP),
        16,
        "services[0].multihoming",
        "contradicts",
    ),
    (
        with_key("association_group: g", *SCTP)
        + "  - {name: o, vips: '::1', ports: {protocol: sctp, port: 1}, association_group: g}",
        28,
        "services[1].mode",
        "same NAT mode",
    ),
    (with_key("affinity: 3w"), 16, "services[0].affinity", "1s to 5d"),
    (
        with_key("health_check: {protocol: sctp}"),
        16,
        "services[0].health_check.port",
        "no single sctp port",
    ),
    (
        with_key("health_check: {protocol: ping, port: 80}"),
        16,
        "services[0].health_check.port",
        "has no ports",
    ),
    (
        with_key("health_check: {protocol: tcp, interval: 1ms}"),
        16,
        "services[0].health_check.interval",
        "50ms to 1h",
    ),
    (
        with_key("health_check: {protocol: tcp, timeout: 3s}"),
        16,
        "services[0].health_check.timeout",
        "20ms to 1s",
    ),
    (
        with_key("health_check: {protocol: tcp, fall: 0}"),
        16,
        "services[0].health_check.fall",
        "1 to 255",
    ),
    (
        with_key("health_check: {protocol: http}"),
        16,
        "services[0].health_check.protocol",
        "arp, ping, tcp, sctp",
    ),
    (edited("vlan: 100", "announce: bgp"), 8, "networks[0].announce", "needs routers"),
    (edited("vlan: 100", f"bgp: {BGP}"), 8, "networks[0].bgp", "speaks no BGP"),
    (with_bgp("asn: 2", "asn: 0"), 9, "networks[0].bgp.peers[0].asn", "not an AS number"),
    (with_bgp("0.1,", "0.2,"), 9, "networks[0].bgp.peers[0].address", "balancer's own"),
    (with_bgp("10.1.0.1,", "'fd00::1',"), 9, "networks[0].bgp.peers[0].address", "has no source"),
    (with_bgp("peers", "hold_time: 1s, peers"), 9, "networks[0].bgp.hold_time", "3s to 18h"),
    (
        with_bgp("peers", "communities: 70000:1, peers"),
        9,
        f"{KEY}.communities[0]",
        "like 70000:0:1",
    ),
    (with_bgp("peers", "communities: [gold], peers"), 9, f"{KEY}.communities[0]", "no-export"),
    (with_bgp("peers", "prepend: 17, peers"), 9, f"{KEY}.prepend", "0 to 16"),
    (with_bgp("asn: 2", "asn: 1", "peers", "prepend: 1, peers"), 9, f"{KEY}.prepend", "a loop"),
    (with_bgp("peers", "restart_time: 2h, peers"), 9, f"{KEY}.restart_time", "1s to 1h"),
    (with_bgp("2}", "2, password_file: ''}"), 9, f"{KEY}.peers[0].password_file", "no file"),
    (with_bgp("full-nat", "dnat"), 17, "services[0].mode", "ECMP spreads them"),
    (with_key("mode: dsr"), 17, "", "`mode` is given twice"),
    (edited("    vlan", "\tvlan"), 8, "", "not tabs"),
    (edited("weight: 2", "weight: *usual"), 23, "", "define an anchor"),
    (edited("eth0", "!include eth0"), 5, "", "`!include`"),
    (edited("eth0", "{{ .Values.device }}"), 5, "", "template"),
    (f"{CLEAN}---\n{CLEAN}", 28, "", "second YAML document"),
    (f"```yaml\n{CLEAN}```\n", 1, "", "code fence"),
    (CLEAN.encode("latin-1"), 12, "", "save the file as UTF-8"),
    ("# nothing\n", 1, "", "empty"),
    ("[" * 100_000, 1, "", "limit of 32 levels"),
    ("a: &a [*a]", 1, "", "its own anchor"),
    (
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
        8,
        "",
        "aliases of aliases",
    ),
]


@pytest.mark.parametrize(("content", "line", "key", "words"), REFUSED, ids=[r[3] for r in REFUSED])
def test_refusals_give_file_line_key_cause_and_remedy(tmp_path, content, line, key, words):
    path = tmp_path / "lb.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    done = sidelane("check", "--json", path, status=2)
    verdict = json.loads(done.stdout)
    problem = verdict["problems"][0]
    assert (verdict["valid"], problem["line"], problem["key"]) == (False, line, key)
    assert problem["cause"] and problem["remedy"]
    message = done.stderr.splitlines()[0]
    assert message.startswith(f"error: {path}:{line}:")
    assert key in message and words in message


def test_all_contradictions_are_reported_at_once():
    text = edited("100\n", "0\n", "15m", "0s", "name: b", "name: a")
    verdict = json.loads(sidelane("check", "--json", "-", stdin=text, status=2).stdout)
    assert [problem["line"] for problem in verdict["problems"]] == [8, 18, 24]


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-be", "utf-16-le", "utf-16-be"])
def test_an_encoding_that_is_not_read_is_named(encoding):
    message = sidelane("check", "-", stdin=CLEAN.encode(encoding), status=2).stderr
    assert "UTF-32, or UTF-16 without a byte order mark" in message and "as UTF-8" in message


@pytest.mark.parametrize("length", [4000, 100_000])
def test_a_mistake_that_aliases_repeat_takes_little_memory_and_few_words(length):
    text = f"networks: [{{name: n}}]\nservices: [{{name: {'s' * length}, vips: 192.0.2.10, "
    text += "ports: {protocol: tcp, port: 80}, backends: [&b {addresses: 10.1.0.3}"
    text += ",*b" * 60_000 + "]}]"
    command = ["prlimit", f"--as={1 << 30}", binary("sidelane"), "check", "--json", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr[:200]
    assert len(json.loads(done.stdout)["problems"]) == (101 if length == 4000 else 1)
    assert len(done.stdout + done.stderr) < 200_000


def test_control_characters_are_escaped_in_problems():
    text = with_key('network: "\\e[2J\\nwan\\u202e"')
    [problem] = json.loads(sidelane("check", "--json", "-", stdin=text, status=2).stdout)[
        "problems"
    ]
    assert problem["cause"] == r"there is no network `\u{1b}[2J\nwan\u{202e}`"


@pytest.mark.parametrize(
    ("path", "words"),
    [("/dev/zero", "limit of 32 MiB"), ("/no/such.yaml", "No such file"), ("/", "directory")],
)
def test_files_that_cannot_be_read(path, words):
    message = sidelane("check", path, status=2).stderr
    assert path in message and words in message


def test_two_thousand_services_of_twenty_backends_fit():
    pool = [{"name": f"b{n}", "addresses": [f"10.1.0.{n + 1}"], "weight": 2} for n in range(20)]
    services = [
        {"name": f"s{n}", "vips": "192.0.2.1", "ports": {"protocol": "tcp", "port": n + 1}}
        | {"backends": pool}
        for n in range(2000)
    ]
    text = json.dumps({"networks": {"name": "lan"}, "services": services})
    verdict = json.loads(sidelane("check", "--json", "-", stdin=text).stdout)
    assert (verdict["valid"], verdict["services"], verdict["backends"]) == (True, 2000, 40_000)


@pytest.mark.parametrize("typed", ["password: {}", "password:{}", '"Password" : "{}"'])
def test_a_password_that_is_typed_into_the_file_is_not_repeated(typed):
    peer = f"{{address: 10.1.0.1, asn: 2, {typed.format('hunter2')}}}"
    text = f"networks: {{name: lan, announce: bgp, bgp: {{local_asn: 1, peers: {peer}}}}}"
    error = sidelane("check", "--config", "-", stdin=text, status=2).stderr
    assert "is not known" in error and "hunter2" not in error
