"""What a fork and a shutdown do to the state of a process."""

import contextlib
import socket

import pytest

from cgraph.process import state
from cgraph.process.service import Service, dial
from tests.channels.conftest import LOOPBACK, SECRET
from tests.support import finish, footprint, holds_in_a_child, start_driver

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Own(state.ProcessLocal):
    pass


class Inherited(state.ProcessLocal):
    is_inherited = True


def test_a_child_starts_with_state_of_its_own_unless_that_is_inherited():
    own, inherited = Own.get(), Inherited.get()
    assert holds_in_a_child(lambda: Own.get() is not own and Inherited.get() is inherited)
    assert Own.get() is own


def test_a_child_has_none_of_its_parents_listener_and_can_open_its_own():
    def check():
        had_none = not footprint()
        with contextlib.closing(Service(SECRET, LOOPBACK)) as own:
            dial(own.address, SECRET, (1, 1), LOOPBACK).close()
            return had_none and own.address.port != service.address.port

    with contextlib.closing(Service(SECRET, LOOPBACK)) as service:
        assert footprint()
        assert holds_in_a_child(check)
        for nearby, family in ((True, socket.AF_UNIX), (False, socket.AF_INET)):
            with dial(service.address, SECRET, (1, nearby), LOOPBACK, nearby) as connection:
                assert connection.family == family


@pytest.mark.release
def test_shutting_ray_down_ends_graphs_and_tensor_refs_and_a_new_job_starts_clean(cluster):
    code = """
        import torch
        for job in range(2):
            actor = Worker.options(**at("near")).remote()
            graph = compiled(actor.echo.bind)
            ref = cgraph.put(torch.ones(1), tensor_transport="auto")
            assert graph.execute(job).get() == ray.get(actor.echo.remote(ref)).item() - 1 + job
            ray.shutdown()
            wait_until(lambda: graph.is_teardown and not footprint())
            assert not cgraph.rdt.num_objects()
            ray.init(namespace="tests")
    """
    finish(start_driver(cluster, code))
