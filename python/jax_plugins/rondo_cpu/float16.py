"""Replaces float16 in gathers and reductions. XLA refuses it there, since MPI has no such type.

A gather moves the bits as uint16. A reduction runs in float32 and is rounded once, which is what
the bit contract asks. XLA itself widens bfloat16 to float32, and the 8-bit floats to float16.
"""

import re

from . import hlo

OPCODES = ("all-gather", *hlo.REDUCTIONS)
SUFFIX = ".wide"


def replace(text: str) -> str:
    module = hlo.parse(text)
    reducers: set[str] = set()
    for computation in module.values():
        changed = computation.text
        for collective in filter(_needs_it, computation.instructions.values()):
            changed = changed.replace(collective.line, _widen(collective, computation))
            reducers.update(module.keys() & collective.mentions)
        if changed != computation.text:
            text = text.replace(computation.text, changed)
    for name in sorted(reducers):
        narrow = module[name].text
        wide = re.sub(r"%[\w.-]+", rf"\g<0>{SUFFIX}", re.sub(r"\bb?f\d\w*\[", "f32[", narrow))
        text = text.replace(narrow, f"{narrow}\n\n{wide}")
    return text


def _needs_it(instruction: hlo.Instruction) -> bool:
    return instruction.opcode in OPCODES and "f16" in (array.type for array in instruction.arrays)


def _widen(collective: hlo.Instruction, computation: hlo.Computation) -> str:
    """The last of the new instructions takes the collective's name, and so its users."""
    is_gather = collective.opcode == "all-gather"
    new_type, convert = ("u16", "bitcast-convert") if is_gather else ("f32", "convert")
    lines: list[str] = []

    def retyped(shape: str) -> str:
        return re.sub(r"\bf16\[", f"{new_type}[", shape)

    def add(shape: str, operation: str) -> str:
        name = f"%{collective.name}{SUFFIX}{len(lines)}"
        lines.append(f"  {name} = {shape} {operation}")
        return name

    operands = [computation.instructions[name] for name in collective.operands]
    inputs = [add(retyped(operand.shape), f"{convert}(%{operand.name})") for operand in operands]
    attributes = re.sub(r"to_apply=%[\w.-]+", rf"\g<0>{SUFFIX}", collective.attributes, count=1)
    wide = add(retyped(collective.shape), f"{collective.opcode}({', '.join(inputs)}){attributes}")
    if collective.shape.startswith("("):
        outputs = []
        for index, array in enumerate(collective.arrays):
            part = add(retyped(array.text), f"get-tuple-element({wide}), index={index}")
            outputs.append(add(array.text, f"{convert}({part})"))
        last = f"tuple({', '.join(outputs)})"
    else:
        last = f"{convert}({wide})"
    root = "ROOT " if collective.is_root else ""
    return "\n".join([*lines, f"  {root}%{collective.name} = {collective.shape} {last}"])
