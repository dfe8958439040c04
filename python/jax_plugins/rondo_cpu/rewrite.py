"""The plugin's compiler passes, which edit a module as text."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from jax._src.lib import _xla, jaxlib_extension_version
from jax.extend.xla import PipelineStage
from jaxlib import _hlo

from . import fences, float16, hlo

# From this version of jaxlib on, a module that a pass has changed keeps its donations.
KEEPS_DONATIONS = 477
# From this one on, XLA lets a loop end before it starts a collective that follows.
ORDERS_LOOPS = 508
# HloModuleProto's fields for the shardings of the results and parameters, which the text lacks.
SHARDING_FIELDS = (12, 14)


def register() -> None:
    passes = {PipelineStage.PRE_SCHEDULER: float16.replace}
    if jaxlib_extension_version < ORDERS_LOOPS:
        passes[PipelineStage.POST_SCHEDULER] = fences.add
    for stage, edit in passes.items():
        # jax.extend.xla would wait for the backend that is being made.
        _xla.register_xla_transform("rondo", stage.value, partial(_transform, edit))


def _transform(edit: Callable[[str], str], serialized: bytes) -> bytes | None:
    """Gives the changed module, or None."""
    if not any(opcode.encode() in serialized for opcode in hlo.COLLECTIVES):
        return None
    module = _hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    # Large constants are slow to print, and most modules need no change.
    brief = module.to_string()
    if edit(brief) == brief:
        return None
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    text = edit(module.to_string(options))
    if jaxlib_extension_version < KEEPS_DONATIONS:
        text = _copy_donations(text)
    changed = _hlo.hlo_module_from_text(text)
    return b"".join([changed.as_serialized_hlo_module_proto(), *_sharding_fields(serialized)])


def _copy_donations(text: str) -> str:
    """The program writes to a donated parameter, which it would not own. So it gets a copy."""
    rest, start, entry = text.rpartition("\nENTRY ")
    for number in re.findall(r"\((\d+), \{\}, \w+-alias\)", text.partition("\n")[0]):
        entry = re.sub(
            rf"^  (ROOT )?(%\S+) = (\S+) (parameter\({number}\).*)",
            r"  \2.donated = \3 \4\n  \1\2 = \3 copy(\2.donated)",
            entry,
            flags=re.MULTILINE,
        )
    return rest + start + entry


def _sharding_fields(message: bytes) -> Iterator[bytes]:
    """A field is a key and a number, and then that many bytes if the key's low bits are 2."""
    position = 0

    def read_number() -> int:
        nonlocal position
        start = position
        while message[position] & 0x80:
            position += 1
        position += 1
        digits = enumerate(message[start:position])
        return sum((digit & 0x7F) << (7 * place) for place, digit in digits)

    while position < len(message):
        start = position
        key, number = read_number(), read_number()
        if key & 7 == 2:
            position += number
        if key >> 3 in SHARDING_FIELDS:
            yield message[start:position]
