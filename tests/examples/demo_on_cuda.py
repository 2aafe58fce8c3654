"""The demo on two GPUs, against an unbroken run on the CPU. Other options go to the demo.

It trains resident and then offloaded. Each time it saves and consolidates halfway, and resumes in
new processes. Dropout is off, because no two kinds of device draw the same random numbers.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

DEMO = Path(__file__).resolve().parents[2] / "examples" / "finetune.py"
TOLERANCE = 1e-3
"""Of a loss. The demo prints four decimals, and AdamW magnifies the rounding of a gradient."""


def losses_in(output):
    """The training loss of each step, and then the held-out loss."""
    steps = re.findall(r"training loss (\S+)", output)
    return [float(loss) for loss in steps + re.findall(r"^loss \S+ -> (\S+)", output, re.MULTILINE)]


def run_all(run, steps, folder):
    """Each way's losses. `run` calls the demo with more options, and returns what it printed."""
    losses = {"cpu": losses_in(run("--no-dropout", "--device=cpu", f"--steps={2 * steps}"))}
    for name, options in ("resident", []), ("offloaded", ["--offload"]):
        options += ["--no-dropout", "--device=cuda", f"--steps={steps}"]
        first = run(*options, f"--save={folder / name}")
        second = run(*options, f"--resume={folder / name}")
        losses[name] = losses_in(first)[:-1] + losses_in(second)
    return losses


def largest_difference(losses):
    rows = zip(*losses.values(), strict=True)
    differences = [abs(loss - row[0]) for row in rows for loss in row]
    return max(differences, key=lambda each: (each != each, each))  # NaN is the worst


def main():
    parser = argparse.ArgumentParser(prog="scripts/demo-cuda", description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="before the save, and after it (5)")
    args, options = parser.parse_known_args()

    def run(*more):
        print("demo", *options, *more, flush=True)
        command = [sys.executable, DEMO, "--ranks=2", *options, *more]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(result.stdout, flush=True)
        if result.returncode:
            sys.exit(result.returncode)
        return result.stdout

    with tempfile.TemporaryDirectory() as folder:
        losses = run_all(run, args.steps, Path(folder))
    print(f"{'step':<9}" + "".join(f"{name:>11}" for name in losses))
    labels = [*range(1, 2 * args.steps + 1), "held out"]
    for label, *row in zip(labels, *losses.values(), strict=True):
        print(f"{label:<9}" + "".join(f"{loss:>11.4f}" for loss in row))
    difference = largest_difference(losses)
    print(f"The losses differ from the CPU's by at most {difference:.4f}; {TOLERANCE} is allowed.")
    sys.exit(not difference <= TOLERANCE)


if __name__ == "__main__":
    main()
