"""`ActorPool` on real Ray clusters: the one that it starts, and one of two nodes.

Start every node inside `loopback_only`. Otherwise Ray calls the cloud metadata addresses.
"""

import contextlib
import functools
import gc
import ipaddress
import os

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from envtools.parallel import ActorPool, WorkerError
from envtools.parallel._ray import loopback_only
from tests.parallel import cast
from tests.parallel.test_pool import Behaviour, assert_never_joined, pids, read_until
from tests.vector import helpers as h


@pytest.fixture(autouse=True, scope="module")
def no_other_cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def listening(processes):
    """Find the addresses on which the processes accept TCP connections."""
    for pid in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in psutil.Process(pid).net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(connection.laddr.ip)
                    yield getattr(address, "ipv4_mapped", None) or address


def assert_private():
    family = descendants()
    addresses = set(listening({os.getpid(), *family}))
    assert addresses and all(address.is_loopback for address in addresses), addresses
    for pid in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard.py") for word in psutil.Process(pid).cmdline())


@pytest.mark.parametrize("wrong", [1, {"num_cpu": 1}])
def test_wrong_options_are_refused_before_a_cluster_starts(wrong):
    with pytest.raises((TypeError, ValueError), match="ray_options"):
        ActorPool("CartPole-v1", None, actors=1, length=4, backend="ray", ray_options=wrong)
    assert not ray.is_initialized()


class TestOnItsOwnCluster(Behaviour):
    backend = "ray"

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def first_pool(cls):
        """This pool starts the cluster, the tests' pools share it, and it ends with the last."""
        before = descendants()
        with ActorPool("CartPole-v1", None, actors=1, length=4, backend="ray") as pool:
            yield pool
            family = descendants() - before
        assert family and not ray.is_initialized()
        h.wait_until(lambda: not any(map(h.running, family)))

    def test_it_outlives_other_pools_and_listens_on_loopback_only(self, first_pool):
        assert next(first_pool).shape == (4, 1)
        assert_private()


@pytest.fixture
def cluster():
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    node = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 80 * 2**20}
    cluster, nodes = Cluster(shutdown_at_exit=False), []
    try:
        with loopback_only():
            nodes.append(cluster.add_node(**node, _system_config=quick))
            nodes.append(cluster.add_node(**node))
            ray.init(address=cluster.address, include_dashboard=False)
        yield cluster, nodes[1]
    finally:
        ray.shutdown()
        cluster.shutdown()
        # A fork crashes if it frees their gRPC clients, whether as garbage or, on Python 3.13, by
        # dropping the exit handlers that hold them. So have no such handlers, and free them now.
        for holder in (cluster, *nodes):
            vars(holder).clear()
        gc.collect()


def test_a_lost_node_is_reported_or_its_actor_replaced_on_the_other(cluster, tmp_path):
    cluster, doomed = cluster

    def make_env():
        env = cast.Probe(tmp_path, 0)
        (tmp_path / str(os.getpid())).write_text(ray.get_runtime_context().get_node_id())
        return env

    def nodes(chunks):
        return {(tmp_path / str(pid)).read_text() for pid in pids(chunks)}

    there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(doomed.node_id, soft=True)
    options = {"backend": "ray", "ray_options": {"scheduling_strategy": there}}
    make = functools.partial(ActorPool, make_env, None, actors=1, length=4, **options)
    with make() as strict, make(on_failure="replace") as lenient:
        chunks = [next(lenient), next(lenient)]
        assert nodes([*chunks, next(strict)]) == {doomed.node_id}
        assert_private()
        cluster.remove_node(doomed, allow_graceful=False)
        with pytest.raises(WorkerError, match="actor 0 was lost by Ray"):
            read_until(strict, lambda c: False)
        with pytest.warns(RuntimeWarning, match="replacing an actor: actor 0 was lost by Ray"):
            chunks += read_until(lenient, lambda c: pids(c) - pids(chunks))
        chunks.append(next(lenient))
        assert nodes(chunks[-1:]) == {cluster.head_node.node_id}
    assert_never_joined(chunks)
    assert ray.is_initialized()  # the connection is the user's
