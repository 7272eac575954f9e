"""A trial that is sent to the ranks, against the same study in one process."""

import pytest

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module", autouse=True)
def setting(kernel):
    kernel.run("""
        import optuna
        optuna.logging.set_verbosity(optuna.logging.ERROR)

        def new_study():
            pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
            return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    """)


def test_a_study_on_ranks_is_the_study_of_one_process(kernel):
    kernel.run("""
        def objective(trial):
            me = int(os.environ.get("RANK", 0))
            x = trial.suggest_float("x", 0, 1) + trial.suggest_categorical("shift", [0, 1])
            trial.set_user_attr("seen", (trial.number, sorted(trial.params)))
            if trial.number == 4:
                trial.study.stop()
            for step in range(3):
                trial.report(torch.tensor(x + 100 * me, dtype=torch.float64), step)
                if trial.should_prune():
                    return x, step
            return x, None

        def search(run):
            def value(trial):
                first, *others = run(trial)
                assert all(other == first for other in others)
                if first[1] is not None:
                    raise optuna.TrialPruned
                return first[0]

            (study := new_study()).optimize(value, n_trials=9)
            facts = ("params", "value", "intermediate_values", "user_attrs")
            return [(t.state.name, *(getattr(t, name) for name in facts)) for t in study.trials]

        on_ranks = search(lambda t: notebook_launcher(objective, (t,), 2, results="all"))
        in_kernel = search(lambda t: [objective(t)])
    """)
    on_ranks, in_kernel = kernel.value("on_ranks, in_kernel")
    assert on_ranks == in_kernel and len(in_kernel) == 5
    assert {state for state, *_ in in_kernel} == {"COMPLETE", "PRUNED"}


def test_its_errors_reach_the_rank_and_it_comes_home_as_itself(kernel):
    kernel.run("""
        trial = new_study().ask()
        def mistaken():
            import pytest
            with pytest.raises(ValueError, match="low <= high"):
                trial.suggest_float("x", 1, 0)
            if rank() == 0:
                assert not trial.should_prune()  # which waits for nobody
            return trial, isinstance(trial, optuna.Trial)

        assert notebook_launcher(mistaken, num_processes=2) == (trial, True)
    """)
    cell = kernel.fail("notebook_launcher(lambda: rank() and trial.should_prune(), (), 2)")
    assert cell.error["ename"] == "DeadlockError"


def test_a_trial_that_a_rank_prunes_is_pruned(kernel):
    kernel.run("""
        def prune(trial):
            trial.report(trial.suggest_int("n", 7, 7), 0)
            raise optuna.TrialPruned

        (study := new_study()).optimize(lambda trial: notebook_launcher(prune, (trial,)), 1)
    """)
    assert kernel.value("study.trials[0].state.name, study.trials[0].value") == ("PRUNED", 7)


def test_cells_share_a_trial_that_was_asked_for(kernel):
    kernel.run("study = new_study()\ntrial = study.ask()\n%nbaccel start -n 2")
    for _ in range(2):
        drawn = kernel.on_ranks("trial.suggest_float('lr', 0, 1)")
        assert drawn == [kernel.value("study.trials[0].params['lr']")] * 2
    kernel.run("%nbaccel stop")


def test_a_study_in_the_ranks_can_be_read_and_new_trials_there_get_a_note(kernel):
    kernel.run("""
        def search():
            study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 1)
        study = new_study()
        search()
    """)
    read = kernel.run("assert notebook_launcher(lambda: study.best_params) == study.best_params")
    assert read.text == ""
    assert kernel.run("notebook_launcher(search, (), 2)").text.count("its own copy") == 1
    kernel.run("study = optuna.create_study(storage='sqlite:///shared.db')")
    assert "its own copy" not in kernel.run("notebook_launcher(search, (), 2)").text
    assert kernel.value("len(study.trials)") == 2
