"""Selection of an op's formats: the defaults `weights` and `activations`, then each rule in order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...numerics import APPROXIMATE_OPS, Format, FormatSpec, get_approximation, make_unknown_name_error, parse_format
from ...targets import LayerConstraints, Target, parse_target
from ...utils import Selection, parse_patterns
from ..config import to_plain_value

RuleSpecs = Sequence[Mapping[str, Any]] | None

# Every kind of op, with the more general kind that also selects it.
_PARENT_KINDS = {
    **dict.fromkeys(("linear", "conv", "embedding", "matmul", "softmax", "norm", "pool", "activation")),
    **dict.fromkeys(("add", "mul", "rotary", "kv_cache")),
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "batch_norm"), "norm"),
    **dict.fromkeys(("gelu", "silu", "relu"), "activation"),
    "experts": "linear",
    "conv_transpose": "conv",
    "attention": "matmul",
}
_FORMAT_ROLES: dict[str, Any] = {"input": "activation", "weight": "weight", "bias": "bias", "output": "activation"}
_RULE_KEYS = ("modules", "ops", *_FORMAT_ROLES, "approximation", "value_axis")
_IDENTITY = Format()


@dataclass(frozen=True)
class QConfig:
    """The settings of one op."""

    input: tuple[Format, ...] = (_IDENTITY,)  # one per operand; the last also applies to any further operands
    weight: Format = _IDENTITY
    bias: Format = _IDENTITY
    output: Format = _IDENTITY
    approximation: str | None = None
    value_axis: str = "head"

    def get_format(self, role: str, input_index: int = 0) -> Format:
        """Returns the format of the tensor with this `role`."""
        return self.input[min(input_index, len(self.input) - 1)] if role == "input" else getattr(self, role)

    @property
    def is_unset(self) -> bool:
        """Whether the op stays unchanged."""
        formats = (*self.input, self.weight, self.bias, self.output)
        return self.approximation is None and all(fmt.is_identity for fmt in formats)


@dataclass(frozen=True)
class Rule:
    """Overrides fields of `QConfig` for the ops that `modules` and `ops` select."""

    modules: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    overrides: dict[str, Any] = field(default_factory=dict)

    def to_spec(self) -> dict[str, Any]:
        """Returns the rule as plain values."""
        return to_plain_value({"modules": self.modules, "ops": self.ops, **self.overrides})


def _parse_choice(option: str, value: Any, choices: Iterable[str]) -> str:
    name = str(value).strip().lower()
    if name not in choices:
        raise make_unknown_name_error(option, value, choices)
    return name


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _parse_rule(spec: Mapping[str, Any], target: Target | None) -> Rule:
    if not isinstance(spec, Mapping):
        raise ValueError(f"a rule is a mapping such as {{ops: matmul, input: int8}}, not {spec!r}")
    fields = {_parse_choice("key", key, _RULE_KEYS): value for key, value in spec.items()}
    modules, op_names = parse_patterns("modules", fields.pop("modules", None)), fields.pop("ops", None)
    ops = () if op_names is None else tuple(_parse_choice("op", name, _PARENT_KINDS) for name in _to_list(op_names))
    if not fields:
        raise ValueError(f"the rule sets nothing; expected one of {', '.join(_RULE_KEYS[2:])}")
    parse = target.parse_format if target else parse_format
    if "kv_cache" in ops:
        if len(ops) > 1 or fields.keys() != {"input"}:
            raise ValueError("a rule for kv_cache names no other op, and sets only `input`")
        if target and target.op_kinds and modules:
            raise ValueError(f"target={target.name!r} has one KV cache format for all layers: remove `modules`")
    overrides: dict[str, Any] = {}
    for key, value in sorted(fields.items()):
        if key == "input" and target and "kv_cache" in ops:
            overrides[key] = tuple(map(target.parse_kv_cache_format, _to_list(value) or [None]))
        elif key == "input":
            overrides[key] = tuple(parse(fmt, "activation") for fmt in _to_list(value) or [None])
        elif key in _FORMAT_ROLES:
            overrides[key] = parse(value, _FORMAT_ROLES[key])
        elif key == "value_axis":
            overrides[key] = _parse_choice(key, value, ("head", "keys"))
        else:
            overrides[key] = None if _is_none(value) else str(value).lower()
    if overrides.get("approximation"):
        if not ops or not set(ops) <= set(APPROXIMATE_OPS):
            raise ValueError(f"an approximation needs `ops` from {', '.join(APPROXIMATE_OPS)}")
        for op in ops:
            get_approximation(op, overrides["approximation"])
    if target and target.op_kinds:
        unsupported = [*(op for op in ops if op not in target.op_kinds)]
        unsupported += [key for key, value in fields.items() if key not in ("input", "weight") and not _is_none(value)]
        if unsupported:
            raise ValueError(
                f"target={target.name!r} can't serve a rule for `{unsupported[0]}`: it quantizes only the `weight` and "
                f"`input` of {', '.join(target.op_kinds)}. target='onnxruntime' serves every rule"
            )
    return Rule(modules, ops, overrides)


def _is_none(value: Any) -> bool:
    return str(value).lower() == "none"


class Rules:
    """The parsed default formats and rules.

    Attributes:
        target: The runtime that serves the model, if one is named.
        constraints: The model's layers as the target serves them, once the model is analyzed.
        float_reasons: Why a layer stays in float for the target, by path.
        selected_formats: The formats that replace `weights`, by module path, as `select_formats` chose them.
        shared_absmax: For a layer whose weight shares its tensor scale, the function that computes the absmax.

    Raises:
        ValueError: If a format, a rule or the target is invalid, or the target can't serve the formats.
    """

    target: Target | None = None

    def __init__(
        self, weights: FormatSpec, activations: FormatSpec, rules: RuleSpecs, target: str | None = None
    ) -> None:
        self.target = None if _is_none(target) else parse_target(str(target))
        self.constraints: LayerConstraints | None = None
        self.float_reasons: dict[str, str] = {}
        self.selected_formats: dict[str, Format] = {}
        self.shared_absmax: dict[str, Callable[[], Any]] = {}
        parse = self.target.parse_format if self.target else parse_format
        self.weights, self.activations = parse(weights, "weight"), parse(activations, "activation")
        self.rules: list[Rule] = []
        for index, spec in enumerate([] if rules is None else _to_list(rules)):
            try:
                self.rules.append(_parse_rule(spec, self.target))
            except ValueError as error:
                raise ValueError(f"rules[{index}]: {error}") from None
        self._matched_indices: set[int] = set()
        if self.target and not self.rules:  # otherwise the model determines which formats meet in a layer
            self.target.validate_formats(self.weights, self.activations)

    @property
    def is_empty(self) -> bool:
        """Whether there is no format and no rule."""
        return not self.rules and self.weights.is_identity and self.activations.is_identity

    @property
    def has_static_scales(self) -> bool:
        """Whether any format has an observer."""
        values = [self.weights, self.activations, *(value for rule in self.rules for value in rule.overrides.values())]
        return any(isinstance(fmt, Format) and fmt.is_static for value in values for fmt in _to_list(value))

    def to_spec(self) -> dict[str, Any]:
        """Returns the constructor's arguments as plain values."""
        rules = [rule.to_spec() for rule in self.rules]
        spec = {"weights": self.weights.to_spec(), "activations": self.activations.to_spec(), "rules": rules}
        return spec | {"target": self.target and self.target.name}

    @property
    def _has_weight_format(self) -> bool:
        return any(
            fmt.is_scaled for fmt in (self.weights, *(rule.overrides.get("weight", _IDENTITY) for rule in self.rules))
        )

    def parse_weight_format(self, spec: FormatSpec) -> Format:
        """Parses `spec` as an alternative to `weights`, or raises a ValueError if the target can't serve it."""
        if self.target is None:
            return parse_format(spec)
        fmt = self.target.parse_format(spec, "weight")
        self.target.validate_formats(fmt, self.activations)
        return fmt

    def choose_qconfig(self, path: str, kind: str, scope: str, use_defaults: bool, is_vocabulary: bool) -> QConfig:
        """Returns the settings of an op of `kind` at `path`. The rules' patterns apply below the module `scope`.

        `use_defaults` applies `weights` and `activations`, and `is_vocabulary` the target's `vocabulary_format`.
        """
        fields: dict[str, Any] = {}
        if self.target and self.target.op_kinds and kind not in self.target.op_kinds:
            if has_default_formats(kind):
                self.float_reasons[path] = f"it has no quantized {kind}"
            return QConfig()
        if use_defaults and has_default_formats(kind):
            fields = {"input": (self.activations,), "weight": self.selected_formats.get(path, self.weights)}
        elif is_vocabulary and self.target and self.target.vocabulary_format and self._has_weight_format:
            fields = {"weight": parse_format(self.target.vocabulary_format)}
        for index, rule in enumerate(self.rules):
            matches_kind = kind in rule.ops or _PARENT_KINDS[kind] in rule.ops if rule.ops else kind != "kv_cache"
            if matches_kind and path in Selection(rule.modules, scope=scope):
                self._matched_indices.add(index)
                fields.update(rule.overrides)
        return self._adapt_to_target(QConfig(**fields), path, kind, self.target) if self.target else QConfig(**fields)

    def _adapt_to_target(self, qconfig: QConfig, path: str, kind: str, target: Target) -> QConfig:
        if qconfig.is_unset:
            return qconfig
        if self.constraints and (reason := self.constraints.get_float_reason(path, (qconfig.weight, *qconfig.input))):
            self.float_reasons[path] = reason
            return QConfig()
        if kind == "experts":
            return replace(qconfig, input=tuple(map(target.adapt_expert_input, qconfig.input)))
        return qconfig

    def describe_unmatched_rules(self, paths: list[str], scope: str) -> list[str]:
        """Returns an error message for every rule that has matched no op in a model with these module `paths`."""
        messages = []
        for index, rule in enumerate(self.rules):
            errors = Selection(rule.modules, scope=scope).describe_unmatched_patterns(paths)
            if not errors and index not in self._matched_indices:
                errors = [f"found no {' or '.join(rule.ops) or 'op'}{' in its modules' if rule.modules else ''}"]
            messages += [f"rules[{index}]: {error.replace('include pattern', 'modules pattern')}" for error in errors]
        return messages


def has_default_formats(kind: str) -> bool:
    """Returns whether `weights` and `activations` apply to ops of this `kind`."""
    return (_PARENT_KINDS[kind] or kind) in ("linear", "conv")
