"""A thin layer over llvmlite in which kernels read like the loops that they become.

`with code.loop(n) as i` emits a loop. A Python `for` runs while emitting, and so unrolls.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from keras_gates.compiler.cpu.codegen.target import Target

I8, I32, I64, POINTER = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()


def _scalar(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _arithmetic(on_integers: str, on_reals: str = "", swap: bool = False) -> Callable[..., "Value"]:
    def emit(self: "Value", other: "Value | float") -> "Value":
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        if self.is_integer:
            return Value(self.code, getattr(self.code.builder, on_integers)(a.raw, b.raw))
        operation = getattr(self.code.builder, on_reals)
        return Value(self.code, operation(a.raw, b.raw, flags=["contract"]))

    return emit


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def emit(self: "Value", other: "Value | float") -> "Value":
        builder = self.code.builder
        compare = builder.icmp_signed if self.is_integer else builder.fcmp_ordered
        return Value(self.code, compare(symbol, self.raw, self.like(other).raw))

    return emit


class Value:
    """An integer, a real or a truth value, alone or in a vector."""

    def __init__(self, code: "Code", raw: ir.Value) -> None:
        self.code, self.raw = code, raw
        self.is_integer = isinstance(_scalar(raw.type), ir.IntType)

    def like(self, other: "Value | float") -> "Value":
        """`other` in this value's type."""
        if isinstance(other, Value):
            return other
        return self.code.constant(other, self.raw.type)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swap=True)
    __mod__ = _arithmetic("srem")
    __truediv__ = __floordiv__ = _arithmetic("sdiv", "fdiv")
    __rtruediv__ = _arithmetic("sdiv", "fdiv", swap=True)
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        builder = self.code.builder
        return Value(self.code, (builder.neg if self.is_integer else builder.fneg)(self.raw))

    def __invert__(self) -> "Value":
        return Value(self.code, self.code.builder.xor(self.raw, self.like(1).raw))

    def __abs__(self) -> "Value":
        return self.code.intrinsic("fabs", self)

    def pick(self, then: "Value | float", otherwise: "Value | float") -> "Value":
        """`then` where this truth value holds. At least one side must be a Value."""
        typed = then if isinstance(then, Value) else otherwise
        assert isinstance(typed, Value)
        sides = typed.like(then).raw, typed.like(otherwise).raw
        return Value(self.code, self.code.builder.select(self.raw, *sides))

    def at_most(self, bound: "Value | float") -> "Value":
        """The smaller of the two. A NaN in `self` stays."""
        return (self > bound).pick(bound, self)

    def at_least(self, bound: "Value | float") -> "Value":
        return (self < bound).pick(bound, self)

    def convert(self, instruction: str, kind: ir.Type) -> "Value":
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, kind))

    def splat(self) -> "Value":
        """This scalar in every lane."""
        builder, lanes = self.code.builder, self.code.lanes
        vector = ir.VectorType(self.raw.type, lanes)(ir.Undefined)
        vector = builder.insert_element(vector, self.raw, I32(0))
        first = ir.VectorType(I32, lanes)(None)
        return Value(self.code, builder.shuffle_vector(vector, vector, first))

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """The listed lanes of this vector and `other`, counted through both."""
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, order))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine a vector's lanes, half against half."""
        value, count = self, self.code.lanes
        while count := count // 2:
            value = combine(*(value.shuffle(value, range(n, n + count)) for n in (0, count)))
        return Value(self.code, self.code.builder.extract_element(value.raw, I32(0)))


Index = Value | int


