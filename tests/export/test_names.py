"""Every name that an export accepts builds, in C and C++, beside this system's own headers."""

import re
import subprocess
from pathlib import Path

import pytest

from compiler.dtypes import FLOAT32
from compiler.errors import ProgramError
from compiler.export.header import Signature, header
from compiler.export.names import check_library_name
from compiler.plan import Tensor
from kernelmill import TensorType
from service.engine import Engine
from tests.export.libraries import make, needs_compiler, unpacked

pytestmark = needs_compiler

HEADERS = """
    assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign
    stdarg stdbool stddef stdint stdio stdlib string tgmath threads time uchar wchar wctype
    aio arpa/inet dirent dlfcn fcntl fnmatch getopt glob grp iconv langinfo libgen malloc memory
    mqueue netdb netinet/in poll pthread pwd regex sched semaphore spawn strings sys/epoll
    sys/eventfd sys/ioctl sys/mman sys/param sys/resource sys/select sys/socket sys/stat sys/time
    sys/timerfd sys/types sys/uio sys/wait syslog termios unistd
""".split()
SYSTEM = "".join(f"#include <{name}.h>\n" for name in HEADERS)
PREAMBLES = {
    "c": f"#define _GNU_SOURCE\n{SYSTEM}#include <stdatomic.h>\n#include <stdnoreturn.h>\n",
    "c++": f"#include <iostream>\n#include <thread>\n#include <vector>\n{SYSTEM}",
}
CLASHING_ENDS = r"_(t|create|run|destroy|error|OK|BAD_[A-Z]+|NO_MEMORY)$"


def compiled(language, text, *options):
    command = ["cc", "-x", language, "-", *options]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, "\n".join(re.findall(".*error.*", done.stderr)[:40])
    return done.stdout


def is_accepted(name):
    try:
        check_library_name(name)
    except ProgramError:
        return False
    return True


def header_of(library, inputs=("x",)):
    tensors = [Tensor(FLOAT32, (), name) for name in inputs]
    return header(Signature(library, False, tensors, [], []), ["cpu"])


def words_of(language):
    """Every identifier and macro that a program has once it includes the system's headers."""
    text = compiled(language, PREAMBLES[language], "-E", "-P", "-dD")
    return sorted(set(re.findall(r"\b[A-Za-z]\w*", text)))


@pytest.mark.parametrize("language", PREAMBLES)
@pytest.mark.parametrize("step", [20, pytest.param(1, marks=pytest.mark.sweep)])
def test_a_librarys_name_is_refused_or_builds(language, step):
    words = words_of(language)
    stems = {re.sub(CLASHING_ENDS, "", word) for word in words} - {*words}
    names = {*stems, *map(str.lower, stems), *words[::step], "std", "stat", "FILE", "net", "NET"}
    names |= {re.sub(CLASHING_ENDS, "", x) for x in words if re.search(CLASHING_ENDS, x)}
    names = sorted(filter(is_accepted, names))
    uses = "".join(f"{x}_t *uses_{at}[1 + {x.upper()}_OK];\n" for at, x in enumerate(names))
    successes = "".join(f'static_assert({x.upper()}_OK == 0, "");\n' for x in names)
    text = PREAMBLES[language] + "".join(map(header_of, names)) + uses + successes
    compiled(language, text, "-fsyntax-only")


@pytest.mark.parametrize("language", PREAMBLES)
def test_a_librarys_header_hides_none_of_the_systems(language):
    paths = [Path(x) for x in compiled(language, PREAMBLES[language], "-M").split()]
    names = {x.stem for x in paths if x.suffix == ".h" and x.parent.name == "include"}
    assert "stdio" in names
    assert not set(filter(is_accepted, names))


@pytest.mark.parametrize("language", PREAMBLES)
def test_any_name_of_an_argument_builds(language):
    """Inputs, outputs and sizes are named by one rule. The program's own macros survive."""
    words = [*words_of(language), "N", "defined"]
    headers = [header_of(f"part{at}", words[at : at + 50]) for at in range(0, len(words), 50)]
    text = f'{PREAMBLES[language]}#define N 100\n{"".join(headers)}static_assert(N == 100, "");'
    compiled(language, text, "-fsyntax-only")


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_a_library_builds_under_names_that_the_system_uses(tmp_path, target):
    inputs = {"BUFSIZ": TensorType("int32", ("sched_priority",))}
    archive = Engine().export(
        "CLONE_VM = -BUFSIZ\nCLONE_VM", inputs, name="itimerspec", targets=target
    )
    make(unpacked(archive, tmp_path), "CFLAGS=-O0")
    assert (tmp_path / "libitimerspec.so").exists()
