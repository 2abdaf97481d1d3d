"""Transports as users write them. Those written for Ray go through files."""

import os
import pickle
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from ray.experimental import CommunicatorMetadata, TensorTransportManager, TensorTransportMetadata

import cgraph
from cgraph.codec import values

events = []  # in this process


class Asking(cgraph.rdt.TensorTransport):
    def expose(self, key, tensors):
        return len(tensors)

    def send(self, push, piece):
        return [piece.cut(push.tensors)]

    def receive(self, pull):
        assert pull.metadata
        for number, piece in [*pull.wanted.items()]:
            pull.ask(piece)
            pull.accept(number, *pull.hear())
        pull.ask(piece)  # and leaves the answer unheard
        events.append("received")

    def withdraw(self, key, tensors, metadata):
        events.append("withdrawn")


@dataclass
class Place(TensorTransportMetadata, CommunicatorMetadata):
    path: str = ""


def new_place():
    return Place([], path=os.path.join(tempfile.gettempdir(), uuid.uuid4().hex))


def save(tensors, place):
    Path(f"{place.path}.part").write_bytes(pickle.dumps(values.encode(tensors).flat()))
    os.rename(f"{place.path}.part", place.path)


class OneSided(TensorTransportManager):
    tensor_transport_backend = abort_transport = send_multiple_tensors = None
    is_one_sided = staticmethod(lambda: True)
    can_abort_transport = staticmethod(lambda: False)

    def actor_has_tensor_transport(self, actor):
        return True

    def extract_tensor_transport_metadata(self, obj_id, rdt_object):
        save(rdt_object, place := new_place())
        return place

    def get_communicator_metadata(self, src_actor, dst_actor, backend=None):
        return new_place()

    def recv_multiple_tensors(self, obj_id, place, communicator, target_buffers=None):
        events.append("received")
        return values.decode(*pickle.loads(Path(place.path).read_bytes()))

    def garbage_collect(self, obj_id, place, tensors):
        events.append("withdrawn")
        os.unlink(place.path)


class TwoSided(OneSided):
    is_one_sided = staticmethod(lambda: False)
    can_abort_transport = staticmethod(lambda: True)

    def send_multiple_tensors(self, tensors, place, communicator):
        if any(tensor.shape == (13,) for tensor in tensors):
            raise OSError("unlucky")
        save(tensors, communicator)

    def recv_multiple_tensors(self, obj_id, place, communicator, target_buffers=None):
        while not os.path.exists(communicator.path):
            time.sleep(0.002)
        try:
            return super().recv_multiple_tensors(obj_id, communicator, None)
        finally:
            os.unlink(communicator.path)

    def abort_transport(self, obj_id, communicator):
        events.append("aborted")
        save([], communicator)


CUSTOM = {"asking": Asking, "one_sided": OneSided, "two_sided": TwoSided}


def register():
    for name, cls in CUSTOM.items():
        cgraph.register_tensor_transport(name, ["cpu"], cls, torch.Tensor)
    cgraph.register_tensor_transport("arrays", ["cpu"], OneSided, np.ndarray)


def take_events():
    found, events[:] = events[:], []
    return found
