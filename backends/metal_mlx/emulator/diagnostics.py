"""Tells a program that Apple's compiler would refuse from one that only the emulator does."""

import re

from .dialect import METHOD_SPACE
from .errors import CannotEmulate, compile_error
from .mends import is_mendable
from .source import USER_PARTS, KernelText

MOST_ERRORS = 8

_DIAGNOSTIC = re.compile(r"^(.+?):(\d+):\d+:\S* (?:fatal )?(error|note): (.*)$", re.MULTILINE)
_UNKNOWN_NAME = re.compile(
    r"(?:undeclared identifier|unknown type name|no (?:member|type|template) named) '(\w+)'"
)
# Names in Metal's library, or built into its compiler, that native/metal does not have.
_ABSENT = re.compile(
    r"""
    (un)?pack_\w*(norm|float|half)\w* | determinant | faceforward | reflect | refract
    | is(un)?ordered | \w*(texture|depth)(\dd|cube|_buffer)\w* | sampler | access | imageblock\w*
    | atomic_(max|min)_explicit | atomic_thread_fence | thread_scope\w* | coherent
    | memory_order_seq_cst | os_log\w* | (simd|quad)_is_helper_thread | simdgroup_(event|async\w*)
    | mpp | tensor\w* | d?extents | cooperative_tensor | execution_simdgroups? | raytracing
    | array_ref | make_array_ref | is_function_constant_defined
    | (visible|intersection)_function_table | __metal_\w+ | __HAVE_\w+ | FP_ILOGB\w+
    | M_\w+_(H|BF) | (FLT|HALF|BFLT)_(DIG|MANT_DIG|RADIX|DECIMAL_DIG|M(AX|IN)_(10_)?EXP)
    | MAXBFLOAT | HUGE_VALBF | U?INT(8|16|64)_M(AX|IN) | simd
    | is_(class|enum|union|function|volatile|object|compound|fundamental|[lr]value_reference)(_v)?
    | (add_\w+|remove_(volatile|all_extents)|decay|common_type|make_scalar)(_t)?
    | (_?con|dis)junction(_v)? | declval | vec_elements
    | has_\w+_NaN | signaling_NaN | digits10 | (max|min)_exponent(10)? | radix | round_error
    """,
    re.VERBOSE,
)
_SHARED_ARRAY = re.compile(r"\b(device|threadgroup)\s+(metal::)?array\b")
_LOST_SPACE = re.compile(
    r"(cannot initialize|binding reference).*\b(device|threadgroup|constant)\b"
)
# Other errors that valid Metal gets here: the message, and what the line must hold.
_GAPS = {
    "automatic variable qualified with an address space": (
        r"\bthreadgroup\b(?![^=;]*[*&])|^(?!.*\b(device|constant|threadgroup)\b)"
        r"|\bthreadgroup\b[^;]*,\s*\w+\s*[\[;,]"
    ),
    "parameter may not be qualified with an address space": r"\[",
    "field may not be qualified with an address space": r"\bconstexpr\b",
    "function type may not be qualified with an address space": "",
    "invalid (instruction|(in|out)put constraint)": "",
    "call to '(ldexp|frexp|modf|sincos|nextafter|ilogb|(extract|insert)_bits)'": "",
    "os_log": "",
    "initializ": "function_constant",
}
_SPELLINGS = (
    (r"const __attribute__\(\(address_space\(4\)\)\)", "constant"),
    (r"__attribute__\(\(address_space\(4\)\)\)", "constant"),
    (r"__attribute__\(\(address_space\(1\)\)\)", "device"),
    (r"__attribute__\(\(address_space\(3\)\)\)", "threadgroup"),
    (r"_Float16", "half"),
    (r"__bf16", "bfloat"),
    (r"(?:emu::)?Vector<([\w ]+), (\d+), false(?:, [\w:]*Indices<[^<>]*>)?>", r"vec<\1, \2>"),
    (r"(?:emu::)?Vector<([\w ]+), (\d+), true(?:, [\w:]*Indices<[^<>]*>)?>", r"packed_vec<\1, \2>"),
)


def in_metal_terms(message: str) -> str:
    for pattern, spelling in _SPELLINGS:
        message = re.sub(pattern, spelling, message)
    return message


def report(text: KernelText, part: str, line: int, message: str, severity: str = "error") -> str:
    """One diagnostic, with the line as its author wrote it."""
    return f"{part}:{line}: {severity}: {in_metal_terms(message)}\n    {text.line(part, line)}"


def _is_gap(text: KernelText, message: str, line: str) -> bool:
    if name := _UNKNOWN_NAME.search(message):
        return bool(_ABSENT.fullmatch(name[1]))
    # Here a method does not know its object's address space, so what it returns has lost it.
    whole = text.header + text.source
    has_methods = METHOD_SPACE.search(whole) or _SHARED_ARRAY.search(whole)
    if has_methods and _LOST_SPACE.search(in_metal_terms(message)):
        return True
    return is_mendable(message) or any(
        re.search(gap, message) and re.search(where, line) for gap, where in _GAPS.items()
    )


def refusal(text: KernelText, output: str) -> RuntimeError:
    """What to raise for a unit that clang refused with `output`."""
    errors: list[tuple[str, int, str]] = []
    placed = True
    for part, line, severity, message in _DIAGNOSTIC.findall(output):
        visible = part in (*USER_PARTS, "signature")
        if severity == "error":
            errors.append((part, int(line), message))
            placed = visible
        elif visible and not placed:
            # An error inside the library belongs to the line that used it.
            errors[-1] = part, int(line), errors[-1][2]
            placed = True
    if not errors:
        return CannotEmulate(f"its compiler failed:\n{output[:2000]}")
    # Later errors may only follow from the first.
    part, line, message = errors[0]
    if _is_gap(text, message, text.line(part, line)):
        return CannotEmulate(report(text, part, line, message, "not emulated"))
    shown = [error for error in errors if error[0] != "launch"] or errors
    return compile_error("\n".join(report(text, *error) for error in shown[:MOST_ERRORS]))
