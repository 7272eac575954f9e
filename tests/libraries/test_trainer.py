"""`transformers.Trainer` with peft and TRL, against the same trainer in one process."""

import pytest

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module", autouse=True)
def setting(kernel):
    kernel.run("""
        import copy, pickle, accelerate
        from peft import LoraConfig, get_peft_model
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        base = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
        tokens = torch.randint(3, 50, (32, 8))
        rows = [{"input_ids": row, "labels": row} for row in tokens]

        def arguments(each=4, kind=TrainingArguments, **others):
            usual = dict(
                output_dir="out", per_device_train_batch_size=each, num_train_epochs=1,
                optim="sgd", learning_rate=0.5, use_cpu=True, save_strategy="no", logging_steps=2,
                eval_strategy="steps", report_to="none", ddp_find_unused_parameters=False,
            )
            return kind(**usual | others)

        def trained(args, model=None):
            model = copy.deepcopy(base) if model is None else model
            trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows[:16])
            trainer.train()
            return trainer

        def is_plain(model):
            added = {"forward", "generate", "_original_forward", "_is_accelerate_prepared"}
            pickle.dumps(model)
            return not any(added & vars(module).keys() for module in model.modules())

        alone = trained(arguments(8))
        assert distance(alone.model, base) > 1e-3
    """)


def test_a_trainer_made_in_the_ranks_trains_as_one_process(kernel):
    kernel.run("""
        class WithLoss(Net):
            def forward(self, x, labels):
                return {"loss": nn.functional.mse_loss(super().forward(x), labels)}

        def with_trainer():
            torch.manual_seed(1)
            arguments = TrainingArguments(
                "trainer", per_device_train_batch_size=24, num_train_epochs=3, optim="sgd",
                learning_rate=0.1, lr_scheduler_type="constant", max_grad_norm=0, use_cpu=True,
                report_to=[], save_strategy="no",
            )
            rows = [{"x": x, "labels": y} for x, y in data]
            trainer = Trainer(WithLoss(), arguments, train_dataset=rows)
            trainer.train()
            return trainer.model

        models = notebook_launcher(with_trainer, (), 2, results="all")
        expected, _, loader = build(48)
        for _ in range(3):
            epoch(expected, torch.optim.SGD(expected.parameters(), lr=0.1), loader)
    """)
    assert kernel.value("max(distance(model, expected) for model in models)") < 1e-5


def test_a_model_trained_in_mixed_precision_comes_back_plain(kernel):
    cell = kernel.run("""
        def in_bf16():
            lora = get_peft_model(copy.deepcopy(base), LoraConfig(task_type="CAUSAL_LM"))
            once = trained(arguments(fp16=True)).model
            twice = trained(arguments(bf16=True), once).model
            models = [twice, trained(arguments(bf16=True), lora).model]
            return [(m, type(m).forward(m.eval(), tokens).logits.detach()) for m in models]

        returned = notebook_launcher(in_bf16, num_processes=2)
        for model, logits in returned:
            assert is_plain(model) and model.generate(tokens, max_new_tokens=1).shape == (32, 9)
            torch.testing.assert_close(model(tokens).logits, logits)
    """)
    assert "placeholder" not in cell.text


def test_arguments_made_in_a_cell_are_set_up_again_and_the_logs_are_charted(kernel):
    cell = kernel.run("""
        args, state = arguments(), accelerate.PartialState()
        def with_the_cells():
            model = trained(args).model
            return model, args.world_size, args.should_save, state.process_index

        first, second = notebook_launcher(with_the_cells, num_processes=2, results="all")
        logged = {name: (s.tolist(), v.tolist()) for name, (s, v) in nbaccel.history().items()}
    """)
    assert kernel.value("first[1:], second[1:]") == ((2, True, 0), (2, False, 1))
    assert kernel.value("max(distance(each[0], alone.model) for each in (first, second))") < 1e-6
    expected, logged = kernel.value("alone.state.log_history, logged")
    for name in ("loss", "eval_loss", "learning_rate", "epoch"):
        points = [(row["step"], row[name]) for row in expected if name in row]
        assert logged[name][0] == [step for step, _ in points]
        assert logged[name][1] == pytest.approx([value for _, value in points], abs=1e-5)
    shown = "\n".join(display["text/plain"] for display in cell.displays)
    assert shown.count("4/4") == 1
    assert "eval_loss" in shown and "eval_runtime" not in shown and "eval_runtime" in logged


