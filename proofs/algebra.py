"""Calculus and identities for matrices of any size.

Sympy differentiates a matrix expression with symbolic dimensions, but it cannot tell that two
expressions with inverses are equal. `proved` does that by rewriting, with nothing but the rules of
matrix sums and products, AA⁻¹ = A⁻¹A = I, and the hypotheses that it is given.
"""

import heapq
from functools import reduce
from itertools import count, product

import sympy as sp

PATIENCE = 400
"""The rewriting rules that `proved` derives before it gives up."""


class Symmetric(sp.MatrixSymbol):
    """A matrix that equals its transpose."""

    def _eval_transpose(self):
        return self


def square(v):
    """‖v‖², as a 1×1 matrix."""
    return v.T * v


def gradient(objective, theta):
    return objective.diff(theta).doit()


def hessian(objective, theta):
    """The A of a quadratic objective, whose gradient is Aθ + b."""
    slope = gradient(objective, theta)
    terms = [term for term in sp.MatAdd.make_args(slope.expand()) if term.has(theta)]
    matrix = sp.MatAdd(*(term.xreplace({theta: sp.Identity(theta.rows)}) for term in terms)).doit()
    assert proved(slope, matrix * theta + at_zero(slope, theta)), "The objective is not quadratic."
    return matrix


def stationary(objective, theta):
    """Solve ∇objective = 0 for θ. The answer is the only one wherever its inverse exists."""
    return -sp.Inverse(hessian(objective, theta)) * at_zero(gradient(objective, theta), theta)


def at_zero(expression, theta):
    return expression.subs(theta, sp.ZeroMatrix(*theta.shape)).doit()


def proved(left, right=0, given=()):
    """Whether left = right follows, for all sizes, if each expression in `given` is zero.

    True is a proof, wherever the inverses exist. False only says that none was found, so a wrong
    formula is rejected with a counterexample instead.
    """
    claim = left if right == 0 else sp.MatAdd(left, -right)
    algebra = _Algebra(claim, *given)
    rest = algebra.read(claim)
    for hypothesis, transposed in product(given, (False, True)):
        algebra.assume(algebra.read(hypothesis, transposed))
    while rest := algebra.reduced(rest):
        if not algebra.learn():
            return False
    return True


def _order(word):
    return len(word), word


def _sum(*polynomials):
    total = {}
    for polynomial in polynomials:
        for word, c in polynomial.items():
            total[word] = total[word] + c if word in total else c
    return {word: c for word, c in total.items() if c}


def _product(a, b):
    return _sum(*({u + v: c * e for v, e in b.items()} for u, c in a.items()))


def _between(before, polynomial, after, factor):
    return {before + word + after: factor * c for word, c in polynomial.items()}


class _Algebra:
    """Polynomials {word: coefficient} in letters that do not commute, and what is known of them.

    Each matrix, transpose and inverse is one letter. A polynomial known to be zero becomes a rule
    that replaces its largest word by the rest, and two rules that overlap give a new zero. This is
    Buchberger's algorithm; every step keeps the value of every polynomial.
    """

    def __init__(self, *expressions):
        scalars = set().union(*(e.atoms(sp.Symbol) for e in expressions))
        self.field = sp.QQ.frac_field(sp.Dummy(), *sorted(scalars, key=str))
        self.one, self.divisors = self.field.one, set()
        self.letters, self.rules, self.zeros, self.tickets, self.spent = {}, {}, [], count(), 0

    def read(self, e, transposed=False):
        if not e.is_Matrix:
            scalar = self.field.from_sympy(e)
            self.divisors.update(factor for factor, _ in scalar.denom.factor_list()[1])
            return _sum({(): scalar})
        match e:
            case sp.ZeroMatrix():
                return {}
            case sp.Identity():
                return {(): self.one}
            case sp.MatrixSymbol():
                return self.letter((e, transposed and not isinstance(e, Symmetric)))
            case sp.Transpose():
                return self.read(e.arg, not transposed)
            case sp.Inverse():
                return self.inverse(self.read(e.arg, transposed), e.rows)
            case sp.MatPow() if e.exp.is_Integer:
                base = e.base if e.exp > 0 else sp.Inverse(e.base)
                return reduce(_product, [self.read(base, transposed)] * abs(e.exp), {(): self.one})
            case sp.MatAdd():
                return _sum(*(self.read(term, transposed) for term in e.args))
            case sp.MatMul():
                factors = [self.read(factor, transposed) for factor in e.args]
                return reduce(_product, factors[::-1] if transposed else factors)
        raise TypeError(f"Cannot read {e}.")

    def letter(self, name):
        return {(self.letters.setdefault(name, len(self.letters)),): self.one}

    def inverse(self, matrix, size):
        name = frozenset(matrix.items()), size
        known, letter = name in self.letters, self.letter(name)
        if not known:
            self.assume(_sum(_product(matrix, letter), {(): -self.one}))
            self.assume(_sum(_product(letter, matrix), {(): -self.one}))
        return letter

    def assume(self, zero):
        if zero:
            heapq.heappush(self.zeros, (max(map(len, zero)), next(self.tickets), zero))

    def reduced(self, polynomial):
        """Apply the rules until none fits."""
        done, rest = {}, dict(polynomial)
        while rest:
            word = max(rest, key=_order)
            c, size = rest.pop(word), len(word)
            spans = ((i, j) for i in range(size) for j in range(i + 1, size + 1))
            if span := next(((i, j) for i, j in spans if word[i:j] in self.rules), None):
                i, j = span
                rest = _sum(rest, _between(word[:i], self.rules[word[i:j]], word[j:], c))
            else:
                done[word] = c
        return done

    def nonzero(self, scalar):
        """Whether a rule may divide by it: its factors cannot be 0, or the claim divides too."""
        factors = (factor for factor, _ in scalar.numer.factor_list()[1])
        return all(f in self.divisors or f.as_expr().is_nonzero for f in factors)

    def learn(self):
        """Turn the simplest new zero into a rule; False if there is none, or patience is out."""
        zero = {}
        while self.zeros and not zero:
            zero = self.reduced(heapq.heappop(self.zeros)[2])
        self.spent += 1
        if not zero or self.spent > PATIENCE:
            return False
        head = max(zero, key=_order)
        lead = zero.pop(head)
        if not self.nonzero(lead):
            return True
        for other in list(self.rules):
            if any(other[i : i + len(head)] == head for i in range(len(other))):
                self.assume(_sum(self.rules.pop(other), {other: -self.one}))
        self.rules[head] = _between((), zero, (), -1 / lead)
        for a, b in dict.fromkeys(
            p for other in self.rules for p in ((head, other), (other, head))
        ):
            for k in range(1, min(len(a), len(b))):
                if a[-k:] == b[:k]:
                    first = _between((), self.rules[a], b[k:], self.one)
                    self.assume(_sum(first, _between(a[:-k], self.rules[b], (), -self.one)))
        return True
