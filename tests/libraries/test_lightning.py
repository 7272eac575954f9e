"""Lightning in the ranks, against plain PyTorch in one process."""

import pytest

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module", autouse=True)
def setting(kernel):
    kernel.run("""
        import csv, lightning as L
        from lightning.pytorch.loggers import CSVLogger
        from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

        class Lit(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.optimizer, _ = build(1)

            def training_step(self, batch, _):
                self.log("loss", loss := nn.functional.mse_loss(self.net(batch[0]), batch[1]))
                return loss

            def validation_step(self, batch, _):
                loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
                self.log("val_loss", loss, sync_dist=True)

            def configure_optimizers(self):
                return self.optimizer

        QUIET = dict(enable_progress_bar=False, enable_model_summary=False, logger=False)

        def fit(kind=Lit, **given):
            options = QUIET | dict(max_epochs=2, enable_checkpointing=False, log_every_n_steps=2)
            loader = DataLoader(data, 6, sampler=torch.utils.data.SequentialSampler(data))
            trainer = L.Trainer(**options | given)
            trainer.fit(model := kind(), loader, DataLoader(data, 6))
            return model.net

        def on_whole_batches(**given):
            # Lightning would shuffle, which with one batch an epoch changes nothing.
            trainer = L.Trainer(max_epochs=3, enable_checkpointing=False, **QUIET, **given)
            trainer.fit(model := Lit(), DataLoader(data, 24))
            return model.net
    """)


def test_its_defaults_and_its_notebook_strategies_train_one_model(kernel):
    cell = kernel.run("""
        def every_way():
            names = ("auto", "ddp_notebook", "ddp_spawn_find_unused_parameters_true", DDPStrategy())
            models = [on_whole_batches(strategy=name) for name in names]
            models.append(on_whole_batches(strategy="ddp_notebook", devices=2, accelerator="cpu"))

            fabric = L.Fabric(strategy="ddp_notebook")
            fabric.launch()
            model, optimizer, loader = build(24)
            prepared = (*fabric.setup(model, optimizer), fabric.setup_dataloaders(loader))
            for step in range(3):
                epoch(*prepared, fabric.backward)
                fabric.log("rank", fabric.global_rank, step)
            assert Accelerator().num_processes == 2
            return [*models, model]

        by_rank = notebook_launcher(every_way, num_processes=2, results="all")
        distances = [distance(m, in_one_process(48, 3)) for models in by_rank for m in models]
    """)
    assert kernel.value("len(distances), max(distances) < 1e-6") == (12, True)
    assert kernel.value("nbaccel.history()['rank'].values.tolist()") == [0.5] * 3
    assert "own copy" not in cell.text


def test_what_its_loggers_get_is_charted_with_or_without_one(kernel):
    kernel.run("""
        notebook_launcher(lambda: fit(logger=CSVLogger("csv", "", "")), num_processes=2)
        written = list(csv.DictReader(open("csv/metrics.csv")))
        notebook_launcher(fit, num_processes=2)
        for name, count in (("loss", 4), ("val_loss", 2)):
            expected = [(int(row["step"]), float(row[name])) for row in written if row[name]]
            assert list(zip(*nbaccel.history(rank=0)[name])) == expected and len(expected) == count
    """)


def test_separate_copies_get_a_note_unless_they_are_asked_for(kernel):
    assert "own copy" in kernel.run("notebook_launcher(lambda: fit(devices=1), (), 2)").text
    asked = "notebook_launcher(lambda: fit(strategy=SingleDeviceStrategy('cpu')), (), 2)"
    assert "own copy" not in kernel.run(asked).text


def test_what_cannot_join_the_ranks_says_what_to_write(kernel):
    kernel.run("""
        def refusals():
            import pytest
            with pytest.raises(nbaccel.ConfigError, match="devices=3, but 2 ranks"):
                L.Trainer(devices=3)
            with pytest.raises(nbaccel.ConfigError, match="Leave its `start_method` out"):
                L.Trainer(strategy=DDPStrategy(start_method="fork"))
        notebook_launcher(refusals, num_processes=2)

        datamodule = L.LightningDataModule()
        datamodule.trainer = in_a_cell = L.Trainer(**QUIET)
        assert notebook_launcher(lambda: datamodule.trainer is None, num_processes=2)
    """)
    error = kernel.fail("notebook_launcher(lambda: in_a_cell.fit(Lit()), num_processes=2)").error
    assert error["ename"] == "TransferError" and error["evalue"].startswith("`in_a_cell` (light")


def test_a_fit_in_a_cell_can_be_interrupted_twice(kernel):
    """Lightning ignores the signal while it shuts down, and then exits."""
    kernel.run("""
        class Endless(Lit):
            def on_train_batch_start(self, *_):
                print("training", flush=True)
                time.sleep(1000)
        %nbaccel start -n 2
    """)
    for _ in range(2):
        cell = kernel.start("%%distributed\nfit(Endless)")
        kernel.follow(cell, until=lambda cell: "training" in cell.text)
        kernel.interrupt()
        assert kernel.follow(cell).error["ename"] == "KeyboardInterrupt"
    assert kernel.on_ranks("distance(on_whole_batches(), in_one_process(48, 3)) < 1e-6") == [1, 1]
    kernel.run("%nbaccel stop")
