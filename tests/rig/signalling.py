"""freeDiameter and osmo-stp as Debian ships them. They need a kernel with SCTP."""

import subprocess
from collections.abc import Sequence

from .lab import Host
from .process import Process

DIAMETER_PORT = 3868
M3UA_PORT = 2905
REALM = "example.org"


def credentials(name: str) -> str:
    """A key and certificate, and the DH parameters that freeDiameter would take long to make."""

    def openssl(line: str) -> str:
        return subprocess.check_output(["openssl", *line.split()], text=True)

    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout -"
    certificate = openssl(f"req -x509 {key} -subj /CN={name}.{REALM}")
    return certificate + openssl("genpkey -genparam -algorithm DH -pkeyopt group:ffdhe2048")


def start_diameter(
    host: Host,
    name: str,
    pem: str,
    own: Sequence[str],
    port: int = DIAMETER_PORT,
    dials: tuple[str, Sequence[str]] | None = None,
) -> Process:
    """Takes any peer of the realm. `dials` has a peer's name and addresses."""
    keys, accepted = host.file(pem), host.file(f"ALLOW_IPSEC *.{REALM}\n")
    lines = [
        f'Identity = "{name}.{REALM}"; Realm = "{REALM}";',
        f"Port = {port}; SecPort = 0; No_TCP; TcTimer = 2; AppServThreads = 1;",
        "No_IP;" if ":" in own[0] else "No_IPv6;",
        *(f'ListenOn = "{each}";' for each in own),
        f'TLS_Cred = "{keys}", "{keys}"; TLS_CA = "{keys}"; TLS_DH_File = "{keys}";',
        f'LoadExtension = "/usr/lib/freeDiameter/acl_wl.fdx" : "{accepted}";',
    ]
    if dials:
        peer, where = dials
        targets = " ".join(f'ConnectTo = "{each}";' for each in where)
        lines.append(f'ConnectPeer = "{peer}.{REALM}" {{ {targets} No_TLS; }};')
    # It asks DNS for each peer's name before it goes on, and the lab has no server.
    command = ["env", "RES_OPTIONS=attempts:0", "freeDiameterd"]
    return host.start(*command, "-c", host.file("\n".join(lines)))


def start_stp(host: Host, own: Sequence[str], peers: Sequence[str], dials: bool) -> Process:
    """An application server that `dials`, or a gateway that takes only these addresses and port."""
    local = [f"  local-ip {each}" for each in own]
    lines = [
        "log stderr",
        " logging filter all 1",
        " logging color 0",
        " logging level set-all info",
        "cs7 instance 0",
        f" point-code 0.0.{2 if dials else 1}",
        f" asp link {M3UA_PORT} {M3UA_PORT} m3ua",
        *local,
        *(f"  remote-ip {each}" for each in peers),
        f"  role {'asp' if dials else 'sg'}",
        f"  sctp-role {'client' if dials else 'server'}",
        " as server m3ua",
        "  asp link",
        "  routing-key 1 0.0.2",
    ]
    if not dials:
        lines += [f" listen m3ua {M3UA_PORT}", *local]
    return host.start("osmo-stp", "-c", host.file("\n".join(lines) + "\n"))