class Array:
    """A pointer to elements of one type. `a[i]` is an element, `a.vector(i)` a vector from it."""

    def __init__(self, code: "Code", raw: ir.Value, element: ir.Type) -> None:
        self.code, self.raw, self.element = code, raw, element

    def __add__(self, offset: Index) -> "Array":
        index = self.code.index(offset).raw
        moved = self.code.builder.gep(self.raw, [index], source_etype=self.element)
        return Array(self.code, moved, self.element)

    def __getitem__(self, offset: Index) -> Value:
        return self.load(offset, self.element)

    def __setitem__(self, offset: Index, value: Value) -> None:
        """Store an element, or a whole vector from `offset` on."""
        self.code.builder.store(value.raw, (self + offset).raw, align=1)

    def vector(self, offset: Index = 0) -> Value:
        return self.load(offset, self.code.vector)

    def leading(self, count: Value) -> Value:
        """A vector of the first `count` elements and then zeros. Nothing past them is read."""
        code = self.code
        operands = [self.raw, code.lanes_below(count).raw, code.constant(0, code.vector).raw]
        return Value(code, code.call(f"llvm.masked.load.{code.suffix}.p0", operands, code.vector))

    def set_leading(self, count: Value, vector: Value) -> None:
        operands = [vector.raw, self.raw, self.code.lanes_below(count).raw]
        self.code.call(f"llvm.masked.store.{self.code.suffix}.p0", operands)

    def strided(self, first: Value, stride: int, count: int) -> Value:
        """A vector of elements `first` to `first + count` of every `stride`-th one."""
        code = self.code
        if stride == 0:
            return self[0].splat()
        if stride == 1:
            whole = count == code.lanes
            return self.vector(first) if whole else (self + first).leading(code.index(count))
        vector = code.constant(0, code.vector).raw
        for n in range(count):
            vector = code.builder.insert_element(vector, self[(first + n) * stride].raw, I32(n))
        return Value(code, vector)

    def set_strided(self, first: Value, stride: int, count: int, vector: Value) -> None:
        code = self.code
        if stride != 1:
            for n in range(count):
                lane = code.builder.extract_element(vector.raw, I32(n))
                self[(first + n) * stride] = Value(code, lane)
        elif count == code.lanes:
            self[first] = vector
        else:
            (self + first).set_leading(code.index(count), vector)

    def load(self, offset: Index, kind: ir.Type) -> Value:
        return Value(self.code, self.code.builder.load((self + offset).raw, typ=kind, align=1))

    def prefetch(self, offset: Index) -> None:
        """Ask for a cache line. Any address is allowed."""
        self.code.call("llvm.prefetch.p0", [(self + offset).raw, I32(0), I32(2), I32(1)])

    def latest(self, offset: Index) -> Value:
        """A word that other threads change. This and the next three methods are atomic."""
        load = self.code.builder.load_atomic
        return Value(self.code, load((self + offset).raw, "seq_cst", 8, typ=I64))

    def exchange(self, offset: Index, new: int) -> Value:
        """Store `new`, and return what was there."""
        builder = self.code.builder
        return Value(
            self.code, builder.atomic_rmw("xchg", (self + offset).raw, I64(new), "seq_cst")
        )

    def increment(self, offset: Index) -> Value:
        """Add one, and return what was there."""
        builder = self.code.builder
        return Value(self.code, builder.atomic_rmw("add", (self + offset).raw, I64(1), "seq_cst"))

    def replace(self, offset: Index, old: int, new: int) -> Value:
        """Store `new` only in place of `old`, and return whether it was."""
        builder = self.code.builder
        outcome = builder.cmpxchg((self + offset).raw, I64(old), I64(new), "seq_cst")
        return Value(self.code, builder.extract_value(outcome, 1))

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.raw, I64))


class Variable:
    """A value that changes as the kernel runs."""

    def __init__(self, initial: Value) -> None:
        self.code, self.kind = initial.code, initial.raw.type
        with self.code.builder.goto_entry_block():
            self.slot = self.code.builder.alloca(self.kind)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.builder.load(self.slot, typ=self.kind))

    @value.setter
    def value(self, new: Value) -> None:
        self.code.builder.store(new.raw, self.slot)


