"""Save a model to one self-describing file, and load it from the path alone.

The file's header is the model as a JSON tree. A name in it is only ever looked up in a table, so
a file cannot make anything be imported, and objects are filled in without calling a constructor.
"""

import dataclasses
import functools
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

import equinox as eqx
import jax
import numpy as np
import paramax

from dualgp._numerics.arrays import is_traced, require_x64
from dualgp.gps import Prior
from dualgp.io.archive import CHECKPOINT, FilePath, Refusal, blaming, read_archive, write_archive
from dualgp.io.estimators import AbstractSaved
from dualgp.parameters import AbstractParameter
from dualgp.variational_families import AbstractVariationalFamily

_KIND, _VERSION = "dualgp model", 2
_USER = "user."
_NEW_IN_FORMAT_2 = (
    (AbstractVariationalFamily, "input_names"),
    (AbstractParameter, "unset"),
    (Prior, "follows_noise"),
)

# These names, and the fields of these classes, are the file format: add to them, never rename.
_PUBLIC_NAMES = {
    "dualgp.gps": "Prior JointModel",
    "dualgp.variational_families": "DualVariationalGaussian VariationalGaussian "
    "WhitenedVariationalGaussian",
    "dualgp.row_posteriors": "ExactPosterior NeighbourPosterior",
    "dualgp.kernels": "RBF Matern12 Matern32 Matern52 RationalQuadratic Periodic Linear Polynomial "
    "Constant White Sum Product Deep Categorical Coregional OnSphere",
    "dualgp.likelihoods.gaussian": "StackedGaussian",
    "dualgp.outputs.model": "CorrelatedOutputs Stacking",
    "dualgp.outputs.stacking": "OutputMeans",
    "dualgp.likelihoods": "Gaussian HeteroscedasticGaussian Bernoulli Binomial Poisson "
    "NegativeBinomial StudentT Gamma Beta Ordinal Softmax",
    "dualgp.mean_functions": "Zero Constant Linear",
    "dualgp.parameters": "Real PositiveReal SigmoidBounded LowerTriangular",
    "dualgp.priors": "Normal LogNormal HalfNormal Gamma Pooled",
    "paramax": "NonTrainable Parameterize RealToIncreasingOnInterval WeightNormalization",
    "equinox": "Partial",
    "equinox.nn": "MLP Linear Identity Lambda Sequential PReLU Dropout LayerNorm RMSNorm GroupNorm "
    "Embedding RotaryPositionalEmbedding MultiheadAttention GRUCell LSTMCell Conv Conv1d Conv2d "
    "Conv3d ConvTranspose ConvTranspose1d ConvTranspose2d ConvTranspose3d Pool AvgPool1d AvgPool2d "
    "AvgPool3d MaxPool1d MaxPool2d MaxPool3d AdaptivePool AdaptiveAvgPool1d AdaptiveAvgPool2d "
    "AdaptiveAvgPool3d AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d",
    "jax.nn": "celu elu gelu glu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid "
    "log_softmax mish relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus "
    "sparse_sigmoid squareplus standardize tanh",
    "jax.numpy": "abs arcsinh arctan cos cumsum exp expm1 float16 float32 float64 log log1p max "
    "mean ravel reshape sin sqrt square sum tril",
    "jax.lax": "add max",
}
# These need scikit-learn, so they are imported only for a file that names one.
_ESTIMATORS = "dualgp.estimators"
_ESTIMATOR_NAMES = {
    _ESTIMATORS: "GPRegressor GPClassifier",
    f"{_ESTIMATORS}.encoding": "Column Encoding",
    f"{_ESTIMATORS}.error_bars": "ErrorBars EachOutput",
    f"{_ESTIMATORS}.rows": "Rows",
    f"{_ESTIMATORS}.table": "Scaling",
}

_registered: dict[str, object] = {}

type Classes = Mapping[str, object] | Iterable[Callable] | Callable


