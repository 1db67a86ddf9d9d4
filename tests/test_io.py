import dataclasses
import functools
import inspect
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from data.write_saved_models import build, predictions

import dualgp as gp
from dualgp.io.archive import read_archive, write_archive

pytestmark = pytest.mark.optimised  # As the process that it is compared with is.

DATA = Path(__file__).parent / "data"
KIND = "dualgp model"


class RBF(gp.kernels.AbstractKernel):
    """A user's class, with the name of a built-in one."""

    shape: Any

    def __call__(self, x1, x2):
        return self.shape(jnp.sum((x1 - x2) ** 2))


class Pair(NamedTuple):
    first: Any
    second: Any


def bump(squared):
    return jnp.exp(-squared)


def scaled_by(factor):
    def scale(x):
        return factor * x

    return scale


@pytest.fixture(scope="module")
def saved():
    return build()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.dualgp"


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(gp.io.models, "_registered", {})


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        if eqx.is_array(a):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        else:
            assert a == b


def rewrite(path, old, new, version=1):
    header, arrays = read_archive(path, KIND, gp.io.models._VERSION)
    text = json.dumps({key: header[key] for key in ("needs", "tree")})
    assert old in text
    write_archive(path, KIND, version, json.loads(text.replace(old, new)), arrays)


def test_every_class_comes_back_bit_for_bit(saved, path):
    for tree in (saved, eqx.filter_jit(paramax.unwrap)(saved), paramax.non_trainable(saved)):
        gp.save(path, tree)
        assert_identical(gp.load(path), tree)
    assert list(path.parent.iterdir()) == [path]


def test_every_public_class_is_in_a_committed_file():
    table = gp.io.models._built_in(False)
    covered = {
        table[name]
        for file in DATA.glob("*.dualgp")
        for name in read_archive(file, KIND, gp.io.models._VERSION)[0]["needs"]
    }
    modules = gp.kernels, gp.likelihoods, gp.mean_functions, gp.priors, gp.variational_families
    modules += gp.parameters, gp.gps, gp.row_posteriors
    missing = {
        name
        for module in modules
        for name, item in inspect.getmembers(module, inspect.isclass)
        if item.__module__.startswith(module.__name__)
        if not name.startswith(("_", "Abstract", "Supports"))
        if item not in covered and not name.startswith("Hold")  # A transport is not a field.
    }
    assert missing <= {"GramMatrix", "RandomFeatures", "Predictive", "Default"}  # None is a part.


@pytest.mark.parametrize("file", sorted(DATA.glob("*.dualgp")), ids=lambda file: file.name)
def test_files_from_earlier_releases_predict_the_same(file):
    expected = json.loads(file.with_suffix(".json").read_text())
    np.testing.assert_allclose(eqx.filter_jit(predictions)(gp.load(file)), expected, rtol=1e-9)


def test_a_new_process_needs_only_the_path_and_x64(saved, path):
    q = saved["models"][0]
    gp.save(path, q)
    script = """
import sys, jax, dualgp as gp
assert not {"matplotlib", "sklearn", "dualgp.reference"} & set(sys.modules)
assert callable(gp.reference.ep_logit)
try:
    gp.load(sys.argv[1])
except RuntimeError as error:
    print(error)
jax.config.update("jax_enable_x64", True)
print([part.tolist() for part in gp.load(sys.argv[1]).marginals([[0.3, -1.2]])])
"""
    environment = {**os.environ, "JAX_ENABLE_X64": "0"}
    output = subprocess.check_output([sys.executable, "-c", script, path], env=environment)
    error, found = output.decode().splitlines()
    assert "jax_enable_x64" in error
    assert json.loads(found) == [part.tolist() for part in q.marginals([[0.3, -1.2]])]


