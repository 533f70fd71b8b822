"""Translates PTX into C, an instruction at a time, by opcode and type.

Every register is a u64 that holds its bits, zero-extended; an instruction's type says how to read them.
Threads run to completion one after another, so barriers, shuffles and shared memory have no translation.
"""

import re
from itertools import accumulate
from typing import NamedTuple


class UnknownInstruction(NotImplementedError):
    """PTX that the virtual driver cannot execute."""


class Entry(NamedTuple):
    name: str
    parameters: dict[str, int]  # name to size in bytes
    body: str


# `a`, `b` and `c` are the source operands; `wide` is the type of twice their `bits`. Where C leaves a result
# undefined and PTX does not (long shifts), or where C would trap (division), the expression spells it out.
INTEGER = {
    "mov": "{a}",
    "cvta.to.global": "{a}",
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "neg": "-{a}",
    "abs": "{a} < 0 ? -{a} : {a}",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "mul.lo": "(u64){a} * {b}",
    "mul.hi": "({wide}){a} * {b} >> {bits}",
    "mul.wide": "({wide}){a} * {b}",
    "mad.lo": "(u64){a} * {b} + {c}",
    "mad.wide": "({wide}){a} * {b} + {c}",
    "div": "{b} ? (s128){a} / {b} : -1",
    "rem": "{b} ? (s128){a} % {b} : {a}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "~{a}",
    "shl": "{b} < {bits} ? (u64){a} << {b} : 0",
    "shr": "{b} < {bits} ? {a} >> {b} : -({a} < 0)",
    "bfe": "{b} < {bits} ? {a} >> {b} & ({c} < 64 ? (1ull << {c}) - 1 : ~0ull) : 0",
    "selp": "{c} ? {a} : {b}",
}
FLOAT = {"add": "+", "sub": "-", "mul": "*"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# Where a source operand's type is not the instruction's.
OTHER_TYPES = {"shl": {1: "u32"}, "shr": {1: "u32"}, "selp": {2: "pred"}, "mad.wide": {2: "u64"}}

# Ordering, scope and caching mean nothing to a single thread.
IGNORED = {"relaxed", "gpu", "sys", "nc", "uni", "volatile"}

TIMER_STEP = 100_000_000  # ns for each reading of %globaltimer, so that a spin ends after a few

_TYPE = re.compile(r"[bus](16|32|64)|f32|pred")
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)[^{]*\{")
_STATEMENT = re.compile(r"[{}]|[\w$]+:|[^\s;][^;]*;")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([^\s;]+)\s*([^;]*);")


def entries(ptx: str) -> list[Entry]:
    """Each kernel, with a body that runs on to the end of the text: its closing brace is found later."""
    return [
        Entry(
            match[1],
            {
                name: int(bits) // 8
                for bits, name in re.findall(r"\.param \.\w(\d+).*?([\w$]+),?$", match[2], re.M)
            },
            ptx[match.end() :],
        )
        for match in _ENTRY.finditer(ptx)
    ]


def translate(ptx: str) -> str:
    """C that defines `run_0`, `run_1` and so on, in the order of `entries`. It needs ptx_runtime.h."""
    return "".join(
        f"static void kernel_{number}(Thread* t) {{\n{_body(entry)}\n}}\n"
        f"int run_{number}(Launch* launch) {{ return run(launch, kernel_{number}); }}\n"
        for number, entry in enumerate(entries(ptx))
    )


def _body(entry: Entry) -> str:
    offsets = dict(zip(entry.parameters, accumulate(entry.parameters.values(), initial=0), strict=False))
    text = re.sub(r"//.*|^\s*\.(loc|pragma)\b.*", "", entry.body, flags=re.M)
    lines, depth = [], 1
    for match in _STATEMENT.finditer(text):
        statement = match[0]
        if statement in ("{", "}"):
            depth += 1 if statement == "{" else -1
            if depth == 0:
                break
            lines.append(statement)
        elif statement.endswith(":"):
            lines.append(f"{_name(statement[:-1])}:;")
        elif statement.startswith(".reg"):
            lines.append(_declare(statement[:-1].split(None, 2)[2]))
        else:
            lines.append(_guarded(statement, offsets))
    return "\n".join(lines)


def _declare(registers: str) -> str:
    """`%r<3>` declares %r0, %r1 and %r2."""
    stem, _, count = registers.rstrip(">").partition("<")
    names = [f"{stem}{number}" for number in range(int(count))] if count else _elements(stem)
    return f"u64 {', '.join(map(_name, names))};"


def _guarded(statement: str, offsets: dict[str, int]) -> str:
    [(negated, guard, form, operands)] = _INSTRUCTION.findall(statement)
    parts = [part for part in form.split(".") if part not in IGNORED]
    types = [part for part in parts if _TYPE.fullmatch(part)]
    operation = [part for part in parts if part not in types]
    code = _instruction(operation, types, re.findall(r"\{[^}]*\}|[^,\s]+", operands), offsets)
    if code is None:
        raise UnknownInstruction(f"the virtual driver cannot execute the PTX instruction {form}")
    return f"if ({negated}{_name(guard)}) {{ {code} }}" if guard else f"{{ {code} }}"


def _instruction(
    operation: list[str], types: list[str], operands: list[str], offsets: dict[str, int]
) -> str | None:
    match operation, types, operands:
        case ["ret" | "exit"], [], []:
            return "return;"
        case ["bra"], [], [label]:
            return f"goto {_name(label)};"
        case ["ld", "param"], [kind], [target, place]:
            address = f"t->launch->parameters + {offsets[place[1:-1]]}"
            return f"{_c(kind)} v; memcpy(&v, {address}, sizeof v); {_name(target)} = v;"
        case ["ld", "global"] | ["ld", "global", "v2" | "v4"], [kind], [targets, place]:
            names = _elements(targets)
            unpack = " ".join(f"{_name(name)} = v[{j}];" for j, name in enumerate(names) if name != "_")
            return f"{_c(kind)} v[{len(names)}]; load(t, {_address(place)}, v, sizeof v); {unpack}"
        case ["st", "global"] | ["st", "global", "v2" | "v4"], [kind], [place, sources]:
            values = ", ".join(_read(source, kind) for source in _elements(sources))
            return f"{_c(kind)} v[] = {{{values}}}; store(t, {_address(place)}, v, sizeof v);"
        case ["atom", "global", "add" | "min" | "max" as name], [kind], [target, place, source] if (
            kind != "f32"
        ):
            result = INTEGER[name].format(a="old", b=_read(source, kind))
            return (
                f"u64 at = {_address(place)}; {_c(kind)} old; load(t, at, &old, sizeof old); "
                f"{_c(kind)} v = {result}; store(t, at, &v, sizeof v); {_write(target, kind, 'old')}"
            )
        case ["mov"], ["b64"], [halves, whole] if len(_elements(halves)) == 2:
            low, high = _elements(halves)
            return _write(low, "u32", _read(whole, "u64")) + _write(
                high, "u32", f"{_read(whole, 'u64')} >> 32"
            )
        case ["mov"], ["b64"], [whole, halves] if len(_elements(halves)) == 2:
            low, high = _elements(halves)
            return _write(whole, "u64", f"(u64){_read(high, 'u32')} << 32 | {_read(low, 'u32')}")
        case ["setp", test], [kind], [target, a, b] if test in COMPARISONS and kind != "f32":
            return _write(target, "pred", f"{_read(a, kind)} {COMPARISONS[test]} {_read(b, kind)}")
        case ["cvt", "rn"], ["f32", kind], [target, source] if kind != "f32":
            return _write(target, "f32", f"as_bits((float){_read(source, kind)})")
        case ["cvt"], [kind, source_kind], [target, source] if "f32" not in types:
            return f"{_name(target)} = ({_c(kind)}){_read(source, source_kind)};"
        case [name, *modes], ["f32"], [target, a, b] if name in FLOAT and set(modes) <= {"rn", "ftz"}:
            flush = "flush" if "ftz" in modes else ""
            x, y = (f"as_float({flush}({_read(source, 'f32')}))" for source in (a, b))
            return _write(target, "f32", f"{flush}(as_bits({x} {FLOAT[name]} {y}))")
        case _, [kind], [target, *sources]:
            return _integer(".".join(operation), kind, target, sources)
    return None


def _integer(name: str, kind: str, target: str, sources: list[str]) -> str | None:
    if name not in INTEGER or (kind == "f32" and name not in ("mov", "selp")):
        return None
    if name == "bfe" and kind.startswith("s"):
        return None
    wide = f"{_c(kind)[0]}{2 * _bits(kind)}"
    others = OTHER_TYPES.get(name, {})
    values = [_read(source, others.get(j, kind)) for j, source in enumerate(sources)]
    result = INTEGER[name].format(**dict(zip("abc", values, strict=False)), bits=_bits(kind), wide=wide)
    return _write(target, wide if name.endswith(".wide") else kind, result)


def _read(operand: str, kind: str) -> str:
    if special := re.fullmatch(r"%(n?tid|n?ctaid)\.([xyz])", operand):
        value = f"t->{special[1]}[{'xyz'.index(special[2])}]"
    elif operand == "%globaltimer":
        value = f"(t->timer += {TIMER_STEP})"
    elif operand.startswith("0f"):
        value = f"0x{operand[2:]}"
    elif operand[0] in "-0123456789":
        value = f"{operand.removesuffix('U')}ull"
    else:
        value = _name(operand)
    return f"({value} & 1)" if kind == "pred" else f"(({_c(kind)}){value})"


def _write(register: str, kind: str, value: str) -> str:
    if register == "_":
        return ""
    return f"{_name(register)} = " + (f"({value}) & 1;" if kind == "pred" else f"(u{_bits(kind)})({value});")


def _address(place: str) -> str:
    """`[%rd1]` or `[%rd1+-8]`."""
    return " + ".join(_read(part, "u64") for part in place[1:-1].split("+"))


def _elements(vector: str) -> list[str]:
    return [element.strip() for element in vector.strip("{}").split(",")]


def _name(identifier: str) -> str:
    return "v_" + re.sub(r"\W", "_", identifier)


def _bits(kind: str) -> int:
    return 32 if kind == "pred" else int(kind[1:])


def _c(kind: str) -> str:
    return f"{'s' if kind[0] == 's' else 'u'}{_bits(kind)}"
