"""Times the grouped GEMMs against torch's and Humming's in one run.

pip install humming-kernels==0.1.21.post1
python benchmarks/experts.py --json results.json
"""

from __future__ import annotations

import argparse
from pathlib import Path

import humming_peer

from fp4kit.bench.measure import Options
from fp4kit.cli import bench, report
from fp4kit.core import files
from fp4kit.core.environment import find_device
from fp4kit.core.formats import FORMATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--overwrite", action="store_true")
    args = parser.parse_args()
    if args.json:
        files.check_writable(args.json, args.overwrite)

    options = Options(find_device("cuda"))
    results = bench.run_experts(list(FORMATS), options, humming_peer.grouped_contenders)
    if args.json:
        files.write(args.json, report.bench_json(results, options).encode(), args.overwrite)
    report.show_table(report.experts_table(results, options), options)
    for each in results:
        lead = min(each.peer_us.values()) / each.time_us
        print(f"{each.layer}, {each.format}, {each.tokens} tokens: {lead:.2f}x Humming's faster setting")
    raise SystemExit(not all(each.correct for each in results))


if __name__ == "__main__":
    main()
