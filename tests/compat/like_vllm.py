"""A program for Ray alone, shaped like vLLM's executor: two stages of two shards.

python like_vllm.py DEVICE
"""

import builtins
import os
import sys
import time
import uuid
from dataclasses import dataclass
from multiprocessing.connection import Client, Listener

import ray
import torch
from ray.experimental.channel.accelerator_context import register_accelerator_context
from ray.experimental.channel.communicator import Communicator

STAGES = SHARDS = 2


@dataclass
class Batch:
    step: int
    broken_rank: int | None = None


class PipelineCommunicator(Communicator):
    """Uses the group that its worker already has, and so knows only its own pipeline."""

    def __init__(self, world_size, comm_id, rank, actor_handles, cuda_stream, use_streams=False):
        if use_streams:
            raise NotImplementedError("use_communication_streams is not supported")
        self.worker, self.actors = builtins.this_worker, actor_handles
        own = ray.get_runtime_context().get_actor_id()
        self.worker.pipeline.send(own)
        self.ranks = {own: self.worker.stage, self.worker.pipeline.recv(): 1 - self.worker.stage}

    def get_rank(self, actor):
        return self.ranks[actor._actor_id.hex()]

    def send(self, buf, peer_rank):
        assert peer_rank == 1
        self.worker.pipeline.send(buf.tolist())

    def recv(self, shape, dtype, peer_rank, allocator):
        assert peer_rank == 0
        self.worker.received += 1
        return torch.tensor(self.worker.pipeline.recv(), dtype=dtype).to(self.worker.device)

    def get_actor_handles(self):
        return self.actors

    def get_self_rank(self):
        return self.worker.stage

    def get_transport_name(self):
        return "accelerator"

    def _nothing(self, *args):
        pass

    initialize = destroy = _nothing
    generate_communicator_id = classmethod(_nothing)
    allgather = allreduce = reducescatter = send_stream = recv_stream = None


class Worker:
    def __init__(self, rank, device, job):
        self.rank, self.device, self.received = rank, device, 0
        self.stage, self.shard = divmod(rank, SHARDS)
        self.weight = torch.full((2, 3), self.shard + 2.0, device=device)
        self.address = f"\0{job}-{self.shard}"
        self.listener = Listener(self.address) if self.stage == 0 else None
        builtins.this_worker = self

    def join_pipeline(self):
        self.pipeline = self.listener.accept() if self.listener else Client(self.address)

    def count_received(self):
        return self.received

    def execute_model_ray(self, given):
        batch, tensors = given
        if batch.broken_rank == self.rank:
            time.sleep(0.2)  # by when the first output is ready
            raise FloatingPointError(f"rank {self.rank} overflowed")
        if self.stage == 0:
            return batch, {"hidden": self.weight * batch.step}
        return (tensors["hidden"] * self.weight).sum().item()


class Executor:
    def __init__(self, device):
        remote, job = ray.remote(num_cpus=0, num_gpus=1)(Worker), uuid.uuid4().hex
        self.workers = [remote.remote(rank, device, job) for rank in range(STAGES * SHARDS)]
        self.call("count_received")
        self.call("join_pipeline")

        os.environ.setdefault("RAY_CGRAPH_get_timeout", "300")
        from ray.dag import InputNode, MultiOutputNode

        with InputNode() as batch:
            outputs = [batch] * SHARDS
            for stage in range(STAGES):
                shards = zip(self.workers[stage * SHARDS :], outputs, strict=False)
                outputs = [worker.execute_model_ray.bind(given) for worker, given in shards]
                if stage < STAGES - 1:
                    outputs = [each.with_tensor_transport(transport="auto") for each in outputs]
            dag = MultiOutputNode(outputs)
        register_accelerator_context("cuda", PipelineCommunicator)
        self.graph = dag.experimental_compile(
            enable_asyncio=False, _overlap_gpu_communication=False
        )

    def call(self, method):
        return ray.get([getattr(worker, method).remote() for worker in self.workers])

    def execute(self, batch):
        return self.graph.execute((batch, None))[0]

    def __del__(self):
        self.graph.teardown()
        for worker in self.workers:
            ray.kill(worker)


if __name__ == "__main__":
    executor, in_flight, results = Executor(sys.argv[1]), [], []
    print("graph:", type(executor.graph).__name__)
    for step in range(6):
        in_flight.append(executor.execute(Batch(step)))
        executor.call("count_received")
        if len(in_flight) == STAGES:
            results.append(in_flight.pop(0).get())
    print("results:", [*results, ray.get(in_flight.pop())])
    try:
        executor.execute(Batch(6, broken_rank=3)).get()
    except FloatingPointError as error:
        print("error:", error.cause)
    print("next:", executor.execute(Batch(7)).get())
    print("received:", executor.call("count_received"))
    del executor
