"""Which of a user's names may stand in C. No other text of theirs goes into a library."""

import re
from collections.abc import Sequence

from compiler.errors import ProgramError, quoted

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_LONGEST = 48

# C's and C++'s keywords, and the lower-case macros that compilers and common headers define.
_RESERVED = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl complex
    concept const const_cast consteval constexpr constinit continue co_await co_return co_yield
    decltype default delete do double dynamic_cast else enum errno explicit export extern false
    float for friend goto i386 if imaginary inline int linux long mutable namespace new noexcept
    noreturn not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast
    stderr stdin stdout struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq
    """.split()
)
# Types, and upper-case macros of the standard headers.
_RESERVED_FORMS = re.compile(
    r".*_t|[A-Z0-9_]+_(MIN|MAX|C|WIDTH)|NULL|EOF|NAN|INFINITY|I|E[A-Z]{3,}"
)
# A library `x` declares `struct x`, `x_t` and `x_create`, which these already have.
_TAKEN_BY_LIBC = re.compile(
    r"km(_.*)?|pthread.*|(u_?)?int(\d+|_.*|max|ptr)|u_.*|"
    r"s?size|ptrdiff|w?char\d*|wint|max_align|l*div|time|timer|timeval|timespec|tm|clock|clockid|"
    r"locale|mode|key|id|[pug]id|l?off|dev|ino|nlink|blksize|blkcnt|fsid|[cd]addr|quad|sigset|"
    r"stack|cpu_set|suseconds|useconds|socklen|fpos|error|sched_param|sigevent|random_data|epoll"
)
# A header of one of these names would hide the system's from a compiler that is given its folder.
_SYSTEM_HEADERS = frozenset(
    """
    alloca assert ctype dlfcn endian fcntl features fenv inttypes limits malloc math memory sched
    setjmp signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib string strings
    tgmath threads uchar unistd wctype
    """.split()
)


def check_library_name(name: str) -> None:
    if not _is_identifier(name):
        raise ProgramError(
            f"a library's name must be a C name of at most {_LONGEST} letters, digits and single "
            f"underscores that starts with a letter and is no keyword, not {quoted(name)}"
        )
    if _TAKEN_BY_LIBC.fullmatch(name) or name in _SYSTEM_HEADERS:
        raise ProgramError(
            f"the C library has a {name}_t, {name}.h or {name} of its own: try {name}_op"
        )


def parameter_names(wanted: Sequence[str | None], stems: Sequence[str], library: str) -> list[str]:
    """Each wanted name if C allows it and it is free, and otherwise its stem."""
    taken, names = {"self", "stream", *stems}, []
    for name, stem in zip(wanted, stems, strict=True):
        is_free = name and name not in taken and not name.startswith(f"{library.upper()}_")
        names.append(name if name and is_free and _is_identifier(name) else stem)
        taken.add(names[-1])
    return names


def _is_identifier(name: str) -> bool:
    is_reserved = name in _RESERVED or _RESERVED_FORMS.fullmatch(name)
    return len(name) <= _LONGEST and bool(_IDENTIFIER.fullmatch(name)) and not is_reserved