class Code:
    """One function under construction. It takes a block of 64-bit arguments, named as it goes."""

    signature = ir.FunctionType(ir.VoidType(), [POINTER])

    def __init__(self, name: str, target: Target, dtype: str) -> None:
        self.name, self.target, self.dtype, self.lanes = name, target, dtype, target.lanes(dtype)
        self.real = ir.FloatType() if dtype == "float32" else ir.DoubleType()
        self.module = ir.Module(name)
        self.module.triple = target.triple
        function = ir.Function(self.module, self.signature, name)
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.block = Array(self, function.args[0], I64)
        self.arguments: dict[str, Value] = {}

    @property
    def vector(self) -> ir.VectorType:
        return ir.VectorType(self.real, self.lanes)

    @property
    def suffix(self) -> str:
        """Of the names of intrinsics on vectors."""
        return f"v{self.lanes}f{self.dtype[-2:]}"

    @contextlib.contextmanager
    def interleaving(self, count: int) -> Iterator[None]:
        """Make vectors `count` times as long. LLVM splits them, and works on the parts in turns."""
        self.lanes *= count
        yield
        self.lanes //= count

    def integer(self, name: str) -> Value:
        """The argument called `name`."""
        if name not in self.arguments:
            with self.builder.goto_entry_block():
                self.arguments[name] = self.block[len(self.arguments)]
        return self.arguments[name]

    def array(self, name: str, element: ir.Type | None = None) -> Array:
        return self.pointer(self.integer(name), element or self.real)

    def pointer(self, address: Value, element: ir.Type = I64) -> Array:
        return Array(self, self.builder.inttoptr(address.raw, POINTER), element)

    def given(self, name: str) -> Value:
        """Whether a flag is set, or an array is not None."""
        return ~self.integer(name).equals(0)

    def local_array(self, element: ir.Type, count: int) -> Array:
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(element, count)
            address = self.builder.inttoptr(self.builder.ptrtoint(memory, I64), POINTER)
        return Array(self, address, element)

    def constant(self, number: float, kind: ir.Type) -> Value:
        element = _scalar(kind)
        scalar = element(int(number) if isinstance(element, ir.IntType) else float(number))
        return Value(self, scalar if element is kind else kind([scalar] * kind.count))

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, I64)

    def lanes_below(self, count: Value) -> Value:
        lanes = Value(self, ir.VectorType(I32, self.lanes)(list(range(self.lanes))))
        return lanes < count.convert("trunc", I32).splat()

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, done = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(done)

    @contextlib.contextmanager
    def loop(self, stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Value]:
        counter = Variable(self.index(start))
        with self.repeat_while(lambda: counter.value < stop):
            current = counter.value
            yield current
            counter.value = current + step

    def strips(self, size: int) -> Iterator[tuple[Value, int]]:
        """Emit a loop over whole vectors, then the rest: (first element, count) for each."""
        whole = size & -self.lanes
        if whole:
            with self.loop(whole, step=self.lanes) as first:
                yield first, self.lanes
        if whole < size:
            yield self.index(whole), size - whole

    def when(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)

    def map(
        self, count: Value, out: Array, function: Callable[..., Value], *sources: Array
    ) -> None:
        """out[i] = function(source[i], ...) for exactly `count` elements."""
        whole = count & -self.lanes
        with self.loop(whole, step=self.lanes) as i:
            out[i] = function(*(source.vector(i) for source in sources))
        with self.when(whole < count):
            rest = [(source + whole).leading(count - whole) for source in sources]
            (out + whole).set_leading(count - whole, function(*rest))

    def call(self, name: str, args: Sequence[ir.Value], result: ir.Type | None = None) -> ir.Value:
        """Call one of LLVM's intrinsics or a function of the C library."""
        if name not in self.module.globals:
            signature = ir.FunctionType(result or ir.VoidType(), [arg.type for arg in args])
            ir.Function(self.module, signature, name)
        return self.builder.call(self.module.globals[name], args)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """One of LLVM's elementwise functions on reals."""
        kind = args[0].raw.type
        suffix = self.suffix if isinstance(kind, ir.VectorType) else f"f{self.dtype[-2:]}"
        return Value(self, self.call(f"llvm.{name}.{suffix}", [arg.raw for arg in args], kind))

    def call_kernel(self, address: Value, args: Sequence[Index | Array]) -> None:
        """Call a function that another `Code` built."""
        block = self.local_array(I64, len(args))
        for position, arg in enumerate(args):
            block[position] = arg.address if isinstance(arg, Array) else self.index(arg)
        self.call_with(address, block)

    def call_with(self, address: Value, block: Array) -> None:
        kind = ir.FunctionType(ir.VoidType(), [POINTER]).as_pointer()
        self.builder.call(self.builder.inttoptr(address.raw, kind), [block.raw])

    @contextlib.contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """Vanishing gradients would crawl as denormals. The caller's mode is restored."""
        if self.target.is_x86:
            modes = self.local_array(I32, 2)
            self.call("llvm.x86.sse.stmxcsr", [modes.raw])
            modes[1] = modes[0] | 0x8040
            self.call("llvm.x86.sse.ldmxcsr", [(modes + 1).raw])
            yield
            self.call("llvm.x86.sse.ldmxcsr", [modes.raw])
        elif self.target.is_arm:
            mode = Value(self, self.call("llvm.aarch64.get.fpcr", [], I64))
            self.call("llvm.aarch64.set.fpcr", [(mode | 1 << 24).raw])
            yield
            self.call("llvm.aarch64.set.fpcr", [mode.raw])
        else:
            yield

    def finish(self) -> str:
        self.builder.ret_void()
        return str(self.module)
