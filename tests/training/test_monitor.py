import functools
import signal

import jax
import numpy as np
import optax
import pytest
from fitting_helpers import Whitened, arrays, assert_same, model, natgrads

import dualgp as gp
from dualgp.training import TrainingInterrupted, monitor


def plain(function, family=None, **options):
    q = model(family) if family else model()
    return functools.partial(
        function, model=q, train_data=gp.Dataset(*arrays()), verbose=False, **options
    )


FITS = {
    "fit_natgrads": lambda: natgrads,
    "fit": lambda: plain(gp.fit, Whitened, batch_size=10),
    "fit_lbfgs": lambda: plain(gp.fit_lbfgs),
    "fit_ep": lambda: plain(gp.fit_ep),
}


@pytest.mark.parametrize("name", FITS)
def test_a_resumed_run_is_identical(name, tmp_path):
    fit = functools.partial(FITS[name](), check_every=4)
    path, seen = tmp_path / "run.npz", []
    assert len(fit(num_iters=7, checkpoint=path)[1]) == 7
    resumed = fit(num_iters=14, checkpoint=path, callback=lambda p: seen.append(p.iteration))
    assert seen == [8, 12, 14]
    assert_same(resumed, fit(num_iters=14))
    assert_same(resumed, fit(num_iters=14, checkpoint=path))


def test_another_runs_file_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "run.npz"
    natgrads(checkpoint=path)
    saved = path.read_bytes()
    others = [
        {"key": jax.random.key(1)},
        {"natgrad_lr": 0.2},
        {"batch_size": 11},
        {"train_data": gp.Dataset(*arrays(seed=1))},
        {"model": model(kernel=gp.kernels.RBF(lengthscale=2.0))},
        {"model": model(kernel=gp.kernels.Matern32())},
        {"optim": optax.adam(0.02)},
    ]
    for changes in others:
        with pytest.raises(ValueError, match="from a run with another"):
            natgrads(checkpoint=path, **changes)
    with pytest.raises(ValueError, match="at iteration 20, past num_iters=5"):
        natgrads(checkpoint=path, num_iters=5)
    assert path.read_bytes() == saved
    for content in (b"notes", saved[:-40]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged, or is not a dualgp checkpoint"):
            natgrads(checkpoint=path)
        assert path.read_bytes() == content


def test_a_bad_path_fails_before_training(tmp_path):
    with pytest.raises(FileNotFoundError):
        natgrads(checkpoint=tmp_path / "missing" / "run.npz", callback=pytest.fail, check_every=1)
    with pytest.raises(TypeError, match="checkpoint must be the path"):
        natgrads(checkpoint=True)


def test_a_callback_sees_the_run_and_only_true_stops_it():
    seen, answers = [], iter([None, "drawn", 1, np.ones(2, bool), np.True_])
    result = natgrads(check_every=3, callback=lambda p: seen.append(p) or next(answers))
    assert [progress.iteration for progress in seen] == [3, 6, 9, 12, 15]
    assert_same(result, natgrads(num_iters=15))
    assert_same((seen[1].model, seen[1].info.loss), natgrads(num_iters=6))


def test_early_stopping_returns_the_best_model_and_resumes(tmp_path):
    X, y = arrays(seed=1)
    seen = []
    options = {"validation_data": gp.Dataset(X, y + 0.5), "patience": 3, "check_every": 5}
    best, history = natgrads(num_iters=2000, callback=seen.append, **options)
    scores = [progress.validation_loss for progress in seen]
    assert len(history) == 5 * len(scores) < 2000
    assert np.argmin(scores) == len(scores) - 4
    assert_same(best, seen[-4].model)
    predictive = best.predict_y(X)
    mean, variance = np.ravel(predictive.mean), np.ravel(predictive.variance)
    expected = np.mean(np.log(2 * np.pi * variance) + (y + 0.5 - mean) ** 2 / variance) / 2
    assert min(scores) == pytest.approx(expected, rel=1e-12)

    options["checkpoint"] = tmp_path / "run.npz"
    natgrads(num_iters=len(history) - 7, **options)
    for _ in range(2):
        assert_same(natgrads(num_iters=2000, **options), (best, history))


def test_ctrl_c_stops_the_program_and_hands_over_the_model_so_far(tmp_path):
    def press(progress):
        if progress.iteration == 8:
            signal.default_int_handler(signal.SIGINT, None)

    options = {"checkpoint": tmp_path / "run.npz", "check_every": 4}
    with pytest.raises(KeyboardInterrupt, match="at iteration 8") as caught:
        natgrads(callback=press, **options)
    assert_same((caught.value.model, caught.value.history), natgrads(num_iters=8))
    assert_same(natgrads(**options), natgrads())


def test_a_check_that_ctrl_c_cut_short_is_made_on_resuming(tmp_path, monkeypatch):
    options = {"validation_data": gp.Dataset(*arrays(seed=1)), "check_every": 8}
    options["checkpoint"], seen = tmp_path / "run.npz", []
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        patch.setattr(monitor, "_validation_loss", lambda *_: signal.default_int_handler(2, None))
        natgrads(**options)
    natgrads(callback=lambda progress: seen.append(progress.iteration), **options)
    assert seen == [8, 16, 20]


def test_the_progress_bar_in_a_terminal(capsys):
    natgrads()
    assert capsys.readouterr() == ("", "")
    _, history = natgrads(verbose=True)
    shown = capsys.readouterr().err
    assert "20/20" in shown
    assert f"loss={np.asarray(history)[-1]:.6g}" in shown


def test_the_progress_bar_in_a_notebook(monkeypatch):
    pytest.importorskip("ipywidgets")
    import tqdm.auto
    import tqdm.notebook

    bars = []

    def notebook_bar(**options):
        bars.append(tqdm.notebook.tqdm(**options))
        return bars[-1]

    monkeypatch.setattr(tqdm.auto, "tqdm", notebook_bar)
    natgrads(verbose=True, check_every=5, callback=lambda progress: progress.iteration == 10)
    _, bar, _ = bars[0].container.children
    assert (bar.value, bar.bar_style) == (10, "success")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"check_every": 0}, "check_every must be an integer"),
        ({"patience": 0.5, "validation_data": gp.Dataset([0], [0])}, "patience must be an integer"),
        ({"patience": 3}, "but there is none"),
        ({"verbos": 0}, "verbos"),
        ({"callback": [print]}, "callback must be a function"),
        ({"validation_data": arrays()}, r"validation_data must be a dualgp\.Dataset"),
        ({"num_iters": -1}, "num_iters must be an integer"),
        ({"batch_size": 0}, "batch_size must be an integer"),
        ({"key": 0}, "key must be a JAX key"),
        ({"n_total": 500}, "n_total is for a stream"),
        ({"epochs": 3}, "epochs"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        natgrads(**options)
