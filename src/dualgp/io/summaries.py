"""A model's parts and parameters as a table, for terminals and notebooks."""

import dataclasses
import html
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import PyTree

from dualgp import parameters
from dualgp._numerics.arrays import is_traced
from dualgp.explanations.views import viewing
from dualgp.io.estimators import AbstractSaved
from dualgp.outputs import CorrelatedOutputs
from dualgp.prediction import AbstractFittedModel
from dualgp.row_posteriors import ExactPosterior, NeighbourPosterior

_HEADINGS = ("Name", "Value", "Constraint", "Prior", "Status")
_MOST_NUMBERS = 8
_WIDEST_CELL = 80
_CONSTRAINTS: dict[type, str] = {
    parameters.Real: "none",
    parameters.PositiveReal: "positive",
    parameters.LowerTriangular: "lower triangular",
    parameters.SigmoidBounded: "between {0.low:g} and {0.high:g}",
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A parameter with its constrained `value` in full, or a part with a description."""

    path: tuple[str, ...]
    value: object
    constraint: str = ""
    prior: object = None
    status: str = ""

    @property
    def cells(self) -> list[str]:
        prior = "" if self.prior is None else repr(self.prior)
        texts = self.path[-1], _describe(self.value), self.constraint, prior, self.status
        return [_one_line(text) for text in texts]


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. `rows` maps names such as `model.likelihood.scale` to entries."""

    title: str
    rows: dict[str, Entry]

    def __repr__(self) -> str:
        table = [list(_HEADINGS)]
        for row in self.rows.values():
            name, *rest = row.cells
            table.append(["  " * (len(row.path) - 1) + name, *rest])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, ["-" * width for width in widths])
        lines = ("  ".join(map(str.ljust, cells, widths, strict=True)).rstrip() for cells in table)
        return "\n".join([self.title, *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str], depth: int = 0) -> str:
            indents = [0.5 + 1.25 * depth] + [0.5] * (len(cells) - 1)
            cell = '<{0} style="text-align:left;padding-left:{1}em">{2}</{0}>'
            parts = map(cell.format, [tag] * len(cells), indents, map(_code, cells), strict=True)
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(line("td", row.cells, len(row.path) - 1) for row in self.rows.values())
        head = f"<caption>{_code(self.title)}</caption><thead>{line('th', _HEADINGS)}</thead>"
        return f"<table>{head}<tbody>{body}</tbody></table>"


def summary(model: eqx.Module | AbstractSaved, data: object = None) -> Summary:
    """A table of values, constraints, priors and frozen parameters: text, or HTML in a notebook.

    A fitted model's begins with its log evidence, and with `data` its left-out log density. Both
    are for the targets in their own units, so they compare models of the same rows: more is better.

    Args:
        model: A fitted model, any part of one, or a fitted estimator.
        data: The training `Dataset`, or for an estimator a tuple of what `fit` was given, such as
            `(X, y)`. A model that holds no rows needs it for its evidence too.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> gp.summary(gp.kernels.RBF(0.5))
        RBF
        Name         Value  Constraint  Prior  Status
        -----------  -----  ----------  -----  ---------
        lengthscale  0.5    positive           trainable
        variance     1      positive           trainable
    """
    if isinstance(model, AbstractSaved):
        title, facts, inner = model._summarised()
        entries = {name: Entry((name,), value) for name, value in facts.items()}
        return Summary(title, _scores(model, data) | entries | summary(inner).rows)
    if not isinstance(model, eqx.Module):
        raise TypeError(
            f"model must be a variational family or a part of one, but got {type(model).__name__}. "
            "A training function returns a pair: model, history = gp.fit_lbfgs(...)."
        )
    if is_traced(model):
        raise TypeError("model is traced, so it has no values to show. Summarise it outside jit.")
    inner = model.stacked if isinstance(model, CorrelatedOutputs) else model
    if not (is_fitted := isinstance(inner, AbstractFittedModel)) and data is not None:
        raise TypeError(f"data scores a fitted model, but model is {type(model).__name__}.")
    is_whole = _is_expanded(model) and not parameters.is_wrapper(model)
    rows = list(_children(model, (), False) if is_whole else _rows(model, ("value",), False))
    with jax.enable_x64(True):  # An estimator's model can be read with no set-up.
        values = jax.device_get(_unwrap([row.value for row in rows]))
    filled = (dataclasses.replace(row, value=v) for row, v in zip(rows, values, strict=True))
    entries = {".".join(row.path): row for row in filled if row.path[-1] != "log_evidence"}
    return Summary(
        _one_line(_heading(model)), (_scores(model, data) if is_fitted else {}) | entries
    )


