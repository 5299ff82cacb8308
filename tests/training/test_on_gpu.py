"""The CUDA paths against the CPU's. They run in processes of their own, which see the GPU."""

import os
import shutil

import pytest

from benchmarks.gpu_check.parts import PARTS
from parallel import SoloGroup
from tests.parallel import test_sharded_linear as heads
from tests.support.launch import PYTHON, launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU"),
]
USUAL_PARTS = ("single", "horovod")


def on_gpus(*arguments):
    gpus = {"CUDA_VISIBLE_DEVICES": os.environ["RINGDANCE_TEST_GPUS"]}
    return launch(PYTHON, *arguments, env=gpus)


@pytest.mark.parametrize(
    "part",
    [pytest.param(part, marks=[] if part in USUAL_PARTS else pytest.mark.long) for part in PARTS],
)
def test_a_gpu_trains_as_the_cpu_does(part):
    on_gpus("-m benchmarks.gpu_check --out out", part).succeeded()


def test_the_sharded_layer_follows_the_dense_one():
    on_gpus("-m", __name__).succeeded()


if __name__ == "__main__":
    heads.all_layouts_follow_the_dense_layer(SoloGroup(), "cuda")
    heads.sampling_is_a_dense_step_on_the_chosen_rows(SoloGroup(), 1, 1, "cuda")
    heads.half_precision_is_close(SoloGroup(), "cuda")
