"""Running the scheduler's LLVM IR one instruction at a time, with its state as a plain value."""

import re
from typing import NamedTuple

import llvmlite.binding as llvm

from plait.backends.cpu.jit import compiler
from plait.backends.cpu.jit.builder import Builder

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "shl": "<<", "udiv": "//", "urem": "%"}
_SIGNS |= {"and": "&", "or": "|", "xor": "^", "lshr": ">>", "eq": "==", "ne": "!="}
_SIGNS |= {"sgt": ">", "ugt": ">", "slt": "<", "ult": "<"}
_X = r"(%[\w.]+|-?\d+|true|false)"
_REGISTER = re.compile(r"%([\w.]+)")
# Each form of instruction, and its value in Python. `m` is the machine that runs it.
_FORMS = {
    rf"(?:icmp )?(?:samesign )?({'|'.join(_SIGNS)}) (?:\w+ )+{_X}, {_X}": (
        lambda sign, a, b: f"{a} {_SIGNS[sign]} {b}"
    ),
    rf"select i1 {_X}, \w+ {_X}, \w+ {_X}": "{1} if {0} else {2}".format,
    rf"(?:inttoptr|ptrtoint|sext|zext|freeze) (?:\w+ )+{_X}.*": str,
    rf"extractvalue .* {_X}, ([01])": "{}[{}]".format,
    rf"getelementptr (?:\w+ )*i(\d+), ptr {_X}, i64 {_X}": "{1} + {2} * {0} // 8".format,
    rf"call i64 @llvm\.[su](min|max)\.i64\(i64 {_X}, i64 {_X}\)": "{}({}, {})".format,
    r"alloca .*|call \w+ @llvm\.aarch64\..*": lambda: "0",
    rf"load i64, ptr {_X}, .*": "m.load({})".format,
    rf"store i64 {_X}, ptr {_X}, .*": "m.store({1}, {0})".format,
    rf"load atomic i64, ptr {_X} seq_cst, .*": "m.atomic_load({})".format,
    rf"atomicrmw add ptr {_X}, i64 {_X} seq_cst, .*": "m.atomic_add({}, {})".format,
    rf"cmpxchg ptr {_X}, i64 {_X}, i64 {_X} seq_cst seq_cst, .*": "m.exchange({}, {}, {})".format,
    rf"call i32 {_X}\(.*": "m.library({})".format,
    rf"call void {_X}\(.*, i64 {_X}, ptr {_X}, .*": "m.item({}, {}, {})".format,
}


class Pause(Exception):
    """The machine's way to stop a thread before the instruction that it is at."""


class Thread(NamedTuple):
    block: str
    position: int
    registers: tuple  # Only those that it may still read, so that like states are equal.


class _Instruction(NamedTuple):
    result: str | None
    value: object
    reads: set


def _python(text):
    text = re.sub(r"\btrue\b", "True", re.sub(r"\bfalse\b", "False", text))
    return compile(_REGISTER.sub(r"r['\1']", text), "<ir>", "eval")


def optimised(kernel, machine):
    """The IR from which LLVM makes machine code."""
    kernel.emit(builder := Builder(machine))
    with compiler._target_machine(machine) as target:
        compiler._optimize(module := llvm.parse_assembly(builder.module()), target)
    return str(module)


class Program:
    def __init__(self, text):
        self._blocks, self._phis, self._next, self._live = {}, {}, {}, {}
        body = text[text.index("\nentry:") : text.index("\n}")]
        for name, lines in re.findall(r"^([\w.]+):.*\n((?:  .*\n?)+)", body, re.MULTILINE):
            self._blocks[name], self._phis[name] = [], {}
            for line in lines.splitlines():
                self._read(name, *re.fullmatch(r"  (?:%([\w.]+) = )?(.*)", line).groups())
        self._at_ends = dict.fromkeys(self._blocks, frozenset())
        while (found := {name: self._at_the_end(name) for name in self._blocks}) != self._at_ends:
            self._at_ends = found

    def _read(self, block, result, text):
        if text.startswith("phi"):
            for value, source in re.findall(rf"\[ {_X}, %([\w.]+) \]", text):
                own = _Instruction(result, _python(value), set(_REGISTER.findall(value)))
                self._phis[block].setdefault(source, []).append(own)
            return
        if text.startswith(("br ", "ret ")):
            ends = self._next[block] = re.findall(r"label %([\w.]+)", text)
            condition = re.match(rf"br i1 {_X}", text)
            value = f"{ends}[not {condition[1]}]" if condition else repr(ends and ends[0])
        else:
            found = ((re.fullmatch(form, text), make) for form, make in _FORMS.items())
            value = next((make(*match.groups()) for match, make in found if match), None)
            assert value, f"the model does not cover: {text}"
        self._blocks[block].append(
            _Instruction(result, _python(value), set(_REGISTER.findall(value)))
        )

    def _needed(self, block, position):
        live = set(self._at_ends[block])
        for instruction in reversed(self._blocks[block][position:]):
            live = live - {instruction.result} | instruction.reads
        return live

    def _at_the_end(self, block):
        live = set()
        for following in self._next[block]:
            phis = self._phis[following].get(block, [])
            live |= self._needed(following, 0) - {phi.result for phi in phis}
            live = live.union(*(phi.reads for phi in phis))
        return live

    def _names(self, block, position):
        if (block, position) not in self._live:
            self._live[block, position] = sorted(self._needed(block, position))
        return self._live[block, position]

    def start(self, **arguments):
        return Thread("entry", 0, tuple(arguments[name] for name in self._names("entry", 0)))

    def run(self, thread, machine):
        """The thread when the machine has paused it, or None if it has returned."""
        block, position, values = thread
        registers = dict(zip(self._names(block, position), values, strict=True))
        names = {"r": registers, "m": machine}
        while block:
            instructions = self._blocks[block]
            for n in range(position, len(instructions)):
                try:
                    value = registers[instructions[n].result] = eval(instructions[n].value, names)
                except Pause:
                    return Thread(block, n, tuple(map(registers.get, self._names(block, n))))
            if value:
                phis = self._phis[value].get(block, ())
                registers |= {phi.result: eval(phi.value, names) for phi in phis}
            block, position = value, 0
        return None
