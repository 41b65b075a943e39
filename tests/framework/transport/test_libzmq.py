"""What the transport relies on libzmq to do."""

import select

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from ..faults.watching import PATIENCE

WAIT = PATIENCE * 1000


@pytest.fixture
def make_socket():
    context = zmq.Context()
    sockets = []

    def make(kind, **options):
        sockets.append(made := context.socket(kind))
        for name, value in {"linger": 0, "rcvtimeo": WAIT, **options}.items():
            setattr(made, name, value)
        return made

    make.watch = lambda sock, events: sockets.append(m := sock.get_monitor_socket(events)) or m
    yield make
    for made in sockets:
        made.close()
    context.term()


def next_event(monitor):
    assert monitor.poll(WAIT)
    return recv_monitor_message(monitor)["event"]


def test_once_its_events_were_read_the_descriptor_signals_the_next_message(make_socket):
    router, dealer = make_socket(zmq.ROUTER), make_socket(zmq.DEALER)
    router.bind("inproc://edge")
    dealer.connect("inproc://edge")
    assert not router.events & zmq.POLLIN
    dealer.send(b"one")
    assert select.select([router.fileno()], [], [], PATIENCE)[0]
    assert router.recv_multipart()[1] == b"one"


def test_with_a_long_reconnect_interval_a_disconnection_keeps_unread_replies(
    make_socket, make_address
):
    address = make_address("ipc")
    router = make_socket(zmq.ROUTER, linger=WAIT)
    dealer = make_socket(zmq.DEALER, reconnect_ivl=2**30)
    monitor = make_socket.watch(dealer, zmq.EVENT_DISCONNECTED)
    router.bind(address)
    dealer.connect(address)
    dealer.send(b"hello")
    router.send_multipart([router.recv_multipart()[0], b"goodbye"])
    router.close()
    next_event(monitor)
    assert dealer.recv() == b"goodbye"


def test_a_mandatory_router_reports_a_peer_that_is_not_there(make_socket):
    with pytest.raises(zmq.ZMQError) as caught:
        make_socket(zmq.ROUTER, router_mandatory=True).send_multipart([b"nobody", b"probe"])
    assert caught.value.errno == zmq.EHOSTUNREACH


def test_a_frame_past_maxmsgsize_drops_the_connection(make_socket, make_address):
    address = make_address("ipc")
    router, dealer = make_socket(zmq.ROUTER, maxmsgsize=1000), make_socket(zmq.DEALER)
    monitor = make_socket.watch(dealer, zmq.EVENT_DISCONNECTED)
    router.bind(address)
    dealer.connect(address)
    dealer.send(bytes(1001))
    next_event(monitor)
    assert not router.poll(0)


def test_a_send_copies_the_callers_memory(make_socket):
    sender, receiver = make_socket(zmq.PAIR), make_socket(zmq.PAIR)
    receiver.bind("inproc://copy")
    sender.connect("inproc://copy")
    sender.send(buffer := bytearray(65536))
    buffer[0] = 1
    assert receiver.recv()[0] == 0
