import msgspec
import pytest
import zmq

from gpu_worker import serve_kv_events

from ..worker.fleet.test_kv_events import ANY_PORT, peer, receive


@pytest.mark.filterwarnings("ignore")  # Those of vLLM's imports.
async def test_vllms_own_types_decode_the_map_format():
    from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch

    async with serve_kv_events(ANY_PORT, ANY_PORT, topic="kv@pod@model", format="map") as sink:
        sink.publish_stored(1, [1, 2], [2], [10], None, 9)
        sink.publish_removed(2, [10])
        with peer(zmq.DEALER, sink.replay_address) as dealer:
            dealer.send_multipart([b"", bytes(8)])
            payloads = [(await receive(dealer))[-1] for _ in range(3)]
    assert [msgspec.msgpack.decode(payload, type=KVEventBatch).events for payload in payloads] == [
        [AllBlocksCleared()],
        [BlockStored([10], 9, [1, 2], 2, None, "GPU", None)],
        [BlockRemoved([10], "GPU")],
    ]
