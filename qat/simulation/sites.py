"""The sites of a plan, bound to a model's quantizers, and what happens when an op is not among them."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from qat.config import QuantConfig
from qat.errors import QatError, QatWarning
from qat.intercept import expressions, ops
from qat.intercept.dataflow import MAX_OCCURRENCES, Dataflow, Line, split_label
from qat.intercept.matching import Matcher
from qat.intercept.recording import is_mask
from qat.intercept.scopes import Scope
from qat.planning.plan import Plan, SitePlan
from qat.planning.planner import needs_groups
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import BiasQuantizer, TensorRef, WeightQuantizer
from qat.torch_private import is_stateless_leaf, view_base

Key = tuple[str, str, str]  # module path, op, expression

UNPLANNED = "first ran after the plan was made: call qat.calibrate with data that reaches it"

# Results of unplanned ops on parameters and buffers alone.
_constants = WeakTensorKeyDictionary()
_accepted = WeakTensorKeyDictionary()


class Site:
    def __init__(self, plan: SitePlan, quantizers: Sequence[Quantizer]) -> None:
        self.plan = plan
        self.name = plan.name
        self.is_float = plan.float_reason is not None
        self.inputs = [(slot, quantizers[index]) for slot, index in plan.inputs.items()]
        self.weights: list[tuple[int, WeightQuantizer]] = []
        for slot, index in plan.weights.items():
            quantizer = quantizers[index]
            assert isinstance(quantizer, WeightQuantizer)
            self.weights.append((slot, quantizer))
        self.output = None if plan.output is None else quantizers[plan.output]
        self.input_grid = None if plan.input_grid is None else quantizers[plan.input_grid]
        self.bias_slot = plan.bias_slot
        self.bias: TensorRef | None = None
        self.bias_quantizer: BiasQuantizer | None = None
        self.folded_into: Site | None = None
        self.rounds_own_bias = False  # a folded layer's bias is rounded at its BatchNorm
        if self.input_grid is not None:
            quantizer = self.weights[0][1]
            self.rounds_own_bias = quantizer.weight_plan.batch_norm is None
            if self.input_grid not in quantizer.input_grids:
                quantizer.input_grids.append(self.input_grid)


class SiteTable:
    def __init__(self, plan: Plan, flow: Dataflow, config: QuantConfig, quantizers: Sequence[Quantizer]) -> None:
        self.config = config
        self.flow = flow
        self.all = [Site(site, quantizers) for site in plan.sites]
        # The sites of the first, second, ... time that one expression runs. None stands for an op left in float.
        self.by_key: dict[Key, list[Site | None]] = {}
        self._lines: dict[Key, Line] = {}
        self._matchers: dict[Key, Matcher] = {}
        self.renamed: dict[Key, Key] = {}  # from the key of an op as the source is now, to the recorded one
        for site in self.all:
            if site.plan.folded_into is not None:
                site.folded_into = self.all[site.plan.folded_into]
            node = flow.nodes[site.plan.node]
            if node.known and not node.outside:
                key = (node.path, node.op, node.expression)
                self.by_key.setdefault(key, []).append(site)
                self._lines[key] = node.line
        unlabelled = [key for key in self.by_key if split_label(key[2])[0] == key[2]]
        spellings = Counter(key[:2] for key in unlabelled)
        self.sole_keys = {key[:2]: key for key in unlabelled if spellings[key[:2]] == 1}  # by module path and op
        self.unplanned: dict[Key, str] = {}  # ops that should be sites but ran in float, and a name for each
        self._borrowed: set[Key] = set()
        self._constant_keys: set[Key] = set()
        self._checked: dict[tuple[str, bool, int], list[Site]] = {}
        self._idle: dict[tuple[str, int], bool] = {}
        self._quantized = {key[:2] for key, sites in self.by_key.items() if any(s and not s.is_float for s in sites)}
        # Folded norms whose output a later op quantizes. Training has nothing to do at these.
        norms = [(key, site) for key, sites in self.by_key.items() for site in sites if site and site.folded_into]
        self.passive = {
            key[:2] for key, site in norms if len(self.by_key[key]) == 1 and not (site.output or site.inputs)
        }
        self.incomplete = False  # calibration has met an op that is not in the plan

    def bind(self, modules: dict[str, nn.Module]) -> None:
        for path, _, _ in self._lines:
            if path not in modules:
                raise QatError(f"The plan names the module {path!r}, which this model lacks. It is another model's.")
        for site in self.all:
            site.bias = None if site.plan.bias is None else TensorRef(modules, site.plan.bias)
            if site.bias is not None and site.input_grid is not None:
                site.bias_quantizer = BiasQuantizer(site.bias, site.weights[0][1], site.input_grid)

    def is_idle(self, scope: Scope, index: int) -> bool:
        """Whether an op of the table runs in float wherever this module calls it, planned or not."""
        idle = self._idle.get((scope.path, index))
        if idle is None:
            op = ops.OPS[index]
            specs = self.config.resolve(scope.path, op.kind)
            may_be_quantized = (
                specs.input_activation or specs.output_activation or (scope.path, op.kind) in self._quantized
            )
            is_layer = "attention" in op.kind or op.kind == "rnn" or not {"weight", "factor"}.isdisjoint(op.roles)
            idle = self._idle[scope.path, index] = not (may_be_quantized or is_layer)
        return idle

    def recorded(self, key: Key) -> Key:
        """The key under which the running op was recorded, which is another once its source has been edited."""
        if key in self.by_key or key in self.renamed:
            return self.renamed.get(key, key)
        path, kind, expression = key
        label = expression.removeprefix(split_label(expression)[0])
        if (path, kind, label) not in self._matchers:
            lines = [line for old, line in self._lines.items() if old == (path, kind, line.expression + label)]
            self._matchers[path, kind, label] = Matcher(lines, self.flow.numbered, f"{path}:{kind}")
        old = self._matchers[path, kind, label].match(expressions.running())
        return key if old is None else self.renamed.setdefault(key, (path, kind, old + label))

    def exact(self, key: Key, occurrence: int) -> Site | None:
        """The site planned for this very call, if there is one."""
        calls = None if key in self._borrowed else self.by_key.get(key)
        occurrence = min(occurrence, MAX_OCCURRENCES - 1)
        return calls[occurrence] if calls and occurrence < len(calls) else None

    def admit(self, key: Key, scope: Scope, op: ops.Op, operands: list[Tensor]) -> None:
        """Decide, once, what to do with an op that the plan lacks."""
        if self.recorded(key) != key:
            return
        calls = None
        path, kind, expression = key
        planned = [other for other in self._lines if other[:2] == (path, kind)]
        if (
            len(planned) == 1
            and is_stateless_leaf(scope.module)
            and not self._lines[planned[0]].function.endswith(type(scope.module).__name__ + ".forward")
        ):
            calls = self.by_key[planned[0]]  # the one use of a leaf such as nn.ReLU, reached from another line
        elif not self._is_harmless(key, scope, op, operands):
            self._list_as_float(key, f"{path}:{kind}" + (f" ({expression})" if expression else ""))
        self._borrowed.add(key)
        self.by_key[key] = calls or [None]

    def _list_as_float(self, key: Key, name: str) -> None:
        if self.config.strict:
            raise QatError(f"{name} would run in float, which strict forbids. It {UNPLANNED}.")
        if key not in self.unplanned:
            self.unplanned[key] = name
            warnings.warn(f"{name} runs in float. It {UNPLANNED}.", QatWarning, stacklevel=2)

    def left_unquantized(self, path: str, counts: dict[Key, int], any_round: bool = False) -> list[Site]:
        """The sites of an eval call of module `path` that ran without the site that was to quantize for them.

        That happens on a path that leaves out a recorded op, such as a ReLU behind an `if`. With `any_round`, an input
        may come from an earlier round of a loop than the recorded one: it then lies on a grid, if not the planned one.
        """
        signature = path, any_round, hash(frozenset(counts.items()))
        if signature not in self._checked:
            ran = [site for key, count in counts.items() for site in self.by_key.get(key, ())[:count] if site]
            keys = {site.plan.node for site in ran}
            left_out = {site.plan.node for site in self.all if self._lies_in(site.plan.node, path)} - keys
            rounds = {site.plan.node for key in counts for site in self.by_key.get(key, ()) if site and any_round}
            absent = {key for key in left_out - rounds if not self.flow.nodes[key].returned}
            self._checked[signature] = [
                site for site in ran if self._lacks_follower(site, left_out) or self._lacks_input(site, absent)
            ]
        return self._checked[signature]

    def _lies_in(self, key: str, path: str) -> bool:
        node = self.flow.nodes[key]
        return node.known and not node.outside and (not path or f"{node.path}.".startswith(f"{path}."))

    def _lacks_follower(self, site: Site, left_out: set[str]) -> bool:
        """Whether the fused op that quantizes this one's result did not run."""
        follower = site.plan.fused_with
        if follower is None or self.flow.nodes[site.plan.node].returned:
            return False
        return self.all[follower].plan.node in left_out

    def _lacks_input(self, site: Site, absent: set[str]) -> bool:
        """Whether a layer counts on the grid of ops of which none ran."""
        node, own = self.flow.nodes[site.plan.node], (*site.plan.inputs, *site.plan.weights, site.bias_slot)
        relied_on = [operand.sources for slot, operand in enumerate(node.operands) if site.weights and slot not in own]
        is_lacking = any(sources and absent.issuperset(sources) for sources in relied_on)
        return is_lacking and self.config.resolve(node.path, node.kind).input_activation is not None

    def check_path(self, path: str, counts: dict[Key, int]) -> None:
        for site in self.left_unquantized(path, counts, any_round=True):
            self._list_as_float((site.name, site.plan.kind, ""), f"A path through {site.name}")

    def accept(self, weight: Tensor) -> None:
        """Ops outside the plan may read this weight: it is on its grid already, or meant to stay in float."""
        _accepted[view_base(weight)] = True

    def ran_in_float(self, key: Key, result: Any) -> None:
        if key in self._constant_keys and isinstance(result, Tensor):
            _constants[view_base(result)] = True

    def _is_harmless(self, key: Key, scope: Scope, op: ops.Op, operands: list[Tensor]) -> bool:
        specs = self.config.resolve(key[0], op.kind)
        roles = {op.role(slot, operand) for slot, operand in enumerate(operands)}
        has_weight = "weight" in roles or (
            "factor" in roles and any(isinstance(view_base(x), nn.Parameter) for x in operands)
        )
        if specs.input_activation is None and specs.output_activation is None:
            if op.kind == "conv" and operands[1].shape[1] == 1 and needs_groups(specs.weight):
                return True  # a depthwise filter, which the plan would leave in float too
            return specs.weight is None or not has_weight or any(view_base(x) in _accepted for x in operands)
        if not roles.isdisjoint(("weight", "factor")):
            return False
        floats = [operand for operand in operands if operand.is_floating_point()]
        buffers = {id(buffer) for buffer in scope.module.buffers()}
        bases = [view_base(operand) for operand in floats]
        if all(isinstance(base, nn.Parameter) or id(base) in buffers or base in _constants for base in bases):
            self._constant_keys.add(key)  # as when pruning begins, or a position table is resized
            return True
        return all(operand.ndim == 0 for operand in floats) or any(map(is_mask, floats))
