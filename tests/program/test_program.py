"""The traced program by itself, with no renderer: its types, its shape and its meaning."""

import numpy as np
import pytest
from keras import ops

import keras_sparse_opt as kso
from catalog import ASKED_FOR, every_variant, make
from helpers import array, assert_close, plans, table
from keras_sparse_opt.program.nodes import COMPARISONS, Op
from keras_sparse_opt.program.trace import trace
from keras_sparse_opt.rules.formula import Formula
from oracle import Oracle

pytestmark = pytest.mark.only("torch")  # a program is the same on every backend

_NUMPY = {Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor}


def traced(update, *state, dtype="float32", row_mean=None, **options):
    return trace(Formula(kso.Rule(update, state, row_mean=row_mean), dtype, **options))


def nodes_of(program, op):
    return [node for node in program.nodes if node.op is op]


def interpret(program, arrays, gradient, scalars):
    """A renderer in NumPy for rows of a matrix. Like any other, it reads the nodes alone."""
    values = []
    for op, dtype, _, operands, detail in program.nodes:
        inputs = [values[index] for index in operands]
        if op in (Op.CONSTANT, Op.SCALAR, Op.LOAD, Op.GRADIENT):
            source = {Op.SCALAR: scalars, Op.LOAD: arrays}.get(op)
            value = source[detail] if source else gradient if op is Op.GRADIENT else detail
        elif op in (Op.CAST, Op.ROW_MEAN):
            value = inputs[0] if op is Op.CAST else inputs[0].mean(1, keepdims=True)
        else:
            value = (_NUMPY.get(op) or getattr(np, op.value))(*inputs)
            assert value.dtype == dtype
        values.append(np.asarray(value, dtype))
    return [values[output.node] for output in program.arrays]


def assert_well_formed(program):
    used = {output.node for output in program.arrays}
    for index, node in enumerate(program.nodes):
        operands = [program.nodes[each] for each in node.operands]
        used.update(node.operands)
        assert all(each < index for each in node.operands)
        dtypes = [operand.dtype for operand in operands]
        if node.op is Op.WHERE:
            assert dtypes == ["bool", node.dtype, node.dtype]
        elif node.op in COMPARISONS:
            assert (node.dtype, dtypes[0]) == ("bool", dtypes[1])
        elif node.op not in (Op.CAST, Op.VIEW):
            assert set(dtypes) <= {node.dtype}
        if operands:
            assert node.uniform == (node.op is Op.ROW_MEAN or all(o.uniform for o in operands))
    assert used == set(range(len(program.nodes)))
    assert len(set(program.nodes)) == len(program.nodes)
    assert all(program.nodes[output.node].uniform for output in program.arrays if output.per_row)


@every_variant
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_every_rule_is_well_formed(variant, dtype):
    optimizer = make(variant, lazy=False, weight_decay=0.1)
    optimizer.build([table(dtype=dtype)])
    program = trace(plans(optimizer)[0].formula)
    assert_well_formed(program)
    assert program.nodes[program.arrays[0].node].dtype == program.dtype
    assert bool(nodes_of(program, Op.COLUMN)) == (dtype == "bfloat16")


@every_variant
def test_every_rule_means_what_the_oracle_does(variant):
    weights, gradient = np.random.default_rng(0).uniform(-1, 1, (2, 4, 3))
    optimizer, variable = make(variant), table(weights)
    optimizer.build([variable])
    names = (formula := plans(optimizer)[0].formula).scalar_names
    scalars = optimizer._updater.parameters.scalars(names, "float32")
    arrays = [array(v).reshape(4, -1) for v in (variable, *optimizer.state_of(variable).values())]
    new = interpret(trace(formula), arrays, gradient, [float(scalars[name]) for name in names])
    oracle = Oracle(*ASKED_FOR[optimizer], array(variable))
    oracle.dense_step(gradient)
    assert_close(new[0], oracle.w)
    for declared, value in zip(formula.arrays[1:], new[1:], strict=True):
        assert_close(value, oracle.state.get(declared.name, 1))  # a counter holds the step


def test_scalars_stay_float64_until_they_meet_a_weight():
    program = traced(lambda w, gradient, beta: w - (1 - beta) * gradient)
    assert [(node.op.value, node.dtype, node.uniform) for node in program.nodes] == [
        ("load", "float32", False),
        ("gradient", "float32", False),
        ("scalar", "float64", True),
        ("constant", "float64", True),
        ("subtract", "float64", True),
        ("cast", "float32", True),
        ("multiply", "float32", False),
        ("subtract", "float32", False),
    ]


@pytest.mark.parametrize(("constant", "dtype"), [(2, "int32"), (2.0, "int32"), (0.5, "float64")])
def test_a_whole_constant_beside_an_integer_is_an_integer(constant, dtype):
    program = traced(lambda w, gradient: ops.cast(w, "int32") * constant)
    assert [node.dtype for node in nodes_of(program, Op.MULTIPLY)] == [dtype]


def test_what_follows_from_a_rows_mean_is_uniform():
    program = traced(
        lambda w, total, gradient, row_mean: (w / ops.sqrt(total + row_mean), total + row_mean),
        kso.State("total", per="row"),
        row_mean=lambda gradient: gradient * gradient,
        row_wise=True,
    )
    uniform = {node.op.value: node.uniform for node in program.nodes if node.operands}
    assert uniform == {"multiply": 0, "row_mean": 1, "add": 1, "sqrt": 1, "divide": 0}
    assert [output.per_row for output in program.arrays] == [False, True]


def test_repeated_and_unused_work_is_left_out():
    def wasteful(w, gradient):
        ops.exp(gradient)
        return w * gradient + w * gradient

    def thrifty(w, gradient):
        product = w * gradient
        return product + product

    assert traced(wasteful) == traced(thrifty)
    assert len(traced(thrifty).nodes) == 4


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda w, m, gradient: (w if w > 0 else -w, m), "branches on a number"),
        (lambda w, m, gradient: ((w > 0) + (w < 1), m), "no add of bool"),
        (lambda w, m, gradient: (w & w, m), "no and of float32"),
        (lambda w, m, gradient: (ops.where(w, w, w), m), "no bool"),
        (lambda w, m, gradient: (ops.cast(w, "float16"), m), "no cast to float16"),
        (lambda w, m, gradient: (ops.erf(w), m), r"no keras\.ops\.erf"),
        (lambda w, m, gradient: (w + np.ones(3), m), "expected a number"),
        (lambda w, m, gradient: (w, m + gradient), "per-row state depends on single elements"),
    ],
)
def test_what_a_program_cannot_hold_is_refused(update, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        traced(update, kso.State("m", per="row"), row_wise=True)