def test_networks_and_wrappers(path):
    nn, key = eqx.nn, jax.random.key(0)

    def construct():
        return [
            nn.MLP(2, "scalar", 2, 1, key=key),
            nn.Sequential([nn.Conv1d(1, 1, 2, key=key), nn.MaxPool1d(2), nn.Lambda(jnp.ravel)]),
            nn.Linear(2, 2, dtype=jnp.float32, key=key),
            nn.MultiheadAttention(1, 2, key=key),
            nn.GRUCell(2, 2, key=key),
            [nn.AvgPool2d(2), nn.AdaptiveMaxPool1d(2), nn.LayerNorm(2), nn.PReLU(), nn.Dropout()],
            [nn.RotaryPositionalEmbedding(2), nn.Lambda(jax.nn.swish), nn.Lambda(jax.nn.gelu)],
            paramax.WeightNormalization(jnp.ones((2, 2))),
        ]

    rng = np.random.default_rng(0)
    layers = jax.tree.map(
        lambda leaf: (
            jax.device_put(rng.normal(size=leaf.shape).astype(leaf.dtype))
            if isinstance(leaf, jax.ShapeDtypeStruct)
            else leaf
        ),
        eqx.filter_eval_shape(construct),
    )
    gp.save(path, layers)
    assert_identical(gp.load(path), layers)


def test_plain_values(path):
    values = {"labels": np.array(["é", "$b"]), "n": np.int32(3), "": [None, True, -np.inf, 2**70]}
    values |= {"array": {1: ("named", 0.1)}, "empty": np.zeros((0, 2))}
    key, leaky = jax.random.key(3), functools.partial(jax.nn.leaky_relu, negative_slope=0.25)
    gp.save(path, (values, key, leaky))
    found, found_key, found_leaky = gp.load(path)
    assert_identical(found, values)
    assert found_key == key
    assert found_leaky(-4.0) == -1.0


def test_users_classes_are_passed_in_or_registered(path):
    model = Pair(RBF(bump), gp.kernels.RBF())
    gp.save(path, model)
    with pytest.raises(ValueError, match=r"your own \['Pair', 'RBF', 'bump'\].*classes="):
        gp.load(path)
    assert_identical(gp.load(path, classes=[Pair, RBF, bump]), model)
    for item in (Pair, RBF, bump):
        assert gp.io.register(item) is item
    assert_identical(gp.load(path), model)
    with pytest.raises(ValueError, match=r"RBF was saved with the fields .*'shape'"):
        gp.load(path, classes={"RBF": Pair})


def test_a_closure_can_be_saved_under_a_name(path):
    double = scaled_by(2.0)
    gp.save(path, eqx.nn.Lambda(double), classes={"double": double})
    assert gp.load(path, classes={"double": double}).fn is double
    with pytest.raises(ValueError, match="name of its own"):
        gp.io.register(lambda x: x)


@dataclasses.dataclass
class Undeclared:
    def __post_init__(self):
        self.hidden = 1


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (lambda x: x, "function with no name"),
        (scaled_by(2.0), "not an array"),
        (object(), "not an array"),
        (np.array([[None]]), "object"),
        (np.zeros(2, jnp.bfloat16), "bfloat16"),
        (Undeclared(), "not a declared field"),
        (gp.kernels.GramMatrix, "not an array|does not cover"),
        (dataclasses.make_dataclass("RBF", [])(), "two different things named RBF"),
    ],
)
def test_what_cannot_be_saved_is_named_and_spares_the_old_file(part, message, path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=rf"Cannot save q\[0\]\.shape.*({message})"):
        gp.save(path, [RBF(part)])
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_misuse_is_explained(path):
    kernel = gp.kernels.RBF()
    with pytest.raises(TypeError, match=r"q\.lengthscale\.raw: it is traced"):
        jax.jit(lambda kernel: gp.save(path, kernel))(kernel)
    with pytest.raises(TypeError, match=r"save\(path, model\)"):
        gp.save(kernel, path)
    with pytest.raises(FileNotFoundError, match="create the folder"):
        gp.save(path / "model", kernel)
    with pytest.raises(FileExistsError, match="folder"):
        gp.save(path.parent, kernel)


def test_a_failed_write_spares_the_old_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        gp.save(path, gp.kernels.RBF())
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_damage_is_reported_or_harmless(path):
    model = gp.parameters.Real(np.arange(900.0))
    gp.save(path, model)
    whole = path.read_bytes()
    for broken in [whole.replace(b"(900,)", b"(100,)"), *(whole[:n] for n in range(0, 7000, 500))]:
        path.write_bytes(broken)
        with pytest.raises(ValueError, match="damaged"):
            gp.load(path)
    rng = np.random.default_rng(0)
    for index in [*range(0, 700, 3), *range(-200, 0)]:
        broken = bytearray(whole)
        broken[index] ^= int(rng.integers(1, 256))
        path.write_bytes(broken)
        try:
            assert_identical(gp.load(path), model)
        except ValueError as error:
            assert "damaged" in str(error)


