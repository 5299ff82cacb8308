"""Hosts with GPUs that torch cannot use. torch and ringdance both load a stand-in for NVML."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import main
from ringdance.commands import doctor
from ringdance.commands.gpu_survey import survey_gpus
from ringdance.inference.predicting import find_device
from ringdance.runtime import gpu_problems
from tests.support.launch import PYTHON, Outcome, launch
from utils import UserError

NVML = r"""
#include <stdlib.h>
#include <string.h>
static int number(const char *name) { return atoi(getenv(name)); }
int nvmlInit(void) { return number("NVML_STATUS"); }
int nvmlInit_v2(void) { return number("NVML_STATUS"); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = number("NVML_GPUS"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = number("NVML_CUDA"); return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "550.54"); return 0; }
"""
OLD_DRIVER = {"NVML_STATUS": "0", "NVML_GPUS": "8", "NVML_CUDA": "12040"}
SHORT = "-a lenet --dry-run"


def train_with(cifar, flags="", torch_cuda="13.0", **variables):
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("torch.version.cuda", torch_cuda),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        code = main.main(Outcome.words([Path(cifar), SHORT, flags]))
    return Outcome(code, out.getvalue(), err.getvalue())


def check_beside_an_old_driver(cifar):
    assert not torch.cuda.is_available()
    too_old = ("8 GPU(s) and driver 550.54", "up to 12.4", "needs CUDA 13.0", "--device cpu")
    for flags in ("", "--device cuda", "--multiprocessing-distributed"):
        train_with(cifar, flags).refused(*too_old)
    train_with(cifar, torch_cuda=None).refused("built without CUDA", "a torch for CUDA 12")
    train_with(cifar, torch_cuda="12.8", CUDA_VISIBLE_DEVICES="9").refused("DEVICES (9)")
    train_with(cifar, NVML_STATUS="18").refused("Reboot")

    Path("cpu.toml").write_text("device = 'cpu'")
    train_with(cifar, "--device cpu").succeeded()
    train_with(cifar, "--config cpu.toml --multiprocessing-distributed").succeeded()
    train_with(cifar, CUDA_VISIBLE_DEVICES="").succeeded()
    for no_gpu in ({"CUDA_VISIBLE_DEVICES": "-1"}, {"NVML_GPUS": "0"}, {"NVML_STATUS": "9"}):
        with mock.patch.dict(os.environ, no_gpu):
            assert gpu_problems.unseen_gpus_problem() is None

    with mock.patch("torch.version.cuda", "13.0"):
        finding = doctor.devices(survey_gpus(), has_driver=True)
        assert all(phrase in finding.state for phrase in too_old[:3])
        assert "Update the driver" in finding.remedy
        with contextlib.redirect_stderr(io.StringIO()) as err:
            assert find_device("auto").type == "cpu"
        assert "warning: this runs on the CPU" in err.getvalue()
        with pytest.raises(UserError, match="needs CUDA 13"):
            find_device("cuda")

    with one_gpu_whose_kernel_raises(None), mock.patch("torch.version.cuda", "12.8"):
        finding = doctor.devices(survey_gpus(), has_driver=True)
    assert finding[1:] == ("Tesla V100 (torch for CUDA 12.8, driver 550.54 for CUDA 12.4)", "")


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="CUDA would find the real GPU")
def test_gpus_that_cuda_does_not_see_are_refused_unless_the_cpu_was_chosen(cifar):
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", "libnvidia-ml.so.1"]
    subprocess.run(build, input=NVML, text=True, check=True)
    libraries = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("LD_LIBRARY_PATH")]))
    host = OLD_DRIVER | {"LD_LIBRARY_PATH": libraries, "CUDA_VISIBLE_DEVICES": None}
    launch(PYTHON, "-m", __name__, cifar, env=host).succeeded()


@contextlib.contextmanager
def one_gpu_whose_kernel_raises(error):
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda _: "Tesla V100",
        "get_device_capability": lambda _: (7, 0),
        "get_arch_list": lambda: ["sm_75", "sm_90"],
    }
    with (
        mock.patch.multiple(torch.cuda, **answers),
        mock.patch.object(gpu_problems, "_run_a_kernel", side_effect=error),
    ):
        yield


@pytest.mark.parametrize(
    ("error", "phrase"),
    [
        (
            "no kernel image is available for execution on the device",
            "V100 (sm_70), only for sm_75",
        ),
        ("CUDA-capable device(s) is/are busy or unavailable", "admits only one process"),
    ],
)
def test_a_gpu_that_cannot_run_a_kernel_is_refused(call, cifar, capsys, error, phrase):
    with one_gpu_whose_kernel_raises(RuntimeError(f"CUDA error: {error}\nCompile with ...")):
        call(cifar, SHORT).refused(phrase, "--device cpu")
        finding = doctor.devices(survey_gpus(), has_driver=True)
        assert find_device("auto").type == "cpu"
    assert finding.remedy
    assert phrase in finding.state + finding.remedy
    assert phrase in capsys.readouterr().err


if __name__ == "__main__":
    check_beside_an_old_driver(sys.argv[1])
