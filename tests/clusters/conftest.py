"""Two members and a broker for all tests. West has the API's oldest CRDs, and east has DNS."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rig.kubernetes.clusterset import Broker, Member


@pytest.fixture(scope="session")
def clusterset():
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            makers = (Broker, lambda: Member("east"), lambda: Member("west", early_crds=True))
            starting = [
                pool.submit(lambda make=make: stack.enter_context(make())) for make in makers
            ]
        broker, *members = (each.result() for each in starting)
        for number, member in enumerate(members):
            member.broker_kubeconfig = broker.admit(member, number)
            member.start_controller()
        members[0].rig("dns")
        yield broker, *members


@pytest.fixture
def broker(clusterset):
    return clusterset[0]


def _watched(member):
    yield member
    print(member.name, member.controller.log[-3000:])
    member.controller.check_alive()


@pytest.fixture
def east(clusterset):
    yield from _watched(clusterset[1])


@pytest.fixture
def west(clusterset):
    yield from _watched(clusterset[2])
