"""The kernels of a program compiled for a GPU, with the bytes and arithmetic of each, read from its HLO."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

# What an H100 sustains. docs/performance.md compares the resulting estimates with measured steps.
BYTES_PER_MS = 2.8e9
FLOPS_PER_MS = {"matmul": 750e9, "conv": 550e9, "attention": 350e9, "other": math.inf}
LAUNCH_MS = 0.002

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_VIEWS = {"parameter", "bitcast", "reshape", "transpose"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # They work in place. The position of the update.


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) / 8 if bits else 1

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    results: list[Array]
    opcode: str
    operands: list["Instruction"]
    attributes: str

    @property
    def bytes(self) -> float:
        return sum(array.size * array.itemsize for array in self.results)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Launch(NamedTuple):
    """One kernel, which runs `count` times. `kind` is one of `device_time.CLASSES`."""

    name: str
    kind: str
    count: int
    bytes: float
    flops: float
    operand_itemsize: float
    signature: str
    source: str

    @property
    def ms(self) -> float:
        """A roofline estimate: the time for its bytes or for its arithmetic, whichever is longer."""
        arithmetic = self.flops * self.operand_itemsize / 2 / FLOPS_PER_MS[self.kind]
        return self.count * (LAUNCH_MS + max(self.bytes / BYTES_PER_MS, arithmetic))


def launches(hlo: str) -> list[Launch]:
    """A loop's body counts once for each trip, if XLA knows how many. Only a first or true branch counts."""
    computations = _parse(hlo)

    def walk(name: str, count: int) -> Iterator[Launch]:
        for op in computations[name]:
            if op.opcode == "while":
                trips = int(op.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
                yield from walk(op.attribute(r"body=%([\w.-]+)"), count * trips)
            elif op.opcode == "conditional":
                first = r"(?:branch_computations=\{|true_computation=)%([\w.-]+)"
                yield from walk(op.attribute(first), count)
            elif op.opcode in ("call", "async-start"):
                yield from walk(op.attribute(r"(?:to_apply|calls)=%([\w.-]+)"), count)
            elif op.opcode not in _FREE and not op.opcode.endswith("-done") and not _allocates(op):
                fused = computations.get(op.attribute(r"calls=%([\w.-]+)"), [])
                if dots := [inner for inner in fused if inner.opcode == "dot"]:
                    yield from _matmul_fusion(op, fused, dots[0], count)
                else:
                    yield _launch(op, fused, count)

    return list(walk("ENTRY", 1))


def _parse(hlo: str) -> dict[str, list[Instruction]]:
    computations = {}
    for entry, computation, body in re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S):
        ops: dict[str, Instruction] = {}
        lines = re.findall(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z\d-]*)\((.*?)\)(.*)", body, re.M)
        for name, results, opcode, operands, attributes in lines:
            arrays = [
                Array(dtype, tuple(map(int, filter(None, dims.split(",")))))
                for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", results)
            ]
            inputs = [ops[operand] for operand in re.findall(r"%([\w.-]+)", operands)]
            ops[name] = Instruction(name, arrays, opcode, inputs, attributes)
        computations[entry.strip() or computation] = list(ops.values())
    return computations


def _allocates(op: Instruction) -> bool:
    return 'custom_call_target="AllocateBuffer"' in op.attributes


