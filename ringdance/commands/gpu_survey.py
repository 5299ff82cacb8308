"""Surveys the GPUs for `ringdance doctor`, which runs this in a process of its own."""

import contextlib
from typing import Any

import torch

from ringdance.runtime.gpu_problems import (
    broken_gpu_problem,
    unseen_gpus_problem,
    usable_gpu_count,
)
from ringdance.runtime.nvml import MismatchedDriver, find_driver


def survey_gpus() -> dict[str, Any]:
    """Return the working GPUs, the versions of CUDA and of the driver, and the first problem."""
    names, problem = [], unseen_gpus_problem()
    for index in range(usable_gpu_count()):
        own_problem = broken_gpu_problem(torch.device("cuda", index))
        if own_problem is None:
            names.append(torch.cuda.get_device_name(index))
        problem = problem or own_problem
    survey = {"cuda": torch.version.cuda, "gpus": names, "problem": problem}
    with contextlib.suppress(MismatchedDriver):
        driver = find_driver()
        if driver:
            survey["driver"] = f"{driver.version} for CUDA {driver.cuda}"
    return survey
