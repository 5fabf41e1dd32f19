"""The steps that use the GPU: tests, sanitizers and benchmarks."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gpu_check import judges, machine
from gpu_check.build import CORES, Build, lacks_packages
from gpu_check.machine import ROOT, Gpu
from gpu_check.runner import FAILED, Stage, Step, Verdict

SHARDS = max(1, min(CORES // 3, 6))  # each of the C++ and the Python tests
PASSIVE = ("env", "OMP_WAIT_POLICY=passive")  # spinning threads would starve the other processes
ON_THE_CPU = "Cpu.*:FirstCall.*:*_serial:*_threaded"
LARGEST = "Offsets.*"  # 16 GiB each, so they take turns

# Small cases that between them reach the planner and the merge, and each loader and main loop of
# each kernel.
RACE_CASES = (
    "*/dims_128_128",
    "*/pages_shared_of_1",
    "*/layout_odd_strides_dim_72",
    "*/sharing_binary_tree",
    "*/latent_dims_576_512",
    "*/fp8_dims_128_128",
    "Table/Backward.*/batch_ragged_*",
)
MEMORY_CASES = (
    *RACE_CASES,
    "*/dims_192_128",
    "*/dims_256_256",
    "*/latent_odd_dims_*",
    "*/pages_table_padded_with_*",
    "*/pages_window_starts_inside_one_of_48",
    "*/mask_prefill_beside_decode",
    "*/dense_without_any_array",
    "*/fp8_pages_of_3",
    "*/fp8_with_all_scoring",
    "*/rotary_three_pairs_*",
    "Table/Backward.*/score_all_at_once_*",
    "Table/Backward.*/layout_only_v_misaligned_*",
    "BackwardErrors.ABadEntryOnAGpu*/cuda0_*",
    "Merge.*/cuda0_*",
    "Append.*/cuda0_*",
    "BadValues.*/cuda0_*",
    "Graphs.OneOfUpdateAndRunServesAnyDecodeBatch/cuda0_*",
    "Workspaces.TheReportedSize*/cuda0_*",
)
SANITIZER_OPTIONS = {
    # The library checks CUDA's errors itself. The stream-order check has known false positives.
    "memcheck": ["--padding=256", "--report-api-errors=no", "--track-stream-ordered-races=no"],
    "racecheck": ["--racecheck-num-workers=2"],
    "synccheck": [],
}
# The versions whose release notes last fix false positives on the Hopper kernel's instructions.
TRUSTED_ON_HOPPER = {"racecheck": "2026.1", "synccheck": "2025.4"}
HOPPER_KERNEL = "kernel_substring=4cuda4sm90"  # its namespace, mangled

MAIN_SUITES = ("--suite=gpu-shared", "--suite=gpu-unshared")
INVARIANT_SAMPLE = ("system-prompt", "doc-qa", "rollouts", "batch-64", "one-long")


class Checks:
    def __init__(self, build: Build, gpu: Gpu, sanitizer_version: str | None) -> None:
        self._build, self._layout, self._gpu = build, build.layout, gpu
        self._sanitizer_version = sanitizer_version or ""

    def stages(self) -> list[Stage]:
        tests = [self._instructions(), self._native(), self._python()]
        sanitizers = [self._sanitizer("memcheck", "memcheck", MEMORY_CASES)]
        for tool, trusted in TRUSTED_ON_HOPPER.items():
            others = f"--kernel-name-exclude={HOPPER_KERNEL}"
            sanitizers.append(self._sanitizer(tool, tool, RACE_CASES, others))
            if self._gpu.is_hopper:
                alone = f"--kernel-name={HOPPER_KERNEL}"
                step = self._sanitizer(f"{tool}-sm90", tool, RACE_CASES, alone, trusted=trusted)
                sanitizers.append(step)
        forced = self._bench(20, "sm80", *MAIN_SUITES, "--no-peers", "--gpu-kernel=sm80")
        return [
            Stage(100, tests),
            Stage(60, sanitizers),
            self._bench(25, "floor", *MAIN_SUITES, "--no-peers"),
            self._bench(15, "mla", "--suite=gpu-mla", "--no-peers"),
            self._bench(10, "features", "--suite=gpu-features", "--no-peers"),
            self._bench(15, "planning", "--planning"),
            *([forced] if self._gpu.is_hopper else []),
            self._bench(15, "other", "--suite=gpu-other", "--no-peers"),
            self._bench(10, "invariant", *INVARIANT_SAMPLE, "--no-peers", "--batch-invariant"),
            # Last, since their time is the hardest to foresee: cuDNN compiles for each shape.
            self._bench(35, "prefill", "--suite=gpu-prefill"),
            self._bench(30, "backward", "--suite=gpu-backward"),
            self._bench(50, "peers", *MAIN_SUITES),
        ]

    def _lacks_python(self, *packages: str) -> str:
        return self._build.lacks_extension() or lacks_packages(
            "numpy", "torch", "ml_dtypes", "tqdm", *packages
        )

    def _instructions(self) -> Step:
        program = self._layout.instruction_tests
        obstacle = partial(self._build.lacks_program, program)
        return Step("instruction-tests", [[program]], judges.googletest, obstacle)

    def _native(self) -> Step:
        program = self._layout.native_tests
        shard = [*PASSIVE, f"GTEST_TOTAL_SHARDS={SHARDS}"]
        commands: list[list[str | Path]] = [
            [*shard, f"GTEST_SHARD_INDEX={i}", program, f"--gtest_filter=-{ON_THE_CPU}:{LARGEST}"]
            for i in range(SHARDS)
        ]
        commands.append([*PASSIVE, program, f"--gtest_filter={LARGEST}-{ON_THE_CPU}"])
        obstacle = partial(self._build.lacks_program, program)
        return Step("native-tests", commands, judges.googletest_on_a_gpu, obstacle)

    def _python(self) -> Step:
        plugins = ["-p", "gpu_check.pytest_plugin", "-p", "no:cacheprovider"]
        # Inductor would start a compiler for every core, in every shard.
        pytest = [*PASSIVE, "TORCHINDUCTOR_COMPILE_THREADS=1", sys.executable, "-m", "pytest"]
        pytest += ["-v", "-rfEs", "--color=no", *plugins, str(ROOT / "tests/python")]
        commands = [[*pytest, f"--shard={index}/{SHARDS}"] for index in range(SHARDS)]
        return Step("python-tests", commands, judges.pytest, partial(self._lacks_python, "pytest"))

    def _sanitizer(
        self, name: str, tool: str, cases: Sequence[str], *kernels: str, trusted: str = ""
    ) -> Step:
        sanitizer, program = machine.cuda_tool("compute-sanitizer"), self._layout.native_tests
        command: list[str | Path] = [*PASSIVE, sanitizer or "", f"--tool={tool}", *kernels]
        command += ["--error-exitcode=9", "--print-limit=10", *SANITIZER_OPTIONS[tool]]
        command += [program, f"--gtest_filter={':'.join(cases)}"]

        def obstacle() -> str:
            missing = "no compute-sanitizer beside nvcc or on PATH"
            return self._build.lacks_program(program) if sanitizer else missing

        def judge(status: int, log: str) -> Verdict:
            result, reason = judges.sanitizer(status, log, cases)
            if result == FAILED and self._sanitizer_version < trusted:
                reason += f" (before {trusted}, {tool} has known false positives on Hopper)"
            return result, reason

        return Step(name, [command], judge, obstacle)

    def _bench(self, seconds: float, label: str, *options: str) -> Stage:
        name = f"bench-{label}"
        bench = ["env", "TQDM_DISABLE=1", sys.executable, "-m", "trunkline", "bench"]
        command = [*bench, *options, "--device=cuda:0", "--rounds=5"]
        command.append(f"--json={self._layout.figures(name)}")
        return Stage(seconds, [Step(name, [command], judges.benchmark, self._lacks_python)])
