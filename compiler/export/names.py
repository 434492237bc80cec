"""Which of a user's names may be C identifiers. Other text appears only in escaped strings."""

import re
from collections.abc import Sequence

from compiler.errors import ProgramError, quoted

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_LONGEST = 48

# These are C's and C++'s keywords, and lower-case macros from compilers and common headers.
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
    contract_assert defined
    """.split()
)
# This matches the types and the upper-case macros of the standard headers.
_RESERVED_FORMS = re.compile(
    r".*_t|[A-Z0-9_]+_(MIN|MAX|C|WIDTH)|NULL|EOF|NAN|INFINITY|I|E[A-Z]{3,}"
)
# A library `x` declares `x_t`, `x_create`, `x_destroy`, `x_run` and `x_error`. For each name here,
# the headers of ISO C, POSIX or glibc have one of those already. The last is our own prefix.
_TAKEN_BY_LIBC = re.compile(
    r"""
    (u_?)?int(\d+|_.*|max|ptr) | u_.* | s?size | ptrdiff | w?char\d* | wint | max_align
    | (l*|imax)div | mbstate | wctrans | femode | fexcept | error | comparison_fn
    | (l?off|fpos|ino|blkcnt|fsblkcnt|fsfilcnt|rlim|glob)(64)? | dev | nlink | blksize | fsid | mode
    | key | id | idtype | [pug]id | Lmid | [cd]addr | quad | locale | iconv | cpu_set
    | time | timer | clock | clockid | s?useconds | timerfd | memfd | eventfd | epoll(_data)? | nfds
    | sig(set|info|val|event|handler|_atomic)? | stack | [mu]context | greg | (g|fp)regset
    | pthread.* | posix_spawn.* | thrd(_start)? | mtx | cnd | tss(_dtor)? | sem | mqd | aio
    | atomic_(u?int.*|w?char\d*|size|ptrdiff) | socklen | sa_family | in_(addr|port) | gai
    | reg(ex|match|off|_errcode|_syntax) | re_dfa | (s|active)_reg | cc | speed | tcflag
    | cookie_.*_functions? | km(_.*)?
    """,
    re.VERBOSE,
)
# <unistd.h> makes R_OK, W_OK and X_OK other numbers than 0, so a test for success would be wrong.
_TAKEN_STATUSES = frozenset("RWX")
# A header of one of these names would hide the system's from a compiler that is given its folder.
_SYSTEM_HEADERS = frozenset(
    """
    aio alloca assert ctype dirent dlfcn endian fcntl features fenv fnmatch getopt glob grp iconv
    inttypes iso646 langinfo libgen limits malloc math memory mqueue netdb nl_types poll pwd regex
    sched semaphore setjmp signal spawn stdalign stdarg stdatomic stdbit stdbool stdckdint stddef
    stdint stdio stdlib stdnoreturn string strings syslimits syslog termios tgmath threads uchar
    unistd wctype
    """.split()
)


def check_library_name(name: str) -> None:
    if not _is_identifier(name):
        raise ProgramError(
            f"a library's name must be a C name of at most {_LONGEST} letters, digits and single "
            f"underscores that starts with a letter and is no keyword, not {quoted(name)}"
        )
    if _TAKEN_BY_LIBC.fullmatch(name) or name in _SYSTEM_HEADERS or name.upper() in _TAKEN_STATUSES:
        other = f"my_{name}" if _TAKEN_BY_LIBC.fullmatch(f"{name}_op") else f"{name}_op"
        raise ProgramError(
            f"a library named {name} would clash with the C library's {name}_t, {name}.h, "
            f"{name.upper()}_OK or the like: try {other}"
        )


def parameter_names(
    wanted: Sequence[str | None], generic_names: Sequence[str], library: str
) -> list[str]:
    """Each wanted name if C allows it and it is free, and otherwise the generic one."""
    taken, names = {"self", "stream", *generic_names}, []
    for name, generic in zip(wanted, generic_names, strict=True):
        is_free = name and name not in taken and not name.startswith(f"{library.upper()}_")
        names.append(name if name and is_free and _is_identifier(name) else generic)
        taken.add(names[-1])
    return names


def _is_identifier(name: str) -> bool:
    is_reserved = name in _RESERVED or _RESERVED_FORMS.fullmatch(name)
    return len(name) <= _LONGEST and bool(_IDENTIFIER.fullmatch(name)) and not is_reserved
