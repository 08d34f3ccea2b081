"""Every op of the op table in every runtime. Prints each case that neither matches nor is refused by name.

python -m experiments.export_ops --targets xnnpack litert --mixes plain float_op
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

from tests.export import op_cases, op_check

BUNDLE = 12


def main(args: argparse.Namespace, folder: Path) -> int:
    cases = [case for case in op_cases.cases(not args.one_rank) if re.search(args.match, case.name)]
    failed = 0
    for target in args.targets:
        for mix in args.mixes:
            counts: Counter[str] = Counter()
            for start in range(0, len(cases), BUNDLE):
                for case, verdict, detail in op_check.judge(cases[start : start + BUNDLE], target, mix, folder):
                    counts[verdict] += 1
                    if verdict != op_check.MATCHES:
                        print(f"  {verdict}: {case.name}: {detail}", flush=True)
            print(f"{target}, {mix}: {dict(counts)}", flush=True)
            failed += counts[op_check.WRONG]
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--targets", nargs="+", default=list(op_check.ROUTES), choices=op_check.ROUTES)
    parser.add_argument("--mixes", nargs="+", default=list(op_cases.MIXES), choices=op_cases.MIXES)
    parser.add_argument("--one-rank", action="store_true", help="try an op that takes any rank in only one")
    parser.add_argument("--match", default="", help="a regular expression for the cases' names")
    with tempfile.TemporaryDirectory() as temporary:
        raise SystemExit(main(parser.parse_args(), Path(temporary)) > 0)
