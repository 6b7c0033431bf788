"""Reads XLA's optimised programs."""

import math
import re

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?[\w.\-]+ = (\(.*?\)|\S+) ([\w\-]+)\((.*)$", re.M)
_IN_PLACE = {
    "parameter", "get-tuple-element", "tuple", "bitcast", "scatter", "dynamic-update-slice",
    "while", "conditional", "custom-call", "call",
}  # fmt: skip


def _computations(text):
    found = re.findall(r"^(ENTRY )?%?([\w.\-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)
    return {name: body for _, name, body in found}, next(name for entry, name, _ in found if entry)


def _elements(shape):
    sizes = re.findall(r"\[([\d,]*)\]", shape)
    return max((math.prod(int(n) for n in size.split(",") if n) for size in sizes), default=0)


def large_results(text, elements, skip_loops=False):
    """The instructions that write a new buffer of at least that many elements."""
    computations, entry = _computations(text)

    def walk(name):
        for shape, opcode, rest in _INSTRUCTION.findall(computations[name]):
            called = re.findall(r"(?:calls|body|to_apply)=\{?%?([\w.\-]+)", rest)
            if opcode == "fusion":
                root = computations[called[0]].split("ROOT")[1]
                opcode = _INSTRUCTION.match(root)[2]
            elif opcode == "conditional" and not skip_loops:
                branches = re.findall(r"_computations?=(\{.*?\}|[^,]+)", rest)
                for branch in re.findall(r"[\w.\-]+", " ".join(branches)):
                    yield from walk(branch)
            elif opcode in ("while", "call") and not (opcode == "while" and skip_loops):
                yield from walk(called[0])
            if opcode not in _IN_PLACE and _elements(shape) >= elements:
                yield f"{opcode} {shape}"

    return list(walk(entry))


def _collectives(text):
    names = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
    return [shape for shape, op, _ in _INSTRUCTION.findall(text) if op.startswith(names)]


def collective_sizes(text):
    """The elements in the largest result of each collective."""
    return list(map(_elements, _collectives(text)))


def floats_sent(text):
    """The floats in all results of all collectives."""
    return sum(map(_elements, re.findall(r"f\d+\[[\d,]*\]", " ".join(_collectives(text)))))


def executed(text):
    """The opcode of each instruction at the top of the program that the device has to run."""
    computations, entry = _computations(text)
    free = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast"}
    return [op for _, op, _ in _INSTRUCTION.findall(computations[entry]) if op not in free]
