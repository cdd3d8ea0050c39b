"""The small changes that bench/mutate.py makes inside functions."""

import ast
from copy import copy
from typing import NamedTuple

_PAIRS = [
    *[(ast.Add, ast.Sub), (ast.Mult, ast.Div), (ast.BitAnd, ast.BitOr), (ast.And, ast.Or)],
    *[(ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn)],
    *[(ast.Lt, ast.GtE), (ast.Gt, ast.LtE)],
    *[("min", "max"), ("minimum", "maximum"), ("argmin", "argmax"), ("any", "all")],
]
OPPOSITE = dict(_PAIRS) | {b: a for a, b in _PAIRS}
OPPOSITE |= dict.fromkeys([ast.FloorDiv, ast.Pow, ast.MatMult], ast.Mult)
BOUNDARY = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
DROPPED = {"abs", "sqrt", "square", "exp", "log", "sort", "sorted"}


class Mutant(NamedTuple):
    file: str
    statement: int  # the line on which its statement starts
    number: int  # among the changes of that file
    text: str

    def __str__(self):
        return f"{self.file}:{self.statement}\t{self.text}"


def _with(node, **fields):
    vars(node := copy(node)).update(fields)
    return node


def _variants(node):
    """What a node may be replaced by."""
    match node:
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield ast.Constant(2 * value if value and isinstance(value, float) else value + 1)
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.BoolOp(op=op) if type(op) in OPPOSITE:
            yield _with(node, op=OPPOSITE[type(op)]())
        case ast.Compare(ops=ops):
            for i, op in enumerate(ops):
                for table in filter(lambda table: type(op) in table, (OPPOSITE, BOUNDARY)):
                    yield _with(node, ops=[*ops[:i], table[type(op)](), *ops[i + 1 :]])
        case ast.UnaryOp(operand=inner) | ast.Attribute(attr="T", value=inner):
            yield inner
        case ast.Call(func=ast.Attribute(attr="copy", value=inner), args=[]):
            yield inner
        case ast.Call(func=(ast.Name(id=name) | ast.Attribute(attr=name)) as function):
            if name in OPPOSITE:
                yield _with(node, func=_with(function, id=OPPOSITE[name], attr=OPPOSITE[name]))
            elif name in DROPPED and node.args:
                yield node.args[0]
        case ast.Raise() | ast.Expr(value=ast.Call()):
            yield ast.If(ast.Constant(False), [node], [])  # keeps the function's free variables


def _places(node, statement=None, inside=False):
    """(parent, field, child, line) in the bodies of functions, but for messages and annotations."""
    for field, value in ast.iter_fields(node):
        within = inside or (isinstance(node, ast.FunctionDef) and field == "body")
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns", "exc"):
                line = child.lineno if isinstance(child, ast.stmt) else statement
                if within:
                    yield node, field, child, line
                yield from _places(child, line, within)


def _changes(tree):
    return [(*place, new) for place in _places(tree) for new in _variants(place[2])]


def mutants(source, file):
    for number, (_, _, old, line, new) in enumerate(_changes(ast.parse(source))):
        after = "nothing" if isinstance(new, ast.If) else ast.unparse(new)
        yield Mutant(file, line, number, f"{ast.unparse(old)} → {after} (column {old.col_offset})")


def mutated(source, mutant):
    """The tree of a file with one change."""
    parent, field, old, _, new = _changes(tree := ast.parse(source))[mutant.number]
    value = getattr(parent, field)
    setattr(parent, field, new if value is old else [new if v is old else v for v in value])
    return tree


def instrumented(source, file):
    """The tree of a file in which each statement first calls `_reached("file:line")`."""
    for parent, field, child, line in list(_places(tree := ast.parse(source))):
        if isinstance(child, ast.stmt):
            call = ast.Call(ast.Name("_reached", ast.Load()), [ast.Constant(f"{file}:{line}")], [])
            body = getattr(parent, field)
            body.insert(body.index(child), ast.copy_location(ast.Expr(call), child))
    return tree
