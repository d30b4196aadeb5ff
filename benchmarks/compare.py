"""Times fp4kit against cuBLAS and Humming in one run, and prints each group's geometric means.

pip install humming-kernels==0.1.21.post1
python benchmarks/compare.py --tuned benchmarks/humming-tuned.json --json results.json --plot results.png
"""

from __future__ import annotations

import argparse
import functools
import json
import os
from pathlib import Path

import humming_peer

from fp4kit.bench import cases
from fp4kit.bench.measure import Options, Result, by_group
from fp4kit.cli import bench, charts, report
from fp4kit.core import files
from fp4kit.core.environment import find_device
from fp4kit.core.formats import FORMATS


def lead_over(peer: str, result: Result) -> float:
    return result.peer_us[peer] / result.time_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["all"], help="shape sets, or shapes as M,N,K")
    parser.add_argument("--max-rows", type=int, help="leave out the shapes with a larger M")
    parser.add_argument("--separated", action="store_true", help="run a small torch kernel between calls")
    parser.add_argument(
        "--tuned", type=Path, help='a JSON file of Humming configs by "M,N,K", to time as well'
    )
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path, help="a .png file")
    parser.add_argument("--overwrite", action="store_true")
    args = parser.parse_args()
    for path in filter(None, (args.json, args.plot)):
        files.check_writable(path, args.overwrite)

    # fp4kit runs with its default configs, whatever has been tuned on this machine.
    os.environ["FP4KIT_CACHE_DIR"] = os.devnull
    options = Options(find_device("cuda"), separated=args.separated, with_auto=not args.separated)
    chosen = [case for text in args.shapes for case in cases.named(text, options.device)]
    chosen = [case for case in chosen if case.m <= (args.max_rows or case.m)]
    tuned = args.tuned and json.loads(args.tuned.read_bytes())
    results = bench.run_gemms(
        chosen, list(FORMATS), options, functools.partial(humming_peer.contenders, tuned=tuned)
    )
    for times in (result.peer_us for result in results if tuned):
        # Anyone tuning Humming would keep its default where that is faster.
        times[humming_peer.TUNED] = min(times[humming_peer.DEFAULT], times[humming_peer.TUNED])

    if args.json:
        files.write(args.json, report.bench_json(results, options).encode(), args.overwrite)
    if args.plot:
        files.write(args.plot, charts.speedups(results, options, "png"), args.overwrite)
    report.show_table(report.gemm_table(results, options), options)
    for peer in results[0].peer_us:
        for format, groups in by_group(results, functools.partial(lead_over, peer)).items():
            print(
                f"{format} over {peer}:",
                ", ".join(f"{lead:.2f}x ({group})" for group, lead in groups.items()),
            )
    raise SystemExit(not all(result.correct for result in results))


if __name__ == "__main__":
    main()
