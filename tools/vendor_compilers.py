"""Runs hiprtc, NVRTC and ocloc on one kernel, and reads what it needs from the machine code."""

import ctypes
import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

KIB = 1024

# The instructions that do a kernel's arithmetic. Only the first kind that it has is counted.
USEFUL = {
    "matrix": r"v_wmma|HMMA|IMMA|dpas",
    "dot": r"v_dot|v_dual_dot|IDP|dp4a",
    "FMA": r"v_(dual_|pk_)?fma|FFMA|HFMA2|mad\b.*:h?f\b",
}


@dataclass(frozen=True)
class Binary:
    registers: int
    local_bytes: int
    spilled_bytes: int
    # Its instructions, and its labels, which end in a colon.
    lines: list[str]


@dataclass(frozen=True)
class Usage:
    registers: int
    local_bytes: int
    spilled_bytes: int
    # The rest describe the inner loop.
    instructions: int
    useful: int
    useful_kind: str


@dataclass(frozen=True)
class Card:
    """A card's compiler, and the limits of one of its cores."""

    language: str
    target: str
    build: Callable[[str, str, Path], Binary]
    subgroup: int
    # How many subgroups a core holds, for a number of registers in each.
    subgroups: Callable[[int], int]
    local_bytes: int
    # The local memory that a workgroup takes, for what it asks.
    rounded: Callable[[int], int]

    def occupancy(self, threads: int, registers: int, local_bytes: int) -> float:
        """The share of a core's threads that registers and local memory leave room for."""
        each = -(-threads // self.subgroup)
        workgroups = self.subgroups(registers) // each
        if local_bytes:
            workgroups = min(workgroups, self.local_bytes // self.rounded(local_bytes))
        return workgroups * each / self.subgroups(1)


def run(*command: str | Path, folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def number_after(label: str, text: str, default: int | None = None) -> int:
    found = re.search(re.escape(label) + r"\s*(\d+)", text)
    if found:
        return int(found[1])
    if default is None:
        raise RuntimeError(f"the compiler's output lacks {label}")
    return default


def compile_at_run_time(library: Path, prefix: str, result: str, source: str, flags: str) -> bytes:
    """Calls hiprtc or NVRTC, whose functions differ only in their names."""
    api = ctypes.CDLL(str(library))
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        api[f"{prefix}Get{what}Size"](program, ctypes.byref(size))
        contents = ctypes.create_string_buffer(size.value)
        api[f"{prefix}Get{what}"](program, contents)
        return contents.raw

    api[f"{prefix}CreateProgram"](ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
    options = flags.encode().split()
    pointers = (ctypes.c_char_p * len(options))(*options)
    if api[f"{prefix}CompileProgram"](program, len(options), pointers):
        raise RuntimeError(f"{prefix} failed:\n{fetch('ProgramLog').decode()}")
    binary = fetch(result)
    api[f"{prefix}DestroyProgram"](ctypes.byref(program))
    return binary


def build_amd(source: str, flags: str, folder: Path) -> Binary:
    root = Path(os.environ["ROCM_PATH"])
    binary = compile_at_run_time(root / "lib/libhiprtc.so", "hiprtc", "Code", source, flags)
    (folder / "k.o").write_bytes(binary)
    notes = run(root / "bin/llvm-readelf", "--notes", "k.o", folder=folder)
    code = run(root / "bin/llvm-objdump", "-d", "--symbolize-operands", "k.o", folder=folder)
    found = re.findall(r"^\w+ <(L\d+)>:|^\t(.*?)\s*//", code, re.MULTILINE)
    return Binary(
        registers=number_after(".vgpr_count:", notes),
        local_bytes=number_after(".group_segment_fixed_size:", notes),
        spilled_bytes=number_after(".private_segment_fixed_size:", notes),
        lines=[f"{label}:" if label else instruction for label, instruction in found],
    )


def build_nvidia(source: str, flags: str, folder: Path) -> Binary:
    root = Path(os.environ["CUDA_PATH"])
    # NVRTC asks for this library by its name alone.
    ctypes.CDLL(str(next(root.glob("lib/libnvrtc-builtins.so.*"))))
    library = next(root.glob("lib/libnvrtc.so.*"))
    (folder / "k.o").write_bytes(compile_at_run_time(library, "nvrtc", "CUBIN", source, flags))
    usage = run(root / "bin/cuobjdump", "-res-usage", "k.o", folder=folder)
    code = run(root / "bin/nvdisasm", "-c", "k.o", folder=folder)
    found = re.findall(r"^\.(L_x_\d+:)|^\s+/\*\w+\*/\s+(.*);", code, re.MULTILINE)
    return Binary(
        registers=number_after("REG:", usage),
        local_bytes=number_after("SHARED:", usage),
        spilled_bytes=number_after("STACK:", usage),
        lines=[label or instruction for label, instruction in found],
    )


def build_intel(device: str, source: str, flags: str, folder: Path) -> Binary:
    root = Path(os.environ["STRATA_TEST_INTEL"])
    libraries = root / "usr/lib/x86_64-linux-gnu"
    # Debian's packages need their own C library, and so its dynamic linker.
    ocloc = (libraries / "ld-linux-x86-64.so.2", "--library-path", libraries)
    program = next(root.glob("usr/bin/ocloc*"))
    (folder / "k.cl").write_text(source)
    files = ("-file", "k.cl", "-output", "k", "-output_no_suffix")
    run(*ocloc, program, "compile", *files, "-device", device, "-options", flags, folder=folder)
    run(*ocloc, program, "disasm", "-file", "k.bin", "-dump", ".", "-device", device, folder=folder)
    info = (folder / ".ze_info").read_text()
    code = next(folder.glob(".text.kernel_*.asm")).read_text()
    return Binary(
        registers=number_after("grf_count:", info),
        local_bytes=number_after("slm_size:", info, 0),
        spilled_bytes=number_after("spill_size:", info, 0) + number_after("private_size:", info, 0),
        lines=[line.strip() for line in code.splitlines() if line.strip()],
    )


def multiple(value: int, step: int) -> int:
    return -(-value // step) * step


def amd(target: str, register_file: int, step: int) -> Card:
    """A core is a workgroup processor: four SIMDs of 16 waves each."""

    def waves(registers: int) -> int:
        return 4 * min(16, register_file // multiple(registers, step))

    return Card("hip", target, build_amd, 32, waves, 128 * KIB, lambda x: multiple(x, KIB))


def nvidia(target: str) -> Card:
    """A core is a multiprocessor: four schedulers of 12 warps each."""

    def warps(registers: int) -> int:
        return 4 * min(12, 512 // multiple(registers, 8))

    return Card("cuda", target, build_nvidia, 32, warps, 100 * KIB, lambda x: x + KIB)


def intel(target: str, device: str, subgroup: int, threads: int, sizes: tuple[int, ...]) -> Card:
    """A core is an Xe-core, which holds half as many `threads` with the large register file."""
    return Card(
        language="opencl",
        target=target,
        build=lambda source, flags, folder: build_intel(device, source, flags, folder),
        subgroup=subgroup,
        subgroups=lambda registers: threads // 2 if registers > 128 else threads,
        local_bytes=128 * KIB,
        rounded=lambda asked: next(size * KIB for size in sizes if size * KIB >= asked),
    )


CARDS = {
    "gfx1030": amd("gfx1030", 1024, 16),
    "gfx1100": amd("gfx1100", 1536, 24),
    "gfx1201": amd("gfx1201", 1536, 24),
    "a770": intel("a770", "acm-g10", 8, 128, (1, 2, 4, 8, 16, 32, 64)),
    "b70": intel("b70", "bmg-g31", 16, 64, (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)),
    "sm86": nvidia("sm_86"),
}


def inner_loop(lines: list[str], useful: str) -> list[str]:
    """The instructions of the loop with the most useful ones, among those with no such loop inside.

    A loop reaches from a label to the last branch back to it. Without one, it is the whole kernel.
    """
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    for index, line in enumerate(lines):
        if line.endswith(":"):
            labels[line[:-1]] = index
        for target in re.findall(r"\bL(?:_x_)?\d+\b", line):
            if labels.get(target, index) < index:
                ends[labels[target]] = index + 1
    is_useful = [bool(re.search(useful, line)) for line in lines]
    loops = [(start, end) for start, end in ends.items() if any(is_useful[start:end])]
    innermost = [x for x in loops if not any(x[0] < start and end <= x[1] for start, end in loops)]
    start, end = max(innermost, key=lambda x: sum(is_useful[x[0] : x[1]]), default=(0, len(lines)))
    return [line for line in lines[start:end] if not line.endswith(":")]


def measure(card: str, source: str, flags: str, cache: Path) -> Usage:
    """Compiles a kernel, unless `cache` has its result from this version of this file."""
    key = hashlib.sha256(f"{Path(__file__).read_text()}{card}{flags}{source}".encode())
    entry = cache / f"{key.hexdigest()}.json"
    if entry.exists():
        return Usage(**json.loads(entry.read_text()))
    with tempfile.TemporaryDirectory() as folder:
        binary = CARDS[card].build(source, flags, Path(folder))
    code = "\n".join(binary.lines)
    kind = next((kind for kind, pattern in USEFUL.items() if re.search(pattern, code)), "FMA")
    loop = inner_loop(binary.lines, USEFUL[kind])
    useful = sum(len(re.findall(USEFUL[kind], line)) for line in loop)
    usage = Usage(
        binary.registers, binary.local_bytes, binary.spilled_bytes, len(loop), useful, kind
    )
    cache.mkdir(parents=True, exist_ok=True)
    partial = entry.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(asdict(usage)))
    partial.replace(entry)
    return usage
