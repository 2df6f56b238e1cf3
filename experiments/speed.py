"""Every interface timed, beside its peers where it has any. Run it on an idle machine."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks import commands, controller, parallel, planning, sizes, system_step, training
from ctrl_rl.cli.tables import print_table
from ctrl_rl.runs import files
from ctrl_rl.runs.provenance import collect_provenance
from ctrl_rl.runs.report import make_key_value_table, write_report
from ctrl_rl.studies.publishing import make_slug

PARTS = {
    "commands": commands.measure,
    "controller": controller.measure,
    "sizes": sizes.measure,
    "system": system_step.measure,
    "parallel": parallel.measure,
    "tabular": planning.measure,
    "ppo": partial(training.measure, algo="ppo"),
    "ddpg": partial(training.measure, algo="ddpg"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for ppo and ddpg")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/speed"))
    arguments = parser.parse_args()
    tables = []
    with files.lock_directory(arguments.out):
        for name in arguments.algos:
            device = {"device": arguments.device} if name in ("ppo", "ddpg") else {}
            for table in PARTS[name](arguments.repeats, **device):
                files.write_csv(arguments.out / f"{make_slug(table.title)}.csv", table.rows)
                print_table(table.title, table.rows)
                tables.append(table)
        write_report(
            arguments.out / "report.html",
            "speed",
            [],
            [*tables, make_key_value_table("About", collect_provenance())],
        )
    print(f"Report: {arguments.out / 'report.html'}")


if __name__ == "__main__":
    main()
