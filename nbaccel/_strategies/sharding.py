"""What the strategies that shard a model have in common."""

import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]

from nbaccel._engine.strategy import Context, Strategy
from nbaccel._runtime.communicator import TorchCommunicator
from nbaccel._strategies import travel


class Sharding(Strategy):
    name: str

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.porter = travel.Porter(self.communicator, self.name)

    def world(self) -> dist.ProcessGroup:
        """The default group, which these libraries need even when there is one rank."""
        if isinstance(self.communicator, TorchCommunicator):
            return self.communicator.world()
        if not dist.is_initialized():
            backend = dist.Backend.default_device_backend_map.get(self.device.type, "gloo")
            dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def clear(self) -> None:
        self.porter.clear()
