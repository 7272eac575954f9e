"""`pull` and `call` in a background run that another library trains."""

import pytest

pytestmark = pytest.mark.integration

LIBRARIES = {
    "trainer": """
        import nbaccel, torch
        from transformers import Trainer, TrainingArguments

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.w = torch.nn.Parameter(torch.zeros(1))

            def forward(self, x):
                return {"loss": (self.w * x).mean()}

        def train():
            model = Model()
            arguments = TrainingArguments("out", max_steps=10**6, save_strategy="no", use_cpu=True)
            trainer = Trainer(model, arguments, train_dataset=[{"x": torch.ones(1)}] * 64)
            trainer.train()

        count = lambda trainer: trainer.state.global_step
    """,
    "lightning": """
        import nbaccel, torch, lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.w = torch.nn.Parameter(torch.zeros(1))

            def training_step(self, x):
                return (self.w * x).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        def train():
            model = Model()
            trainer = lightning.Trainer(max_epochs=-1, logger=False, enable_checkpointing=False)
            trainer.fit(model, torch.utils.data.DataLoader(torch.ones(64, 1)))

        count = lambda trainer: trainer.global_step
    """,
}


@pytest.mark.parametrize("library", ["trainer", "lightning"])
def test_their_steps_count(kernel, library):
    kernel.run(LIBRARIES[library])
    kernel.run("""
        run = nbaccel.notebook_launcher(train, num_processes=2, background=True)
        first, second = run.pull("model"), run.pull("model")
        counts = run.call(lambda trainer: count(trainer), results="all")
        run.stop()
    """)
    assert kernel.value("type(first) is Model and not torch.equal(first.w, second.w)")
    assert kernel.value("len(set(counts)), run.status") == (1, "stopped")
