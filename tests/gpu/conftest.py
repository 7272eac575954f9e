"""These tests run on real GPUs and on the simulator, whose kernels only fill and copy."""

import pytest

from tests.support import preamble
from tests.support.kernel import Kernel

FIRST_CELL = "%load_ext nbaccel\n" + preamble.IMPORTS
FIRST_CELL += """
def full(value, size=1):
    return torch.full((size,), float(value), device=Accelerator().device)

def compute(seconds):
    "Keeps the GPU busy for about that long, and returns at once."
    torch.cuda._sleep(int(seconds * (1e9 if "GPU_SIM_DEVICES" in os.environ else 1.8e9)))

class Constant(torch.autograd.Function):
    "Its weight's gradient is `value`."
    @staticmethod
    def forward(context, weight, value):
        context.value = value
        return full(0).squeeze()

    @staticmethod
    def backward(context, _):
        return full(context.value, 4), None

class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, step):
        return Constant.apply(self.weight, step)

class Follow(torch.optim.Optimizer):
    "Sets the weights to their gradients, and keeps a copy as its state."
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.data.copy_(weight.grad)
            self.state[weight]["last"] = weight.grad.clone()

def summing(group, bucket):
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])

def prepared(accelerator):
    "After step n, every weight is n times the number of ranks."
    model = Counter()
    model, optimizer = accelerator.prepare(model, Follow(model.parameters(), {}))
    model.register_comm_hook(dist.group.WORLD, summing)
    return model, optimizer

def train(accelerator, model, optimizer, steps, before_step=lambda step: None):
    for step in steps:
        loss = model(step)
        accelerator.backward(loss)
        before_step(step)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

def reached(model, optimizer):
    "The steps that the weights and the optimizer's state are of."
    values = [*model.weight.tolist(), *optimizer.state[model.weight]["last"].tolist()]
    return {value / int(os.environ["WORLD_SIZE"]) for value in values}
"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel.run(FIRST_CELL)
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    yield shared_kernel
    shared_kernel.run("%nbaccel stop")


def assert_quiet(*cells):
    """No C++ trace was shown."""
    for cell in cells:
        assert "frame #" not in cell.text and "Exception raised from" not in cell.text, cell.text
