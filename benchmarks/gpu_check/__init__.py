"""Checks of ringdance on a GPU host, which scripts/gpu-check.sh runs. See docs/gpu-check.md.

`parts` lists the checks, `runner` launches them, and `results` keeps their rows. None of these
imports torch, so a broken installation still gets its report. `worker` runs on each rank, and
calls the checks in `weights`, `step`, `learning` and `speed`.
"""