def save(path: FilePath, model: object, *, classes: Classes = ()) -> None:
    """Write `model` to `path`, which keeps its old contents if anything goes wrong.

    Args:
        path: The file. No suffix is added.
        model: A fitted model or any part of one, an estimator, or a dict, list or tuple of these
            and arrays.
        classes: As for `load`. It is needed only for things that have no name of their own.

    Raises:
        TypeError: A part cannot be saved.
        ValueError: A parameter is NaN or infinite. Arrays beside the model may be.

    Example:
        >>> import pathlib, tempfile
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> path = pathlib.Path(tempfile.mkdtemp()) / "kernel.dualgp"
        >>> gp.save(path, {"kernel": gp.kernels.RBF(0.5), "columns": ["dose"]})
        >>> gp.load(path)["columns"]
        ['dose']
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a file name, but got {type(path).__name__}. Call save(path, model)."
        )
    write_archive(path, _KIND, _VERSION, *encode(model, classes))


def encode(model: object, classes: Classes = ()) -> tuple[dict, dict]:
    """The header and the arrays that stand for `model`."""
    encoder = _Encoder(_table(classes, _ESTIMATORS in sys.modules))
    tree = encoder.encode(model, "q")
    return {"version": _VERSION, "needs": encoder.needs, "tree": tree}, encoder.arrays


def load(path: FilePath, *, classes: Classes = ()) -> Any:
    """Read what `save` wrote, or the model so far from a training run's checkpoint.

    Args:
        path: The file.
        classes: Your own classes and functions that the model uses, unless they are registered:
            a list, or a dict from the names that they were saved under.

    Raises:
        ValueError: The file is damaged, is from a newer release, needs a class that was not
            given, or has a parameter that is NaN or infinite.

    Example:
        >>> import pathlib, tempfile
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> path = pathlib.Path(tempfile.mkdtemp()) / "kernel.dualgp"
        >>> gp.save(path, gp.kernels.RBF(0.5))
        >>> float(gp.load(path).lengthscale.unwrap().round(6))
        0.5
    """
    header, arrays = read_archive(path, _KIND, _VERSION, *CHECKPOINT)
    with blaming(path, _KIND):
        has_estimator = any(name.startswith("estimators.") for name in header.get("needs", ()))
    if not has_estimator:  # Which turns it on for itself.
        require_x64()
    table = _table(classes, has_estimator)
    with blaming(path, _KIND), jax.enable_x64(True):
        if header["format"] != _KIND:
            header = header.get("model", "It is from release 0.1, which stored none.")
        if isinstance(header, str):
            raise Refusal(f"this checkpoint holds no model, so resume its run instead. {header}")
        _require_known(header["needs"], table)
        model = _decode(header["tree"], table, arrays)
        _Encoder(table).encode(model, "q")  # What `save` would refuse is refused here too.
    return model


def register[Item](item: Item, name: str | None = None) -> Item:
    """Make a class or function known to every `save` and `load`. It works as a decorator.

    Args:
        item: A class, a function or any other object that a model holds.
        name: What files call it, by default its `__name__`. A lambda or closure needs one.
    """
    _registered.update(_by_name([item] if name is None else {name: item}))
    return item


@functools.cache
def _built_in(with_estimators: bool) -> dict[str, object]:
    default = inspect.signature(eqx.nn.MLP.__init__).parameters["final_activation"].default
    table = {"equinox.nn.MLP.final_activation": default}
    for module, names in (_PUBLIC_NAMES | (_ESTIMATOR_NAMES if with_estimators else {})).items():
        prefix = module.removeprefix("dualgp.").removeprefix("variational_")
        table |= {f"{prefix}.{n}": getattr(import_module(module), n) for n in names.split()}
    return table


def _table(classes: Classes, with_estimators: bool) -> dict[str, object]:
    return {**_built_in(with_estimators), **_registered, **_by_name(classes)}


def _by_name(classes: Classes | list) -> dict[str, object]:
    if isinstance(classes, Mapping):
        return {f"{_USER}{name}": item for name, item in classes.items()}
    table: dict[str, object] = {}
    for item in [classes] if callable(classes) else classes:
        name = getattr(item, "__name__", "")
        if not name.isidentifier() or table.setdefault(_USER + name, item) is not item:
            raise ValueError(
                f"Each of classes must be a class or function with a name of its own, but got "
                f'{item!r}. Name it: classes={{"name": item}}, or register(item, "name").'
            )
    return table


def _field_names(kind: type) -> list[str] | None:
    """The fields of a dataclass (as every Equinox module is) or of a named tuple."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind._fields) if issubclass(kind, tuple) and hasattr(kind, "_fields") else None


