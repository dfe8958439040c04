"""Keeps collectives in order on a jaxlib that does not.

Such a jaxlib starts the next collective as soon as a loop or a branch has begun. Each process
interleaves their collectives in its own way, and may pair one with another of the same size. So
each loop or branch with collectives is followed by a fence: a collective that moves nothing, but
reads a result of the loop. It waits for the loop's end, and the next collective waits for it.
"""

from collections.abc import Iterator

from . import hlo

# These may give a buffer that was written before they began.
ALIASING = ("parameter", "constant", "tuple", "add-dependency", "while", "conditional", "call")


def add(text: str) -> str:
    module = hlo.parse(text)
    communicating: set[str] = set()
    for name, computation in module.items():
        changed = computation.text
        unfinished = None
        for instruction in computation.instructions.values():
            is_nested = not communicating.isdisjoint(instruction.mentions)
            if is_nested or instruction.opcode in hlo.COLLECTIVES:
                communicating.add(name)
                if unfinished:
                    changed = changed.replace(unfinished.line, _with_fence(unfinished, module))
                unfinished = instruction if is_nested else None
        if changed != computation.text:
            text = text.replace(computation.text, changed)
    return text


def _with_fence(nested: hlo.Instruction, module: dict[str, hlo.Computation]) -> str:
    arrays = nested.arrays
    indices = [index for index in _written(nested, module) if arrays[index].bytes > 0]
    if not indices or "(" in nested.shape[1:]:
        raise RuntimeError(
            f"Rondo cannot make this jaxlib finish the collectives in {nested.name} before it "
            "starts the next, and the results could be wrong. Upgrade JAX"
        )
    index = min(indices, key=lambda index: arrays[index].bytes)
    shape, result = arrays[index].text, f"%{nested.name}"
    lines = [nested.line]
    if nested.shape.startswith("("):
        lines.append(f"  {result}.part = {shape} get-tuple-element({result}), index={index}")
        result += ".part"
    lines.append(
        f"  {result}.fence = {shape} collective-permute({result}), source_target_pairs={{}}"
    )
    return "\n".join(lines)


def _written(nested: hlo.Instruction, module: dict[str, hlo.Computation]) -> Iterator[int]:
    """The indices of the results that a loop's body, or some branch, is sure to write."""
    for name in sorted(module.keys() & nested.mentions):
        instructions = module[name].instructions
        root = next(each for each in instructions.values() if each.is_root)
        if root.shape != nested.shape:
            continue  # a loop's condition
        if root.opcode == "tuple":
            writers = [instructions[operand] for operand in root.operands]
        else:
            writers = [root] * len(root.arrays)
        yield from (index for index, writer in enumerate(writers) if _writes(writer, module[name]))


def _writes(instruction: hlo.Instruction, computation: hlo.Computation) -> bool:
    while instruction.opcode in ("bitcast", "get-tuple-element"):
        instruction = computation.instructions[instruction.operands[0]]
    return instruction.opcode not in ALIASING and "token[" not in instruction.shape
