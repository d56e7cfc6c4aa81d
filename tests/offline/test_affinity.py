"""`affinity` keeps a client's address on one backend."""

import pytest

from offline.packets import PROTOCOLS, flow, flows
from offline.places import PREFER, of_client, placed
from offline.scene import DRAINED, MODES, backend, backends, config, ports

CLIENTS = flows(12, protocols=["udp"])


def sticky(members, **settings):
    return config(**{"affinity": "1m", "backends": members} | settings)


def anew(clients, port):
    return [each.but(source_port=port) for each in clients]


@pytest.mark.parametrize("mode", MODES)
def test_it_holds_across_vips_protocols_ports_and_changes_of_backends(scene, mode):
    settings = {"mode": mode, "ports": ports(80) + ports(443), "vips": ["192.0.2.10", "192.0.2.11"]}
    play, clients = scene(sticky(backends([0, 1]), **settings)), flows(8, ["tcp"], [4])
    first = play.open(clients)
    play.change(sticky(backends(range(10)), **settings))
    elsewhere = {"source_port": 999, "port": 443, "destination": "192.0.2.11"}
    others = [play.open([each.but(protocol=p, **elsewhere) for each in clients]) for p in PROTOCOLS]
    newcomers = play.open(flows(8, ["tcp"], [4], start=100))
    outcome = play.play()
    assert all(outcome.backends(steps) == outcome.backends(first) for steps in others)
    assert set(outcome.backends(newcomers)) - {0, 1}


def test_each_new_flow_starts_the_time_anew(scene):
    play = scene(sticky(backends([0])))
    play.establish(CLIENTS)
    play.change(sticky(backends(range(10))))
    rounds = []
    for port, pause in enumerate([55, 59, 62], 1000):
        play.wait(pause)
        rounds.append(play.send_data(anew(CLIENTS, port)))
    still_open = play.send_data(CLIENTS)
    outcome = play.play()
    assert set(outcome.backends(rounds[0] + rounds[1] + still_open)) == {0}
    assert len(set(outcome.backends(rounds[2]))) > 4


@pytest.mark.parametrize("leaving", [[], [backend(0, state="draining")], [backend(0, weight=0)]])
def test_a_client_leaves_a_backend_that_takes_no_new_flows_and_stays_away(scene, leaving):
    play = scene(sticky(backends([0])))
    play.send_data(CLIENTS)
    play.change(sticky([*leaving, backend(1)]))
    moved = play.send_data(anew(CLIENTS, 1000))
    play.change(sticky(backends([0, 1])))
    later = play.send_data(anew(CLIENTS, 1001))
    assert set(play.play().backends(moved + later)) == {1}


def test_replicas_that_share_nothing_agree(scene):
    def replica(members, port):
        play = scene(sticky(members))
        steps = play.send_data(anew(CLIENTS, port))
        return play.play().backends(steps)

    one, other = replica(backends(range(4)), 1000), replica(backends([3, 2, 1, 0]), 2000)
    assert one == other
    assert set(one) == {0, 1, 2, 3}


def test_a_reused_port_follows_the_client(scene):
    play, client = scene(sticky(backends([0]))), flow("tcp", 4)
    play.establish([client])
    play.change(sticky(DRAINED))
    play.open(anew([client], 1000))
    play.change(sticky(backends([0, 1])))
    closing, reopened = play.send(client.tcp("FA")), play.send(client.first())
    assert play.play().backends([closing, reopened]) == [0, 1]


def test_locality_comes_first(scene):
    play = scene(placed(PREFER, on=[1], affinity="1h"))
    play.open(of_client(0))
    play.change(placed(PREFER, on=[1, 2, 3], affinity="1h"))
    away = play.open(of_client(0, first_port=1000))
    play.change(placed(PREFER, affinity="1h"))
    home = play.open(of_client(0, first_port=2000))
    outcome = play.play()
    assert (set(outcome.backends(away)), set(outcome.backends(home))) == ({1}, {0})


def test_a_flood_of_addresses_displaces_no_client_that_has_come_back(scene):
    play = scene(sticky(backends([0]), connections=64))
    for port in (1000, 1001):
        play.send_data(anew(CLIENTS, port))
        play.wait(2)
    play.change(sticky(backends(range(10)), connections=64))
    flood = play.send_data(flows(400, ["udp"], [4], start=1000))
    again = play.send_data(anew(CLIENTS, 1002))
    outcome = play.play()
    assert len(set(outcome.backends(flood))) == 10
    assert set(outcome.backends(again)) == {0}