class _Encoder:
    """Turns a model into JSON, collecting its arrays and the names that loading will need."""

    def __init__(self, table: dict[str, object]):
        self.table = table
        self.names = {id(item): name for name, item in reversed(table.items())}
        self.arrays: dict[str, np.ndarray] = {}
        self.needs: list[str] = []

    def encode(self, node: Any, where: str, holder: object = None) -> object:
        """`holder` is the nearest object that has `node` in a field."""
        kind = type(node)
        if node is None or kind in (bool, int, str):
            return node
        if kind is float:
            return node if math.isfinite(node) else {"float": repr(node)}
        if kind in (tuple, list):
            items = [self.encode(v, f"{where}[{i}]", holder) for i, v in enumerate(node)]
            return {kind.__name__: items}
        if kind is dict and all(type(key) in (str, int, bool, float) for key in node):
            return {"dict": [[k, self.encode(v, f"{where}[{k!r}]")] for k, v in node.items()]}
        if kind is np.ndarray and node.dtype == object and node.ndim == 1:  # Such as labels.
            return {"objects": [self.encode(v, f"{where}[{i}]") for i, v in enumerate(node)]}
        if isinstance(node, AbstractSaved):
            state = self.encode(node._saved_state(), where)
            return {"estimator": self._name(kind, where), "state": state}
        if eqx.is_array(node):
            return self._array(node, where, holder)
        if id(node) in self.names:
            return {"named": self._name(node, where)}
        if kind is functools.partial:
            parts = ("func", "args", "keywords")
            return {"partial": [self.encode(getattr(node, p), f"{where}.{p}") for p in parts]}
        if (fields := _field_names(kind)) is not None:
            return self._instance(node, fields, where, holder)
        # What a closure captured is not in the file, so its name would not identify it.
        function = inspect.unwrap(node)
        if inspect.isfunction(function) and function.__closure__ is None:
            return {"named": self._name(node, where)}
        raise _unsaveable(where, f"is {node!r}, which is not an array, a module or a plain value")

    def _array(self, array: Any, where: str, holder: object) -> dict:
        if is_traced(array):
            raise TypeError(f"Cannot save {where}: it is traced. Save outside jit, vmap and grad.")
        entry = str(len(self.arrays))
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            self.arrays[entry] = np.asarray(jax.random.key_data(array))
            return {"key": entry, "impl": str(jax.random.key_impl(array))}
        if array.dtype.kind not in "biufcU" or isinstance(array, np.ma.MaskedArray):
            raise TypeError(
                f"Cannot save {where}: it is a {type(array).__name__} of {array.dtype}. Convert "
                "it to a plain array of one of NumPy's own number types."
            )
        self.arrays[entry] = values = np.asarray(array)
        if values.dtype.kind in "fc" and self._is_broken(values, holder):
            raise Refusal(f"{where} is NaN or infinite, and a model's parameters must be finite.")
        if isinstance(array, jax.Array):
            return {"array": entry}
        return {"numpy" if isinstance(array, np.ndarray) else "scalar": entry}

    def _is_broken(self, values: np.ndarray, holder: object) -> bool:
        """Users' own arrays can mean something by NaN or infinity, such as a gap or no limit."""
        if isinstance(holder, paramax.Parameterize):  # exp(-inf) is a valid zero.
            return bool(np.isnan(values).any())
        name = self.names.get(id(type(holder)), _USER)
        is_part = isinstance(holder, AbstractParameter) or not name.startswith(
            (_USER, "estimators.")
        )
        return is_part and not isinstance(holder, eqx.Partial) and not np.isfinite(values).all()

    def _instance(self, node: object, fields: list[str], where: str, holder: object) -> dict:
        name = self._name(type(node), where)
        for attribute in getattr(node, "__dict__", ()):
            is_cache = isinstance(getattr(type(node), attribute, None), functools.cached_property)
            if not (attribute in fields or attribute.startswith("__") or is_cache):
                raise TypeError(
                    f"Cannot save {where}.{attribute}: it is not a declared field of "
                    f"{type(node).__name__}. Declare it, or make it a property."
                )
        holder = holder if isinstance(node, paramax.NonTrainable) else node
        values = {f: self.encode(getattr(node, f), f"{where}.{f}", holder) for f in fields}
        return {"class": name, "fields": values}

    def _name(self, item: object, where: str) -> str:
        name = self.names.get(id(item))
        if name is None:
            own_name = getattr(item, "__name__", "")
            if not own_name.isidentifier():
                raise _unsaveable(where, "is a function with no name")
            if str(item.__module__).partition(".")[0] in ("dualgp", "equinox"):
                raise _unsaveable(where, f"is a {own_name}, which the file format does not cover")
            name = _USER + own_name
            if self.table.setdefault(name, item) is not item:
                raise _unsaveable(where, f"is one of two different things named {own_name}")
        if name not in self.needs:
            self.needs.append(name)
        return name


