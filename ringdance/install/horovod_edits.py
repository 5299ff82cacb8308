"""The changes that Horovod 0.28.1 needs for today's torch, compilers, Pythons and MPIs."""

from dataclasses import dataclass
from pathlib import Path

from ringdance.install.commands import InstallError

VERSION = "0.28.1"


@dataclass(frozen=True)
class Edit:
    """Replaces each `old` in `file` by `new`. With an empty `old`, it adds the file."""

    file: str
    old: str
    new: str


_BUILD = (
    # torch's headers need C++20. Both files must agree, or Gloo's symbols clash when linking.
    Edit("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    Edit("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    # Debug information makes the build slower and the wheel far larger.
    Edit("setup.py", "'RelWithDebInfo'", "'Release'"),
    # From gcc 13 on, the other standard headers no longer bring <string> along.
    Edit("horovod/common/group_table.h", "#include <queue>", "#include <queue>\n#include <string>"),
    # From gcc 14 on, a template may not assign to a const member, even if it is never used.
    Edit(
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
        "const size_type count_;",
        "size_type count_;",
    ),
    # Python 3.12 has no distutils.
    Edit(
        "horovod/torch/CMakeLists.txt",
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
    Edit(
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # A driver always has the name with a version. The other comes with its development files.
    Edit("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so",', 'dlopen("libcuda.so.1",'),
)

_LAUNCH, _MPI, _GLOO = (f"horovod/runner/{name}.py" for name in ("launch", "mpi_run", "gloo_run"))
_IMPORT_HOOKS = "from horovod.runner import ringdance_hooks\n"

_FOR_EACH_MPI = (
    # Open MPI 5.0.10 and later take long options only with two dashes. Older ones take both.
    Edit(_MPI, "['-bind-to none', '-map-by slot']", "['--bind-to none', '--map-by slot']"),
    Edit(_MPI, "'-mca ", "'--mca "),
    # Only some builds of MPICH have that word in their banner, but all name their launcher.
    Edit(
        _MPI, "        elif 'MPICH' in output:\n", "        elif 'MPICH' in output or is_hydra:\n"
    ),
    Edit(
        _MPI,
        "    if exit_code == 0:\n",
        "    is_hydra = 'HYDRA' in output and 'Intel(R) MPI' not in output\n"
        "    if exit_code == 0:\n",
    ),
)

_HOOKS = (
    Edit(
        "horovod/runner/ringdance_hooks.py",
        "",
        Path(__file__).with_name("horovodrun_hooks.py").read_text(),
    ),
    Edit(_LAUNCH, "import horovod\n", f"import horovod\n{_IMPORT_HOOKS}"),
    Edit(_MPI, "from shlex import quote\n", f"from shlex import quote\n{_IMPORT_HOOKS}"),
    Edit(_GLOO, "from shlex import quote\n", f"from shlex import quote\n{_IMPORT_HOOKS}"),
    Edit(_LAUNCH, "def _run(args):\n", "def _run(args):\n    ringdance_hooks.prefer_own_mpi()\n"),
    Edit(
        _LAUNCH,
        "    config_parser.set_env_from_args(env, args)\n\n    def gloo_run_fn",
        "    config_parser.set_env_from_args(env, args)\n"
        "    env.update(ringdance_hooks.terminal_variables(settings))\n\n    def gloo_run_fn",
    ),
    Edit(
        _MPI,
        "'-l' if impi_or_mpich else '--allow-run-as-root --tag-output'",
        "'' if impi_or_mpich else '--allow-run-as-root '\n"
        "    basic_args += ringdance_hooks.output_flags(settings, impi_or_mpich)",
    ),
    Edit(
        _MPI,
        "os.execve('/bin/sh', ['/bin/sh', '-c', mpirun_command], env)",
        "ringdance_hooks.run_mpirun(mpirun_command, env, impi_or_mpich)",
    ),
    # The index is what Gloo's launcher puts before each line.
    Edit(
        _GLOO, "index=index,", "index=None if ringdance_hooks.is_on_terminal(settings) else index,"
    ),
    Edit(
        _GLOO,
        "    signal.signal(signal.SIGINT, set_event_on_signal)\n"
        "    signal.signal(signal.SIGTERM, set_event_on_signal)\n",
        "    if elastic:\n"
        "        signal.signal(signal.SIGINT, set_event_on_signal)\n"
        "        signal.signal(signal.SIGTERM, set_event_on_signal)\n"
        "    else:\n"
        "        ringdance_hooks.StopRequests(event.set).listen()\n",
    ),
    # A run that was stopped exits 75, and the launcher's own traceback would hide its last words.
    Edit(
        _GLOO,
        "raise RuntimeError('Horovod detected",
        "raise (RuntimeError if settings.run_func_mode else SystemExit)('Horovod detected",
    ),
    Edit(_GLOO, "def register_shutdown_event():", "def register_shutdown_event(elastic=True):"),
    Edit(
        _GLOO,
        "    event = register_shutdown_event()\n    args_list",
        "    event = register_shutdown_event(elastic=False)\n    args_list",
    ),
)

EDITS = (*_BUILD, *_FOR_EACH_MPI, *_HOOKS)
# Horovod turns CUDA on wherever it finds nvcc, even on a machine without a GPU.
WITHOUT_CUDA = Edit(
    "cmake/Modules/FindPytorch.cmake",
    'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
    "set(Pytorch_CUDA FALSE)",
)


def apply_edits(source: Path, edits: tuple[Edit, ...]) -> None:
    for edit in edits:
        path = source / edit.file
        if not edit.old:
            path.write_text(edit.new)
            continue
        text = path.read_text()
        if edit.old not in text:
            raise InstallError(f"{edit.file} lacks {edit.old!r}: it is not Horovod {VERSION}'s.")
        path.write_text(text.replace(edit.old, edit.new))