@pytest.mark.parametrize(
    ("old", "new", "version", "message"),
    [
        ("RBF", "RBF", 3, "format version 3.*upgrade"),
        ("kernels.RBF", "colorsys.rgb_to_hsv", 1, "does not know"),
        ('"class": "kernels.RBF"', '"class": "colorsys.rgb_to_hsv"', 1, "damaged"),
        ('"lengthscale"', '"__class__"', 1, "saved with the fields"),
        ('"array"', '"pickle"', 1, "damaged"),
    ],
)
def test_a_header_is_only_ever_looked_up(old, new, version, message, path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    gp.save(path, gp.kernels.RBF())
    rewrite(path, old, new, version)
    with pytest.raises(ValueError, match=message):
        gp.load(path)
    assert "colorsys" not in sys.modules


def npy(array, shape=None):
    header = {**np.lib.format.header_data_from_array_1_0(array), "shape": shape or array.shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue() + array.tobytes()


@pytest.mark.parametrize(
    ("entry", "compression", "message"),
    [
        (npy(np.zeros(3), (10**6, 10**6)), zipfile.ZIP_STORED, "claims 1,000,000,000,000 entries"),
        (npy(np.zeros(125_000)), zipfile.ZIP_DEFLATED, r"would inflate to 1,00\d,\d+ bytes"),
    ],
    ids=["shape", "compressed"],
)
def test_a_file_is_never_read_into_more_memory_than_its_size(entry, compression, message, path):
    gp.save(path, gp.kernels.RBF())
    with zipfile.ZipFile(path, "a", compression) as archive:
        archive.writestr("9.npy", entry)
    with pytest.raises(ValueError, match=message):
        gp.load(path)


def test_an_option_that_old_numpy_stored_as_an_array_is_dropped(path):
    write_archive(path, KIND, 1, {}, {"0": np.array([np.inf])})
    with np.load(path) as archive:
        assert archive.files == ["header", "0"]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("allow_pickle.npy", npy(np.array(False)))
    assert read_archive(path, KIND, gp.io.models._VERSION)[1] == {"0": np.inf}


def test_nan_in_any_parameter_of_a_file_is_refused(saved, path):
    gp.save(path, saved["models"])
    header, arrays = read_archive(path, KIND, gp.io.models._VERSION)
    for name in [name for name, array in arrays.items() if array.dtype.kind == "f"]:
        write_archive(
            path, KIND, header["version"], header, {**arrays, name: arrays[name] * np.nan}
        )
        with pytest.raises(ValueError, match=r"Cannot load .* q\[\d\]\.\w+.* is NaN"):
            gp.load(path)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("form", [lambda k: k, paramax.unwrap, paramax.non_trainable])
def test_a_broken_parameter_is_named_and_spares_the_old_file(value, form, path):
    kernel = eqx.tree_at(lambda k: k.variance.raw, gp.kernels.RBF(), jnp.array(value))
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=r"q\['best'\]\.first\.variance.* is NaN or infinite"):
        gp.save(path, {"best": Pair(form(kernel), None)})
    assert path.read_bytes() == b"old"


def test_users_own_gaps_and_limits_are_kept(path):
    gaps = np.array([np.nan, np.inf])
    zero = paramax.Parameterize(jnp.exp, jnp.array(-np.inf))
    kernel = RBF(paramax.NonTrainable(gaps)) + RBF(eqx.Partial(bump, gaps)) + RBF(zero)
    contents = {"y": gaps, "split": Pair(gaps, [gaps]), "kernel": kernel}
    gp.save(path, contents)
    assert_identical(gp.load(path, classes=[Pair, RBF, bump]), contents)


def test_other_archives_are_refused(path):
    for kind, message in [("dualgp checkpoint", "holds no model"), ("table", "is a table file")]:
        write_archive(path, kind, 1, {}, {})
        with pytest.raises(ValueError, match=message):
            gp.load(path)
    with path.open("wb") as file:
        np.savez(file, header=np.array([{}]))
    with pytest.raises(ValueError, match="not a dualgp model file"):
        gp.load(path)
