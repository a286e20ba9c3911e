"""Measures every figure in docs/figures.md, with the peers beside opassay in the same run.

python -m benchmarks.scorecard [SECTION ...] [--out FILE]. It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from opassay.data.environment import describe_environment

SECTIONS = ["kernel_corpora", "graph_corpus", "truth", "pretrained", "costs", "stability", "fusions", "fusion_speed"]
SECTIONS += ["triage_corpus", "triage_minilm", "triage_t5", "speed_gate", "history", "reports", "scale", "nnpa"]
SECTIONS += ["model_suite", "model_costs", "flux"]


def main():
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--out", type=Path, help="write the rows, with their details, as JSON")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    rows = []
    for section in options.sections or SECTIONS:
        for row in import_module(f"benchmarks.{section}").measure():
            print(f"{'met   ' if row.met else 'MISSED'} {row.what}: {row.measured} (target: {row.target})")
            if row.peers:
                print(f"       peers: {row.peers}")
            sys.stdout.flush()
            rows.append(row)
    if options.out:
        document = {"environment": describe_environment("cpu"), "rows": [asdict(row) for row in rows]}
        options.out.write_text(json.dumps(document, indent=1) + "\n")
    return int(not all(row.met for row in rows))


if __name__ == "__main__":
    sys.exit(main())
