"""Kamailio as a registrar, a proxy and a trunk, and SIPp as the phones."""

import ipaddress
import itertools
import socket
from collections.abc import Sequence
from pathlib import Path

from . import PATIENCE, wait_for
from .lab import Host
from .process import Process

PORT = 5060
PROTOCOLS = ("udp", "tcp")
USER = "alice"
LOOPBACK = "127.0.0.1"

_requests = itertools.count()

# A phone is called at the address and port that it was seen to register from.
REGISTRAR = """\
log_stderror=yes
children=1
disable_tcp=yes
auto_aliases=no
loadmodule "pv.so"
loadmodule "sl.so"
loadmodule "usrloc.so"
loadmodule "registrar.so"
modparam("registrar", "received_avp", "$avp(received)")
request_route {
    if (method == "REGISTER") {
        $avp(received) = $su;
        save("location");
    } else if (lookup("location")) {
        forward();
    } else {
        sl_send_reply("404", "Not Found");
    }
}
"""

COMMON = """\
log_stderror=yes
children=1
auto_aliases=no
dns=no
rev_dns=no
tcp_reuse_port=yes
loadmodule "tm.so"
loadmodule "sl.so"
loadmodule "pv.so"
"""

# Its answer tells where the request came from.
TRUNK = f"""{COMMON}
request_route {{
    sl_send_reply("200", "Seen $si $sp");
}}
"""

# It sends from its listening port, and asks for answers to the port that the trunk sees.
PROXY = f"""{COMMON}
request_route {{
    add_local_rport();
    $fs = $hdr(Socket);
    t_relay();
}}
"""

REGISTRATION = """\
<?xml version="1.0"?>
<scenario name="register">
  <send retrans="500"><![CDATA[
    REGISTER sip:[remote_ip] SIP/2.0
    Via: SIP/2.0/UDP [local_ip]:[local_port];rport;branch=[branch]
    From: <sip:[service]@[remote_ip]>;tag=[call_number]
    To: <sip:[service]@[remote_ip]>
    Call-ID: [call_id]
    CSeq: 1 REGISTER
    Contact: <sip:[service]@[local_ip]:[local_port]>
    Expires: 7200
    Content-Length: 0

  ]]></send>
  <recv response="200"/>
</scenario>
"""


def _listen(host: Host, *command: str | Path, sockets: int = 1) -> Process:
    process = host.start(*command)

    def is_listening() -> bool:
        process.check_alive()
        return len(host.run("ss", "-Hlutn", f"sport = {PORT}").splitlines()) >= sockets

    wait_for(is_listening, f"{process.name} to listen")
    return process


def _sipp(own: str, port: int) -> list[str]:
    """For one call. It ends with status 0 if that went as its scenario says."""
    limits = f"-m 1 -timeout {PATIENCE - 5:g} -timeout_error"
    # A message that is slow to arrive is sent again, and SIPp would end the call at the late copy.
    repeats = "-default_behaviors all,-abortunexp"
    return f"sipp -nostdin {limits} {repeats} -s {USER} -i {own} -p {port}".split()


def _start_kamailio(host: Host, text: str, listens: Sequence[str]) -> Process:
    settings = host.file("".join(["#!KAMAILIO\n", *(f"listen={it}\n" for it in listens), text]))
    # Its children end with their PID namespace.
    kamailio = ["unshare", "--pid", "--kill-child", "kamailio", "-DD", "-m", "16"]
    return _listen(host, *kamailio, "-f", settings, "-Y", settings.parent, sockets=len(listens))


def _endpoint(address: str) -> str:
    return f"[{address}]:{PORT}" if ":" in address else f"{address}:{PORT}"


def start_registrar(host: Host, own: str) -> None:
    _start_kamailio(host, REGISTRAR, [f"udp:{_endpoint(own)}"])


def start_trunk(host: Host, own: str) -> Process:
    return _start_kamailio(host, TRUNK, [f"{it}:{_endpoint(own)}" for it in PROTOCOLS])


class Proxy:
    """Relays the requests of a phone on its own machine. The trunk knows it as `vip`."""

    def __init__(self, host: Host, own: str, vip: str) -> None:
        listens = [f"{it}:{_endpoint(own)} advertise {_endpoint(vip)}" for it in PROTOCOLS]
        self.kamailio = _start_kamailio(host, PROXY, [*listens, f"udp:{_endpoint(LOOPBACK)}"])
        self._host, self._own = host, own

    def ask(self, trunk: str, protocol: str) -> tuple[str, int]:
        """Sends OPTIONS, and returns the address and port that the trunk has seen."""
        name = f"{self._host.name}-{next(_requests)}"
        request = [
            f"OPTIONS sip:{_endpoint(trunk)};transport={protocol} SIP/2.0",
            f"Via: SIP/2.0/UDP {LOOPBACK};rport;branch=z9hG4bK{name}",
            f"From: <sip:{USER}@example.org>;tag={name}",
            "To: <sip:trunk@example.org>",
            f"Call-ID: {name}",
            "CSeq: 1 OPTIONS",
            f"Socket: {protocol}:{_endpoint(self._own)}",
            "Content-Length: 0",
        ]
        with self._host.socket(socket.AF_INET, socket.SOCK_DGRAM) as phone:
            phone.sendto("\r\n".join([*request, "", ""]).encode(), (LOOPBACK, PORT))
            status = phone.recv(2000).decode().splitlines()[0]
        if not status.startswith("SIP/2.0 200 "):
            raise ConnectionError(f"{self._host.name} got {status}:\n{self.kamailio.log}")
        address, port = status.split()[3:]
        return str(ipaddress.ip_address(address)), int(port)


def register(phone: Host, own: str, registrar: str) -> None:
    phone.run(*_sipp(own, PORT), "-sf", phone.file(REGISTRATION), f"{registrar}:{PORT}")


def await_call(phone: Host, own: str) -> Process:
    return _listen(phone, *_sipp(own, PORT), "-sn", "uas")


def call(registrar: Host, own: str) -> Process:
    """Calls the registered phone from the registrar's machine, and hangs up."""
    return registrar.start(*_sipp(own, PORT + 10), "-sn", "uac", f"{own}:{PORT}")
