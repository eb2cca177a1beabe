"""The C++ example, on an exported bundle, beside the Python call.

It exports examples/cpp/workloads.json with the database's winners, and builds the example with CMake. Both sides time
ten calls in a row on inputs of the same shapes, on a GPU as one CUDA graph, and take the median of nine passes. They
take turns, and each one's best turn counts.
"""

import importlib.util
import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np
from harness import Figures, Report, Script

import attn_tune as at
from attn_tune.commands.options import json_option, target_option
from attn_tune.errors import AttnTuneError
from attn_tune.export.writing import export
from attn_tune.problem.workload import Workload, read_workloads
from attn_tune.runtime.sources import Tuned
from attn_tune.targets import open_target
from attn_tune.targets.target import Target

EXAMPLE = Path(__file__).parents[1] / "examples/cpp"
CALLS, PASSES = 10, 9  # as in the example
# Decodes are larger than L2. What it would keep of one copy of the inputs depends on what each program did before.
GPU_CASES, CPU_CASES = ("1x1on32768", "32x1on2048", "8x4on4096", "1x2048on2048"), ("4x1on1024", "1x128on128")


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise AttnTuneError(f"{command[0]} failed: {done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def build_example(bundle: Path, folder: Path) -> Path:
    packages = (importlib.util.find_spec(name).submodule_search_locations[0] for name in ("tvm_ffi", "tvm"))
    prefixes = ";".join([str(bundle), *packages])
    run("cmake", "-S", EXAMPLE, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefixes}", "-DCMAKE_BUILD_TYPE=Release")
    run("cmake", "--build", folder)
    return folder / "decode"


def measure(program: Path, calls: at.Dispatcher, like: Workload, target: Target, case: str, turns: int) -> Figures:
    batch, q_len, kv_len = map(int, case.replace("on", "x").split("x"))
    spec, rng, each = like.spec, np.random.default_rng(0), -(-kv_len // like.spec.page_size)
    noise = rng.standard_normal(1_000_003).astype(spec.dtype)
    q, pages = (
        (batch * q_len, spec.q_heads, spec.head_dim),
        (batch * each, spec.page_size, spec.kv_heads, spec.head_dim),
    )
    arrays = [np.resize(rng.permutation(noise), shape) for shape in (q, pages, pages)]
    indices = [rng.permutation(batch * each).reshape(batch, each), np.full(batch, kv_len)]
    indices += [np.arange(batch + 1) * q_len] * (q_len > 1)
    tensors = [*map(target.upload, arrays), *(target.upload(x.astype(np.int32)) for x in indices)]
    call = partial(calls.paged_attention, *tensors, causal=True, out=target.empty(q, spec.dtype))
    ours, theirs = [], []
    with target.measuring():
        call()
        replay = target.record([call] * CALLS)
        for _ in range(turns):
            ours.append(json.loads(run(program, batch, kv_len, q_len)))
            theirs.append(median(replay(PASSES + 1)[1:]) / CALLS)
    cpp_us = min(report["time_us"] for report in ours)
    return {"cpp_us": cpp_us, "python_us": min(theirs), "ratio": cpp_us / min(theirs), "config": ours[0]["config"]}


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--case", "cases", multiple=True, metavar="BxQonK", help="B sequences of Q queries on K keys.")
@click.option("--turns", type=click.IntRange(1), default=2, show_default=True)
@json_option
def main(target: str | None, cases: tuple[str, ...], turns: int, as_json: bool) -> None:
    place, (like,) = open_target(target), read_workloads(EXAMPLE / "workloads.json")
    report = Report(place, as_json)
    with tempfile.TemporaryDirectory() as folder:
        export(bundle := Path(folder, "bundle"), "library", [like.spec], Tuned(None).table(place.device))
        program, calls = build_example(bundle, Path(folder, "build")), at.Dispatcher()
        for case in cases or (CPU_CASES if place.is_host else GPU_CASES):
            report.add(case, partial(measure, program, calls, like, place, case, turns))
    report.finish(ratio=report.mean("ratio"))


if __name__ == "__main__":
    main()
