"""Turns a recorded dataflow and a config into a plan. Pure: it sees no model and no tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache

from qat.config import OpSpecs, QuantConfig, Spec, op_kinds
from qat.config.rules import Rule
from qat.config.schema import BLOCK_SCALES
from qat.errors import ConfigError
from qat.intercept.dataflow import PARAMETER, Dataflow, Layout, Node, Operand, reachable, split_number
from qat.planning import joined
from qat.planning.analysis import MASK_REASON, Analysis
from qat.planning.kv_cache import cached_operands
from qat.planning.placement import NO_KERNEL, Placed, Placement
from qat.planning.plan import Plan, QuantizerPlan, SitePlan, WeightPlan
from qat.planning.residual import ResidualStream
from qat.planning.selection import Place, select, unmatched

SKIPPED = "skipped by the config"
UNQUANTIZED = "the config or its target gives this op no quantizer"
NOT_IN_TABLE = "not in the op table: add it with qat.register_op, or skip its module with a rule"
OUTSIDE = "runs outside every module's forward: move it into one"
NO_GROUPS = "a depthwise filter reads one channel, which makes no group: weight.indivisible=channel quantizes it"
NEVER_RAN = "no recorded op reads it in eval mode"


def make_plan(flow: Dataflow, config: QuantConfig, parameters: Iterable[str] = ()) -> Plan:
    is_named = any(rule.tensor for rule in config.rules)
    selected = select(_Planner(flow, config, {}).plan(()), config.rules) if is_named else {}
    plan = _Planner(flow, config, selected).plan(parameters)
    if problem := joined.problem(flow, plan, config.target):
        raise ConfigError(f"{problem} Give them the same rule.")
    return plan


def unmatched_tensors(flow: Dataflow, config: QuantConfig) -> list[str]:
    is_named = any(rule.tensor for rule in config.rules)
    return unmatched(_Planner(flow, config, {}).plan(()), config.rules) if is_named else []


def is_skipped(specs: OpSpecs) -> bool:
    return specs.input_activation is None and specs.output_activation is None and specs.weight is None


def needs_groups(weight: Spec | None) -> bool:
    return weight is not None and (weight.group_size or 1) > 1 and weight.indivisible == "error"


def _same_grid(a: Spec, b: Spec) -> bool:
    return all(getattr(a, key) == getattr(b, key) for key in ("format", "qmin", "qmax", "dynamic", "granularity"))


def _sums_over_last_axis(node: Node, slot: int) -> bool:
    role = node.operands[slot].role
    first = next(index for index, operand in enumerate(node.operands) if operand.role == role)
    return node.kind in ("linear", "matmul") and role != "bias" and slot == first


def weight_block(name: str, layout: Layout, spec: Spec) -> tuple[int, ...] | None:
    """The block of `layout.view` that shares one range."""
    if spec.format == "q4_k" and (layout.input_axis != len(layout.view) - 1 or layout.view[-1] % 256):
        raise ConfigError(
            f"The format q4_k takes rows of a multiple of 256 inputs, and {name} has the shape {layout.shape}. "
            "Give it only to the layers that have such rows, with a rule."
        )
    if spec.granularity == "tensor" or not layout.output_axes:
        return None
    width = layout.view[layout.input_axis]
    if spec.granularity == "group" and spec.group_size is not None:
        if width % spec.group_size == 0:
            return tuple(spec.group_size if axis == layout.input_axis else 1 for axis in range(len(layout.view)))
        if spec.indivisible == "error":
            problem = f"{name} sums over {width} values, which groups of {spec.group_size} do not divide."
            if spec.scale_dtype in BLOCK_SCALES:
                raise ConfigError(f"{problem} Skip the layer with a rule.")
            raise ConfigError(
                f"{problem} Choose another weight.group_size, skip the layer with a rule, or set "
                "weight.indivisible=channel to give such weights one range per channel."
            )
    return tuple(1 if axis in layout.output_axes else size for axis, size in enumerate(layout.view))


@dataclass
class _Draft:
    """The quantizers of a `SitePlan` by identity, since sharing may merge them until all sites are planned."""

    inputs: dict[int, Hashable] = field(default_factory=dict)
    weights: dict[int, Hashable] = field(default_factory=dict)
    output: Hashable | None = None
    keeps: Hashable | None = None
    input_grid: Hashable | None = None
    bias_slot: int | None = None


class _Planner:
    def __init__(self, flow: Dataflow, config: QuantConfig, selected: dict[Place, list[Rule]]) -> None:
        self.flow = flow
        self.selected = selected
        self.nodes = flow.nodes
        self.config = config
        self.analysis = Analysis(flow)
        self.stream = ResidualStream(config, self.analysis)
        self.resolve = cache(config.resolve)
        self.index = {key: index for index, key in enumerate(self.nodes)}
        self.names = self._name_sites()
        self.placed: dict[str, Placed] = {}
        self.floats = {key: reason for key in self.nodes if (reason := self._float_reason(key)) is not None}
        self.folds = {key: norm for key in self.nodes if (norm := self._folded_norm(key)) is not None}
        self.layer_of = {norm: key for key, norm in self.folds.items()}
        for key in self.layer_of:
            self.floats.pop(key, None)
        self.fusions = {key: user for key in self.nodes if (user := self._fused_activation(key)) is not None}
        self.producer_of = {user: key for key, user in self.fusions.items()}
        for key in self.producer_of:
            self.floats.pop(key, None)
        if config.follows_runtime:
            self._follow_runtime()
        self.cached = self._find_cache()
        self.settled: dict[str, Spec | None] = {}  # results that a rule names: no reader rounds them again
        self._settle()
        self.limited = {self._weight_source(key, slot): spec for key, slot, spec in self._limited_weights()}

        self.quantizers: dict[Hashable, QuantizerPlan] = {}
        self.shared: dict[Hashable, Hashable] = {}
        self.grids: dict[str, Hashable] = {}  # the quantizer on whose grid each node's result lies

    def _name_sites(self) -> dict[str, str]:
        seen: Counter[str] = Counter()
        names = {}
        for key, node in self.nodes.items():
            stem = f"{node.path}:{node.steps[-1] if node.steps else self._kind(key)}"
            names[key] = f"{stem}#{seen[stem] + 1}" if seen[stem] else stem
            seen[stem] += 1
        return names

    def _kind(self, key: str) -> str:
        return self.analysis.units.ends.get(key, self.nodes[key].kind)

    def _specs(self, key: str) -> OpSpecs:
        specs = self.stream.widen(key, self.resolve(self.nodes[key].path, self._kind(key)))
        placed = self.placed.get(key)
        if placed is None:
            return specs
        first = specs.input_activation if placed.inputs else None
        if first and not placed.output and self.config.target.float_results_dynamic:
            first = Spec(first.qmin, first.qmax, granularity="token", dynamic=True, format=first.format)
        return replace(
            specs, input_activation=first, output_activation=specs.output_activation if placed.output else None
        )

    def _spec(self, place: Place) -> Spec | None:
        """The spec of one of an op's tensors, after the rules that name it."""
        key, rules = place.node, self.selected.get(place)
        if rules is None:
            return getattr(self._specs(key), place.part)
        if place.part == "output_activation":
            key = self._head(key)
        spec = getattr(self.config.resolve(self.nodes[key].path, self._kind(key), rules), place.part)
        if spec is None and dict(rules[-1].parts).get(place.part):
            raise ConfigError(
                f"A rule sets a tensor of {self.names[key]}, which has no grid. Give it bits, and check that "
                f"`include` covers it and that the target '{self.config.target.name}' quantizes {self._kind(key)}."
            )
        return spec

    def _head(self, key: str) -> str:
        """The first op of a fused group."""
        key = self.producer_of.get(key, key)
        return self.layer_of.get(key, key)

    def _settle(self) -> None:
        for key in self.nodes if self.selected else ():
            place = Place(key, "output_activation")
            if place not in self.selected:
                continue
            spec = self.settled[key] = self._spec(place)
            if spec is None and key in self.producer_of:
                del self.fusions[self.producer_of[key]]
                self.settled[self.producer_of.pop(key)] = None
            elif spec is not None:
                reason, _ = self._float_reason(key) or (SKIPPED, True)
                if key in self.analysis.masked or reason not in (SKIPPED, UNQUANTIZED) or not self.nodes[key].known:
                    why = MASK_REASON if key in self.analysis.masked else reason
                    raise ConfigError(f"A rule names {self.names[key]}, which must stay in float: {why}.")
                self.floats.pop(key, None)

    def _is_settled(self, key: str, slot: int) -> bool:
        """Whether a rule has named this operand, or the tensor whose values it has passed on."""
        if Place(key, "input_activation", slot) in self.selected:
            return True
        sources = self.nodes[key].operands[slot].sources if self.selected else ()
        return bool(sources) and all(
            source in self.settled or (self.flow.is_kind(source, *op_kinds.KEEPS_GRID) and self._passes_on(source))
            for source in sources
        )

    def _passes_on(self, key: str) -> bool:
        return key not in self.producer_of and key not in self.settled and self._is_settled(key, 0)

    def _follow_runtime(self) -> None:
        """Take the quantizers off whatever the target's runtime computes in float."""
        kinds = {key: self._kind(key) for key in self.nodes if key not in self.floats}
        placement = Placement(self.config, self.analysis, kinds, {**self.folds, **self.fusions})
        self.placed = {key: placement.of(key) for key in kinds}
        for key, user in list(self.fusions.items()):
            if not self.placed[user].output:
                del self.fusions[key], self.producer_of[user]
        for key, placed in self.placed.items():
            if not (placed.inputs or key in self.layer_of or self.analysis.weights(self.nodes[key])):
                self.floats[key] = placed.reason, True

    def _find_cache(self) -> dict[tuple[str, int], Spec]:
        """The spec of each operand that is a cache's keys or values."""
        if self.config.kv_cache is None or not (self.config.enabled and self.nodes):
            return {}
        specs = {place: self.config.cache_spec(self.nodes[place[0]].path) for place in cached_operands(self.analysis)}
        found = {place: spec for place, spec in specs.items() if spec is not None}
        if not found:
            raise ConfigError(
                "kv_cache quantizes the keys and values of scaled_dot_product_attention, or of two matmuls around a "
                "softmax, and this model runs neither where the config applies. Set kv_cache=null."
            )
        for key, _ in found:
            if self.floats.pop(key, None) is not None:
                self.placed[key] = Placed(False, False)
        return found

    def _limited_weights(self) -> Iterator[tuple[str, int, Spec]]:
        """The weights whose codes must stay small. A depthwise kernel widens its operands, and cannot saturate."""
        for key, node in self.nodes.items():
            specs = self._specs(key)
            if key in self.floats or node.depthwise or node.kind not in ("conv", "linear", "matmul"):
                continue
            for slot in self.analysis.weights(node):
                weight = self._spec(Place(key, "weight", slot))
                if weight and specs.input_activation:
                    spec = self.config.target.limited(weight, specs.input_activation)
                    yield from [(key, slot, spec)] if spec != weight else ()

    def _float_reason(self, key: str) -> tuple[str, bool] | None:
        """Why the op is no site, and whether that is as intended."""
        node = self.nodes[key]
        reason = self.analysis.float_reason(key)
        if reason is not None:
            return reason, True
        if is_skipped(self._specs(key)):
            return SKIPPED if is_skipped(self.resolve(node.path, "linear")) else UNQUANTIZED, True
        if not (self._specs(key).input_activation or self._specs(key).output_activation) and self._reads_skipped(node):
            return SKIPPED, True
        if node.depthwise and needs_groups(self._specs(key).weight):
            return NO_GROUPS, True
        if node.outside:
            return OUTSIDE, False
        if not node.known:
            if self.config.follows_runtime and not any(map(self._is_own_parameter, node.operands)):
                return NO_KERNEL, True
            # A config that quantizes only around layers leaves the ops between them in float on purpose.
            return (NOT_IN_TABLE, False) if self._specs(key).output_activation else (UNQUANTIZED, True)
        return (node.unsupported, False) if node.unsupported else None

    def _reads_skipped(self, node: Node) -> bool:
        """Whether a module multiplies by the weight of a skipped layer inside it, without calling that layer."""
        owners = [(node.operands[slot].tensor or "").rpartition(".")[0] for slot in self.analysis.weights(node)]
        inner = [owner for owner in owners if node.path and owner.startswith(f"{node.path}.")]
        return bool(inner) and inner == owners and all(is_skipped(self.resolve(path, "linear")) for path in inner)

    def _is_own_parameter(self, operand: Operand) -> bool:
        return self.analysis.is_parameter(operand) and not self.analysis.is_activation(operand)

    def _sole_user(self, key: str) -> str | None:
        """The site that alone reads this one's result, as its only data and with nothing in between."""
        users = self.analysis.users.get(key, [])
        users = [user for user in users if user in self.analysis.deployed or self.nodes[user].outside]
        if key in self.floats or self.nodes[key].is_result or len(users) != 1:
            return None
        if self.floats.get(users[0], (UNQUANTIZED,))[0] != UNQUANTIZED:  # a ReLU can fuse where a lone one gets nothing
            return None
        operand = self.nodes[users[0]].operands[0]
        return users[0] if operand.direct and operand.sources == (key,) else None

    def _folded_norm(self, key: str) -> str | None:
        node = self.nodes[key]
        if not (node.kind in ("conv", "conv_transpose") or (node.kind == "linear" and node.rank == 2)):
            return None
        user = self._sole_user(key)
        spec = None if user is None or self.nodes[user].statistics is None else self._spec(Place(key, "weight", 1))
        if spec is None or spec.scale_dtype in BLOCK_SCALES:  # such a scale cannot take up the norm's gain
            return None
        biases = [operand for operand in node.operands if operand.role == "bias"]
        is_plain = self.analysis.weights(node) == [1] and all(bias.tensor is not None for bias in biases)
        return user if is_plain else None

    def _fused_activation(self, key: str) -> str | None:
        user = None if key in self.folds else self._sole_user(key)
        if user is None:
            return None
        head = self.layer_of.get(key, key)
        spec = self._specs(head).output_activation
        if spec is None or not (spec.mapping == "affine" or self.config.target.fuse_symmetric):
            return None
        return user if (self._kind(head), self._kind(user)) in self.config.target.fuse else None

    def _output_spec(self, key: str) -> Spec | None:
        """The last op of a fused group quantizes as its first would, unless a rule singles it out."""
        if key in self.folds or key in self.fusions or key in self.analysis.masked:
            return None
        if key in self.settled:
            return self.settled[key]
        spec, head = self._specs(key).output_activation, self._head(key)
        if head != key and spec in (None, self.config.output_activation):
            return self._specs(head).output_activation
        return spec

    def _add(self, identity: Hashable, name: str, spec: Spec, weight: WeightPlan | None = None) -> Hashable:
        self.quantizers.setdefault(identity, QuantizerPlan(name, spec, weight))
        return identity

    def _root(self, identity: Hashable) -> Hashable:
        while identity in self.shared:
            identity = self.shared[identity]
        return identity

    def _grid_of(self, operand: Operand) -> Hashable | None:
        grids = {self._root(self.grids.get(source)) for source in operand.sources}
        return grids.pop() if len(grids) == 1 else None

    def _plan_inputs(self, key: str, weights: list[int]) -> tuple[dict[int, Hashable], list[Hashable | None]]:
        """New quantizers by slot, and the grid of each data operand after them."""
        node, analysis = self.nodes[key], self.analysis
        added: dict[int, Hashable] = {}
        grids: list[Hashable | None] = []
        if key in self.layer_of or key in self.producer_of or key in analysis.units.ends:
            return added, grids
        for slot, operand in enumerate(node.operands):
            is_activation = analysis.is_activation(operand)
            if slot in weights or operand.role in ("mask", "other"):
                continue
            if operand.role in ("bias", "state") and not is_activation:
                continue
            is_table = not (is_activation or analysis.is_parameter(operand) or operand.role == "factor")
            if not weights and (is_table or analysis.is_masked(operand)):
                continue  # masks and position tables
            if slot == node.pole and not analysis.before_poles.isdisjoint(operand.sources):
                continue
            grid, place = self._grid_of(operand), Place(key, "input_activation", slot)
            spec = self._spec(place) if place in self.selected or not self._is_settled(key, slot) else None
            if (key, slot) in self.cached:
                grid, spec = None, spec if place in self.selected else self.cached[key, slot]
            if spec is not None and spec.group_size and not _sums_over_last_axis(node, slot):
                raise ConfigError(
                    f"input_activation.group_size makes groups along the last axis, and {self.names[key]} does not "
                    "sum over that. Give such groups only to linear layers, with a rule."
                )
            if spec is not None and (grid is None or spec.dynamic or not _same_grid(self.quantizers[grid].spec, spec)):
                # Readers of one tensor share a quantizer. Its slices may differ widely, so each view has its own.
                value = operand.sources if is_activation and operand.direct else (key, slot)
                name = f"{self.names[key]}.input{slot or ''}"
                grid = added[slot] = self._add(("input", value, spec), name, spec)
            grids.append(grid)
        return added, grids

    def _plan_weight(self, key: str, slot: int, spec: Spec) -> Hashable:
        node = self.nodes[key]
        operand = node.operands[slot]
        assert operand.layout is not None
        name = operand.tensor or f"{self.names[key]}.weight"
        statistics = self.nodes[self.folds[key]].statistics if key in self.folds else None
        weight = WeightPlan(operand.layout, weight_block(name, operand.layout, spec), operand.tensor, statistics)
        source = self._weight_source(key, slot)
        limited = self.limited.get(source)  # also for a table that is tied to such a layer
        if (
            limited
            and replace(limited, qmin=spec.qmin, qmax=spec.qmax) == spec
            and spec.bits <= 8
            and spec.qmax > limited.qmax
        ):
            spec = limited
        return self._add(("weight", source, weight, spec), name, spec, weight)

    def _weight_source(self, key: str, slot: int) -> Hashable:
        """Every call of a layer uses one set of codes, also where the layer computes its weight."""
        node = self.nodes[key]
        operand = node.operands[slot]
        if operand.tensor:
            return operand.tensor
        origins = frozenset(s for s in reachable(operand.sources, self.flow.sources) if s.startswith("#"))
        repeats = operand.direct or node.kind != "matmul"
        expression = split_number(node.line.expression)[0], *node.steps
        return node.path, expression, slot, origins, None if repeats else node.occurrence

    def _share(self, grids: Iterable[Hashable | None]) -> None:
        roots = list(dict.fromkeys(self._root(grid) for grid in grids if grid is not None))
        for root in roots[1:]:
            if self.quantizers[root].spec == self.quantizers[roots[0]].spec:
                self.shared[root] = roots[0]

    def _plan_site(self, key: str) -> _Draft:
        node, specs = self.nodes[key], self._specs(key)
        slots = self.analysis.weights(node)
        inputs, grids = self._plan_inputs(key, slots)
        wanted = {slot: self._spec(Place(key, "weight", slot)) for slot in slots}
        weights = {slot: self._plan_weight(key, slot, spec) for slot, spec in wanted.items() if spec is not None}
        site = _Draft(inputs, weights)

        spec = self._output_spec(key)
        grid = grids[0] if grids else None
        if node.kind in op_kinds.KEEPS_GRID and self._passes_on(key):
            spec = None
        if node.kind in op_kinds.KEEPS_GRID and grid is not None and self._may_keep(grid, spec):
            site.keeps = self.grids[key] = grid
        elif spec is not None:
            site.output = self.grids[key] = self._add(("output", key), self.names[key], spec)
            if self._kind(key) in self.config.target.share:
                self._share([*grids, self.grids[key]])

        biases = [slot for slot, operand in enumerate(node.operands) if operand.role == "bias"]
        if biases and len(weights) == 1 and not self.analysis.is_activation(node.operands[biases[0]]):
            site.bias_slot = biases[0]
        has_bias = site.bias_slot is not None or key in self.folds
        if has_bias and specs.bias == "int32" and grid is not None and self._has_bias_scale(grid, weights.values()):
            site.input_grid = grid
        return site

    def _may_keep(self, grid: Hashable, spec: Spec | None) -> bool:
        kept = self.quantizers[grid].spec
        return not kept.dynamic and (spec is None or (spec.scale is None and _same_grid(kept, spec)))

    def _has_bias_scale(self, grid: Hashable, weights: Iterable[Hashable]) -> bool:
        """Whether input scale × weight scale is one fixed number per output channel."""
        (weight,) = (self.quantizers[identity] for identity in weights)
        assert weight.weight is not None
        per_channel = weight.weight.scale_shape in ((), weight.weight.layout.channels)
        is_integer = weight.spec.format == self.quantizers[grid].spec.format == "int"
        return per_channel and is_integer and not (self.quantizers[grid].spec.dynamic or weight.spec.dynamic)

    def _finish_site(self, key: str, draft: _Draft, numbers: dict[Hashable, int]) -> SitePlan:
        def number(identity: Hashable | None) -> int | None:
            return None if identity is None else numbers[self._root(identity)]

        follower, layer = self.folds.get(key) or self.fusions.get(key), self.layer_of.get(key)
        is_idle = draft == _Draft() and follower is None and layer is None
        idle_reason = MASK_REASON if key in self.analysis.masked else SKIPPED if key in self.settled else UNQUANTIZED
        reason, intended = self.floats.get(key, (idle_reason if is_idle else None, True))
        return SitePlan(
            self.names[key],
            self._kind(key),
            key,
            inputs={slot: numbers[self._root(identity)] for slot, identity in draft.inputs.items()},
            weights={slot: numbers[self._root(identity)] for slot, identity in draft.weights.items()},
            output=number(draft.output),
            keeps=number(draft.keeps),
            input_grid=number(draft.input_grid),
            bias_slot=draft.bias_slot,
            bias=None if draft.bias_slot is None else self.nodes[key].operands[draft.bias_slot].tensor,
            folded_into=None if layer is None else self.index[layer],
            fused_with=None if follower is None else self.index[follower],
            float_reason=reason,
            intended=intended,
        )

    def plan(self, parameters: Iterable[str]) -> Plan:
        drafts = {key: self._plan_site(key) for key in self.nodes if key not in self.floats}
        kept = [identity for identity in self.quantizers if identity not in self.shared]
        numbers = {identity: number for number, identity in enumerate(kept)}
        sites = [self._finish_site(key, drafts.get(key, _Draft()), numbers) for key in self.nodes]
        quantizers = _with_unique_names([self.quantizers[identity] for identity in kept])
        return Plan(quantizers, tuple(sites), self._float_parameters(parameters, sites))

    def _float_parameters(self, parameters: Iterable[str], sites: list[SitePlan]) -> dict[str, str]:
        quantized: list[str] = []
        reasons: dict[str, str] = {}
        for site, node in zip(sites, self.nodes.values(), strict=True):
            layer = site if site.folded_into is None else sites[site.folded_into]
            for slot, operand in enumerate(node.operands):
                is_bias = slot == site.bias_slot or site.folded_into is not None
                if self.analysis.is_activation(operand):
                    # Parameters can be among its values: a mask token, or the rows that an integer input picks.
                    own = [source for source in operand.sources if source.startswith(PARAMETER)]
                    quantized.extend(own if slot in site.inputs else ())
                    reasons.update(dict.fromkeys(own, site.float_reason or UNQUANTIZED))
                    continue
                if slot in site.inputs or slot in site.weights or (is_bias and layer.input_grid is not None):
                    quantized.extend(operand.sources)
                elif site.node in self.analysis.activations:
                    reason = site.float_reason or _float_operand_reason(site, node, slot, is_bias)
                    reasons.update(dict.fromkeys(reachable(operand.sources, self.flow.sources), reason))
        covered = reachable(quantized, self.flow.sources)
        return {
            name: reasons.get(PARAMETER + name, NEVER_RAN) for name in parameters if PARAMETER + name not in covered
        }


def _float_operand_reason(site: SitePlan, node: Node, slot: int, is_bias: bool) -> str:
    if is_bias:
        return "part of a float bias"
    if node.operands[slot].role in ("weight", "factor"):
        return "the config gives this layer no weight quantizer"
    return f"the gains and biases of {site.kind} stay in float"


def _with_unique_names(quantizers: list[QuantizerPlan]) -> tuple[QuantizerPlan, ...]:
    seen: Counter[str] = Counter()
    named = []
    for quantizer in quantizers:
        seen[quantizer.name] += 1
        count = seen[quantizer.name]
        named.append(quantizer if count == 1 else replace(quantizer, name=f"{quantizer.name}#{count}"))
    return tuple(named)