def test_cells_train_with_the_kernels_arguments_and_a_model_that_it_has_trained(kernel):
    kernel.run("""
        args = arguments(bf16=True)
        used = trained(arguments(8, bf16=True, learning_rate=0.0)).model
        args.bf16 = False
    """)
    kernel.run("%%distributed -n 2\ntuned = trained(args, used).model")
    kernel.run("%nbaccel pull tuned --all\n%nbaccel stop")
    assert kernel.value("max(distance(each, alone.model) for each in tuned)") < 1e-6


def test_a_trainer_that_is_brought_back_sees_all_of_the_data(kernel):
    cell = kernel.run("""
        def twice():
            trainer = trained(arguments(logging_steps=4))
            trainer.train()
            return trainer

        for trainer in notebook_launcher(twice, num_processes=2, results="all"):
            logits = torch.tensor(trainer.predict(rows).predictions)
            expected = trainer.model(tokens, labels=tokens)
            torch.testing.assert_close(logits, expected.logits)
            assert abs(trainer.evaluate(rows)["eval_loss"] - expected.loss) < 1e-5
    """)
    assert "placeholder" not in cell.text
    # Both runs logged at their last step alone, and the history is the second's.
    second = kernel.value("trainer.state.log_history[0]['loss']")
    assert kernel.value("nbaccel.history()['loss'].values.tolist()") == pytest.approx([second])


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        ("alone.train", "`train.__self__` (transformers.trainer.Trainer)"),
        ("lambda: alone.optimizer, ()", "`alone` (transformers.trainer.Trainer)"),
        ("id, (alone.accelerator,)", "`args[0]` (accelerate.accelerator.Accelerator)"),
        ("id, (alone.get_train_dataloader(),)", "(accelerate.data_loader.DataLoaderShard)"),
    ],
)
def test_what_has_settled_on_one_process_is_refused_by_name(kernel, sent, named):
    kernel.run("alone = trained(arguments(8))")
    cell = kernel.fail(f"notebook_launcher({sent}, num_processes=2)")
    assert cell.error["ename"] == "TransferError"
    assert f"{named} was set up for a single process" in cell.error["evalue"]


def test_arguments_worked_out_from_the_number_of_processes_are_refused(kernel):
    cell = kernel.fail("""
        from trl import GRPOConfig
        notebook_launcher(id, (GRPOConfig("out", use_cpu=True),), num_processes=2)
    """)
    assert "TransferError: A GRPOConfig that was made in the kernel" in cell.traceback


def test_fsdp_through_the_trainers_arguments_gives_back_a_whole_model(kernel):
    cell = kernel.run("""
        def sharded():
            args = arguments(fsdp=True, fsdp_config={"activation_checkpointing": True})
            # Accelerate shards only on what it takes for GPUs.
            args.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
            model = trained(args).model
            assert type(model.model.layers[0].mlp.up_proj.weight).__name__ == "DTensor"
            return model if rank() == 0 else None

        whole = notebook_launcher(sharded, num_processes=2)
        assert [type(m) for m in whole.modules()] == [type(m) for m in base.modules()]
        assert is_plain(whole) and distance(whole, alone.model) < 1e-6
        torch.testing.assert_close(whole(tokens).logits, alone.model(tokens).logits)
    """)
    assert "placeholder" not in cell.text


def test_trl_trains_with_a_config_from_a_cell(kernel):
    cell = kernel.run("""
        from datasets import Dataset
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast
        from trl import SFTConfig, SFTTrainer

        words = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, "1"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0")
        texts = Dataset.from_dict({"input_ids": tokens.tolist()})

        def tune(args):
            model = copy.deepcopy(base)
            SFTTrainer(model, args, train_dataset=texts, processing_class=tokenizer).train()
            return model

        expected = tune(arguments(8, SFTConfig, eval_strategy="no"))
        tuned = notebook_launcher(tune, (arguments(4, SFTConfig, eval_strategy="no"),), 2)
        assert distance(tuned, expected) < 0.05 * distance(base, expected)  # TRL trains in bf16.
        assert torch.equal(tuned(tokens).logits, LlamaForCausalLM.forward(tuned, tokens).logits)
        assert nbaccel.history()["mean_token_accuracy"].steps.tolist() == [2, 4]
    """)
    assert "placeholder" not in cell.text
