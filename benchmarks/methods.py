"""Every method on every public recording."""

import time
from dataclasses import replace

from benchmarks import report
from benchmarks.recorded import build_surveyed_context, evaluate_case
from probetrack.evaluate.trials import METHOD_NAMES, Trial, format_rate

CASES = [
    *(f"office/{name}" for name in ("steady", "brisk", "phones", "still", "single")),
    *(f"mall/{name}" for name in ("walks", "single")),
]


def format_cell(trial: Trial) -> str:
    score = trial.score
    return f"**{score.mean_m:.2f}** {score.located:.0%} {format_rate(trial.fixes_per_s)}"


def main() -> None:
    rows, means_m = [], {}
    for method in METHOD_NAMES:
        # Compile the kernels, on a copy of the context so that no training result is cached.
        evaluate_case(replace(build_surveyed_context("office")), method, "office/phones")
        trials, seconds = [], []
        for case in CASES:
            tracking_context = build_surveyed_context(case.split("/")[0])
            start_s = time.perf_counter()
            trials.append(evaluate_case(tracking_context, method, case))
            seconds.append(time.perf_counter() - start_s)
        rows.append([f"`{method}`", *map(format_cell, trials), f"{max(seconds):.1f}"])
        means_m[method] = [trial.score.mean_m for trial in trials]
    win_counts = {
        method: sum(
            error_m < 0.9 * ukf_error_m
            for error_m, ukf_error_m in zip(means_m[method], means_m["ukf"], strict=True)
        )
        for method in ("hmm", "particle")
    }
    report.publish_section(
        "methods",
        "Every method on real recordings",
        "Each cell gives the **mean error in metres**, the fraction of true positions located,"
        " and fixes per CPU second, as `probetrack evaluate` reports them. Models are fitted to"
        " each building's survey with default settings; in the mall, the fit also estimates the"
        " sniffer positions. All methods except `refined` are live. The last column is the"
        " longest run time of any case, from reading its files to scoring, including training but"
        " not kernel compilation.",
        report.format_table(["Method", *CASES, "Slowest (s)"], rows),
        f"`hmm` has a mean error more than 10% below that of `ukf` in {win_counts['hmm']} of"
        f" these {len(CASES)} cases, and `particle` in {win_counts['particle']}.",
    )


if __name__ == "__main__":
    main()
