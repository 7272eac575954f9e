"""A mesh under the magic."""

import pytest

from tests.support import preamble

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("size", ["pp_size", "tp_size"])
def test_a_model_of_the_kernels_trains_over_cells_and_is_pulled_whole(kernel, size):
    kernel.run("%load_ext nbaccel\n%nbaccel stop\n%reset -f\n" + preamble.IMPORTS)
    kernel.run(f"""
        import copy
        def step(model, optimizer, backward):
            backward(model, torch.ones(4, 3), None, lambda y, _: y.square().mean())
            optimizer.step()
            optimizer.zero_grad()

        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
        whole = copy.deepcopy(model)
        config = nbaccel.ParallelismConfig({size}=2, tp_plan={{"0": "colwise", "2": "rowwise"}})
    """)
    train = """%%distributed -n 2
        accelerator = Accelerator(parallelism_config=config)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        step(model, optimizer, accelerator.forward_backward)
    """.replace("\n        ", "\n")
    assert kernel.run(train).text == kernel.run(train).text == ""
    bar = kernel.run("%%distributed\nfor _ in nbaccel.tqdm(range(3)): pass").displays[-1]
    assert "3/3 per rank" in bar["text/html"] and "in total" not in bar["text/html"]
    kernel.run("%nbaccel pull model")
    kernel.run("""
        optimizer = torch.optim.SGD(whole.parameters(), 0.1)
        for _ in range(2):
            step(whole, optimizer, lambda m, x, y, f: f(m(x), y).backward())
        torch.testing.assert_close(model.state_dict(), whole.state_dict())
    """)