def _unsaveable(where: str, reason: str) -> TypeError:
    return TypeError(
        f"Cannot save {where}: it {reason}. Models can hold Equinox modules, dataclasses and "
        'named functions. For anything else, call dualgp.io.register(item, "name") both before '
        "saving and before loading."
    )


def _require_known(names: list[str], table: dict[str, object]) -> None:
    missing = [name for name in names if name not in table]
    if foreign := [name for name in missing if not name.startswith(_USER)]:
        raise Refusal(
            f"it uses {foreign}, which this release does not know. If it is from a newer dualgp, "
            "upgrade to open it."
        )
    if missing:
        raise Refusal(
            f"it uses your own {[name.removeprefix(_USER) for name in missing]}, and a file holds "
            "no code. Pass them with load(path, classes=[...]), or call dualgp.io.register on each."
        )


def _decode(tree: object, table: dict[str, Any], arrays: dict[str, np.ndarray]) -> object:
    def decode(node: object) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(map(decode, items))
            case {"list": items}:
                return list(map(decode, items))
            case {"dict": items}:
                return {key: decode(value) for key, value in items}
            case {"array": entry}:
                return jax.device_put(arrays[entry])
            case {"numpy": entry}:
                return arrays[entry]
            case {"scalar": entry}:
                return arrays[entry][()]
            case {"key": entry, "impl": impl}:
                return jax.random.wrap_key_data(jax.device_put(arrays[entry]), impl=impl)
            case {"objects": items}:
                return np.fromiter(map(decode, items), object, len(items))
            case {"estimator": name, "state": state} if issubclass(table[name], AbstractSaved):
                vars(estimator := object.__new__(table[name])).update(decode(state))
                return estimator
            case {"named": name}:
                return table[name]
            case {"partial": [function, args, keywords]}:
                return functools.partial(decode(function), *decode(args), **decode(keywords))
            case {"class": name, "fields": fields}:
                return _fill(name, table[name], {key: decode(v) for key, v in fields.items()})
        raise ValueError(f"unknown entry {str(node)[:80]}")

    return decode(tree)


def _fill(name: str, kind: Any, values: dict[str, object]) -> object:
    """An instance of `kind` that holds exactly `values`, as unflattening a pytree would give."""
    fields = _field_names(kind) if isinstance(kind, type) else None
    for owner, field in _NEW_IN_FORMAT_2:
        values = {field: None, **values} if fields and issubclass(kind, owner) else values
    if fields is None or set(fields) != set(values):
        raise Refusal(
            f"{name.removeprefix(_USER)} was saved with the fields {list(values)}, but here it "
            f"has {fields or 'none'}. Load it with the definition that it was saved with."
        )
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [values[field] for field in fields])
    instance = object.__new__(kind)
    for field in fields:
        object.__setattr__(instance, field, values[field])
    return instance
