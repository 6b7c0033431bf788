"""The typed program: all that a renderer needs to know of a formula."""

import enum
from typing import NamedTuple


class Op(enum.Enum):
    """A node's operation. Where `keras.ops` has the name, it has that meaning."""

    # Inputs, which have no operands.
    CONSTANT = "constant"  # `detail` is the value
    SCALAR = "scalar"  # `detail` is an index into the formula's `scalar_names`
    LOAD = "load"  # the old value of an array; `detail` is an index into `Program.arrays`
    GRADIENT = "gradient"  # with its repeats summed
    SALT = "salt"
    ROW = "row"  # the row's id
    COLUMN = "column"  # the element's place in its row

    # The only operations whose operands may be of different dtypes, or not of the result's.
    RECALL = "recall"  # a number of the history, which is read as flat, at an int32 index
    CAST = "cast"
    VIEW = "view"  # the same 32 bits
    WHERE = "where"  # its first operand is a bool
    LESS = "less"
    LESS_EQUAL = "less_equal"
    GREATER = "greater"
    GREATER_EQUAL = "greater_equal"
    EQUAL = "equal"
    NOT_EQUAL = "not_equal"

    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    MAXIMUM = "maximum"  # a NaN on either side comes through
    MINIMUM = "minimum"

    # On floats alone.
    DIVIDE = "divide"
    POWER = "power"
    ABS = "abs"
    SIGN = "sign"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    FLOOR = "floor"
    ROW_MEAN = "row_mean"

    # On integers, and the first three on bools.
    AND = "and"
    OR = "or"
    XOR = "xor"
    RIGHT_SHIFT = "right_shift"  # it keeps the sign


COMPARISONS = {
    Op.LESS: "<",
    Op.LESS_EQUAL: "<=",
    Op.GREATER: ">",
    Op.GREATER_EQUAL: ">=",
    Op.EQUAL: "==",
    Op.NOT_EQUAL: "!=",
}


class Node(NamedTuple):
    """One value of a program, with the operation that gives it.

    Attributes:
        dtype: "bool", "int32", "float32" or "float64". Nothing is promoted without a `CAST`.
        uniform: It is the same for all elements of a row, so it may be computed once a row.
        operands: The indices of earlier nodes.
    """

    op: Op
    dtype: str
    uniform: bool
    operands: tuple[int, ...] = ()
    detail: float = 0


class Output(NamedTuple):
    """The weight, or a piece of its state.

    Attributes:
        node: Its new value, in the dtype in which its `LOAD` gives the old one. How an array is
            stored is the renderer's business: a 16-bit one is widened and narrowed.
        per_row: It holds one number a row. Its node is then uniform.
    """

    node: int
    per_row: bool


class Program(NamedTuple):
    """One row's step. It holds plain values alone, so equal programs share their machine code.

    Attributes:
        nodes: Each is needed, and none comes twice.
        arrays: The weight, then its state. All are read before any is written.
        dtype: That of the gradient and of the arithmetic on weights.
        in_place: If false the program only reads. `arrays` then has the weight alone, whose new
            value goes to the caller, and a `LOAD` may name state that isn't listed.
    """

    nodes: tuple[Node, ...]
    arrays: tuple[Output, ...]
    dtype: str
    in_place: bool = True
