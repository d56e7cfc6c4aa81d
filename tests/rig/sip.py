"""Kamailio as a registrar, and SIPp as the phones."""

import tempfile
from pathlib import Path

from . import PATIENCE, wait_for
from .lab import Host
from .process import Process

PORT = 5060
USER = "alice"

# A phone is called at the address and port that it was seen to register from.
REGISTRAR = """\
#!KAMAILIO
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


def _file(host: Host, text: str) -> Path:
    path = Path(host.cleanup.enter_context(tempfile.TemporaryDirectory()), "file")
    path.write_text(text)
    return path


def _listen(host: Host, *command: str | Path) -> Process:
    process = host.start(*command)

    def is_listening() -> bool:
        process.check_alive()
        return bool(host.run("ss", "-Hlun", f"sport = {PORT}"))

    wait_for(is_listening, f"{process.name} to listen")
    return process


def _sipp(own: str, port: int) -> list[str]:
    """For one call. It ends with status 0 if that went as its scenario says."""
    limits = f"-m 1 -timeout {PATIENCE - 5:g} -timeout_error"
    # A message that is slow to arrive is sent again, and SIPp would end the call at the late copy.
    repeats = "-default_behaviors all,-abortunexp"
    return f"sipp -nostdin {limits} {repeats} -s {USER} -i {own} -p {port}".split()


def start_registrar(host: Host, own: str) -> None:
    settings = _file(host, REGISTRAR)
    # Its children end with their PID namespace.
    kamailio = f"unshare --pid --kill-child kamailio -DD -m 16 -l udp:{own}:{PORT}"
    _listen(host, *kamailio.split(), "-f", settings, "-Y", settings.parent)


def register(phone: Host, own: str, registrar: str) -> None:
    phone.run(*_sipp(own, PORT), "-sf", _file(phone, REGISTRATION), f"{registrar}:{PORT}")


def await_call(phone: Host, own: str) -> Process:
    return _listen(phone, *_sipp(own, PORT), "-sn", "uas")


def call(registrar: Host, own: str) -> Process:
    """Calls the registered phone from the registrar's machine, and hangs up."""
    return registrar.start(*_sipp(own, PORT + 10), "-sn", "uac", f"{own}:{PORT}")