def _launch(op: Instruction, fused: list[Instruction], count: int) -> Launch:
    if library := [inner for inner in fused if inner.opcode == "custom-call"]:
        return _launch(library[0], [], count)  # On slices of larger arrays.
    target = op.attribute(r'custom_call_target="([^"]*)"')
    operands = list(dict.fromkeys(op.operands))
    inputs, results = [x.results[0] for x in operands if x.results], op.results
    kind, flops = "conv" if "ampjax_projection" in op.attributes and target else "other", 0.0
    if target.startswith("__cu"):
        results = results[:-1]  # The last is the library's workspace.
        kind, flops = _arithmetic(op, target)
    elif target and "ampjax_attention" in op.attributes:
        kind = "attention"
    elif target and "ampjax_epilogue" in op.attributes:
        kind, flops = "matmul", 2 * inputs[0].shape[0] * inputs[1].size
    moved = _fused_bytes(fused) if fused else sum(x.size * x.itemsize for x in (*inputs, *results))
    large = [[x for x in arrays if x.size * x.itemsize * 200 > moved] for arrays in (inputs, results)]
    signature = " -> ".join(" ".join(map(str, arrays)) for arrays in large)
    itemsize = inputs[0].itemsize if inputs else 0
    return Launch(op.name, kind, count, moved, flops, itemsize, signature, op.attribute(r'op_name="([^"]*)"'))


def _matmul_fusion(
    op: Instruction, fused: list[Instruction], dot: Instruction, count: int
) -> Iterator[Launch]:
    """Where arithmetic bounds a matmul, cuBLAS is taken to win, and what was fused with it runs apart."""
    lhs = dot.operands[0].results[0]
    axes = dot.attribute(r"lhs_contracting_dims=\{([\d,]*)\}").split(",")
    flops = 2 * dot.results[0].size * math.prod(lhs.shape[int(axis)] for axis in axes if axis)
    whole = _launch(op, fused, count)._replace(kind="matmul", flops=flops, operand_itemsize=lhs.itemsize)
    if whole.ms == whole._replace(flops=0).ms:
        yield whole
        return
    yield whole._replace(bytes=0)
    for operand in dot.operands:
        needed = {operand}
        for inner in reversed(fused):
            needed.update(inner.operands if inner in needed else ())
        if any(inner.opcode not in _VIEWS for inner in needed):
            moved = _fused_bytes([inner for inner in fused if inner in needed])
            yield Launch(
                "before_matmul", "other", count, moved, 0, 0, f"-> {operand.results[0]}", whole.source
            )


def _arithmetic(op: Instruction, target: str) -> tuple[str, float]:
    first, second, result = op.operands[0].results[0], op.operands[1].results[0], op.results[0]
    if "cublas" in target:
        axes = json.loads(op.attribute(r'"lhs_contracting_dimensions":(\[[^\]]*\])'))
        return "matmul", 2 * result.size * math.prod(first.shape[int(axis)] for axis in axes)
    if "fmha" in target:
        products = (5 if "Backward" in target else 2) / (2 if '"CAUSAL"' in op.attributes else 1)
        return "attention", products * 2 * first.size * second.shape[1]
    # The three forms of a convolution do the same arithmetic on the same arrays, in different roles.
    roles = {"BackwardInput": (first, second), "BackwardFilter": (second, result)}
    output, kernel = roles.get(target.removeprefix("__cudnn$conv"), (result, second))
    features = kernel.shape[op.attribute(r"dim_labels=\w+_(\w+)->").index("o")]
    return "conv", 2 * output.size * kernel.size / features


def _fused_bytes(body: list[Instruction]) -> float:
    """An operand that is only sliced is read in part, and one that is updated is written in part."""
    users: dict[Instruction, list[Instruction]] = {op: [] for op in body}
    for op in body:
        for operand in op.operands:
            users[operand].append(op)

    def read(op: Instruction) -> float:
        """The share of an array that is read."""
        share = 0.0
        for user in users[op]:
            if user.opcode in _UPDATES and user.operands[0] is op:
                continue
            if user.opcode in _PARTIAL_READS and user.operands[0] is op:
                share += user.bytes / op.bytes
            else:
                share += read(user) if user.opcode in ("bitcast", "convert") and users[user] else 1
        return min(share, 1)

    def written(op: Instruction) -> float:
        if op.opcode in ("tuple", "bitcast"):
            return sum(map(written, op.operands))
        return op.operands[_UPDATES[op.opcode]].bytes if op.opcode in _UPDATES else op.bytes

    return written(body[-1]) + sum(
        op.bytes * read(op) for op in body if op.opcode == "parameter" and op.bytes
    )
