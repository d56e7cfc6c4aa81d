#!/bin/bash
# Checks the tunnel far ends of `sidelane-control host`, under a kernel that has the modules.
# The sender is the kernel's own tunnel, and replies must come back outside it.
# usage: far_ends.sh SIDELANE-CONTROL
set -euo pipefail

modprobe -a veth ipip sit ip6_tunnel ip_gre ip6_gre fou fou6
cp "$1" /tmp/sidelane-control
ip netns add near
ip netns add far
near() { ip netns exec near "$@"; }
far() { ip netns exec far "$@"; }
host() { far /tmp/sidelane-control host --state-dir /tmp/state "$@"; }
state() { far sh -c 'ip -brief address; ip rule; ip -6 rule; ip route show table all; ip fou show'; }

ip -n near link add lan type veth peer lan netns far
ip -n near -batch - <<END
address add 10.1.0.2/24 dev lan
address add fd00:1::2/64 dev lan nodad
link set lan up
END
ip -n far -batch - <<END
link set lan addrgenmode none
address add fe80::11/64 dev lan nodad
address add 10.1.0.11/24 dev lan
address add fd00:1::11/64 dev lan nodad
link set lan up
link set lo up
END
far sh -c 'echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter'
until far ip link show lan | grep -q 'state UP'; do sleep 0.1; done
state >/tmp/before

check() { # MODE VIP TUNNEL-ARGUMENT...
    local source=10.1.0.2
    [[ $2 != *:* ]] || source=fd00:1::2
    printf '%s\n' "link add out up type ${*:3}" "route add $2 dev out" | ip -n near -batch -
    near ping -q -c 1 -w 20 -I $source "$2" >/dev/null || {
        echo "no answer: $*"
        exit 1
    }
    ip -n near link del out
    echo "ok $*"
}

v4=(local 10.1.0.2 remote 10.1.0.11)
v6=(local fd00:1::2 remote fd00:1::11 encaplimit none)
for mode in ipip gue gre; do
    host --interface lan --mode $mode --vip 192.0.2.10 fd00:2::10
    if [ $mode = gre ]; then
        for vip in 192.0.2.10 fd00:2::10; do
            check gre $vip gre "${v4[@]}"
            check gre $vip ip6gre "${v6[@]}"
        done
        continue
    fi
    udp=()
    [ $mode = ipip ] || udp=(encap gue encap-sport auto encap-dport 6080 encap-csum)
    check $mode 192.0.2.10 ipip "${v4[@]}" "${udp[@]}"
    check $mode fd00:2::10 sit "${v4[@]}" "${udp[@]}"
    check $mode 192.0.2.10 ip6tnl mode ipip6 "${v6[@]}" "${udp[@]}"
    check $mode fd00:2::10 ip6tnl mode ip6ip6 "${v6[@]}" "${udp[@]}"
done
host --undo
state | diff /tmp/before -
echo "ok undone"