def _scores(model: PyTree, data: object) -> dict[str, Entry]:
    with viewing(model, data) as view:
        evidence, likelihood = view.log_evidence(), view.model.likelihood
        kinds: dict = {ExactPosterior: "exact"} if likelihood.is_gaussian else {}
        kind = (kinds | {NeighbourPosterior: "approximate"}).get(type(view.model), "lower bound")
        if evidence is None:
            rows = [Entry(("log evidence",), "needs the training data")]
        else:
            rows = [Entry(("log evidence",), np.float64(evidence), status=kind)]
        if data is not None:
            predictive, y, weights, log_unit = view.checked(left_out=True)
            counts = np.sum(~np.isnan(y), axis=1) if likelihood.is_gaussian else np.ones(len(y))
            logs, total = np.asarray(predictive.log_prob(y)) - log_unit, weights @ counts
            mean = weights @ logs / total
            error = np.sqrt(weights @ (logs - mean * counts) ** 2) / total
            rows.append(Entry(("left-out log density",), mean, status=f"a value, ± {error:.2g}"))
    return {row.path[0]: row for row in rows}


_unwrap = eqx.filter_jit(paramax.unwrap)


def _rows(node: object, path: tuple[str, ...], frozen: bool) -> Iterator[Entry]:
    match node:
        case paramax.NonTrainable():
            yield from _rows(node.tree, path, True)
        case paramax.AbstractUnwrappable():
            prior = node.prior if isinstance(node, parameters.AbstractParameter) else None
            template = _CONSTRAINTS.get(type(node))
            constraint = _heading(node) if template is None else template.format(node)
            yield Entry(path, node, constraint, prior, _status(node, frozen))
        case tuple() | list() | dict():
            for key, part in node.items() if isinstance(node, dict) else enumerate(node):
                yield from _rows(part, (*path[:-1], f"{path[-1]}[{key!r}]"), frozen)
        case eqx.Module() if _is_expanded(node):
            yield Entry(path, _heading(node))
            yield from _children(node, path, frozen)
        case eqx.Module():
            description = f"{type(node).__name__}, {_count(node):,} weights"
            yield Entry(path, description, status=_status(node, frozen))
        case _ if eqx.is_array(node):
            yield Entry(path, node, status=_status(node, frozen))


def _children(module: eqx.Module, path: tuple[str, ...], frozen: bool) -> Iterator[Entry]:
    for field in dataclasses.fields(module):
        if not _is_setting(value := getattr(module, field.name)):
            yield from _rows(value, (*path, field.name), frozen)


def _is_ours(node: object) -> bool:
    return any(kind.__module__.startswith("dualgp.") for kind in type(node).__mro__)


def _is_expanded(module: eqx.Module) -> bool:
    """A network is one row, unless that would hide a constraint, a prior or a kernel."""
    return any(map(_is_ours, jax.tree.leaves(module, is_leaf=_is_ours)))


def _is_setting(value: object) -> bool:
    leaves = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, eqx.Module))
    return not any(isinstance(leaf, eqx.Module) or eqx.is_array(leaf) for leaf in leaves)


def _heading(module: eqx.Module) -> str:
    values = {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
    settings = ", ".join(
        f"{name}={getattr(value, '__name__', None) or repr(value)}"
        for name, value in values.items()
        if value is not None and _is_setting(value)
    )
    return type(module).__name__ + (f"({settings})" if settings else "")


def _count(tree: object) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree) if eqx.is_inexact_array(leaf))


def _status(node: object, frozen: bool) -> str:
    total = _count(node)
    moving = 0 if frozen else _count(eqx.filter(node, parameters.trainable_mask(node)))
    if total == 0:
        return ""
    return "trainable" if moving == total else "partly frozen" if moving else "frozen"


def _describe(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not (eqx.is_array(value) and jax.dtypes.issubdtype(value.dtype, np.number)):
        return repr(value)
    if value.ndim == 0:
        # Two evidences can differ by a few nats in millions.
        return f"{value:.1f}" if 1e4 <= abs(value) < 1e9 else f"{value:.5g}"
    if value.size <= _MOST_NUMBERS and value.ndim == 1:
        return f"[{', '.join(f'{number:.3g}' for number in value)}]"
    finite = value[np.isfinite(value)]
    parts = [f"shape {value.shape}"]
    if finite.size:
        low, high = finite.min(), finite.max()
        parts.append(f"all {low:.3g}" if low == high else f"{low:.3g} to {high:.3g}")
    if finite.size < value.size:
        parts.append(f"{value.size - finite.size} not finite")
    return ", ".join(parts)


def _one_line(text: str) -> str:
    # Control characters in a user's text would break the columns, or drive the terminal.
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.split()))
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..."


def _code(text: str) -> str:
    # A notebook typesets `$...$` as maths everywhere except in `code`.
    return f'<code style="background:none;color:inherit">{html.escape(text)}</code>'
