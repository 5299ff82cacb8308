import pytest

from ringdance.install import gpus


@pytest.fixture
def only_programs(monkeypatch, tmp_path):
    """A host with no GPU card, whose only programs are the given shell lines."""
    monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path / "pci")
    for name in ("HOROVOD_BUILD_CUDA_CC_LIST", "HOROVOD_CUDA_HOME", "CUDA_HOME", "CXX"):
        monkeypatch.delenv(name, raising=False)

    def only_programs(**scripts):
        (tmp_path / "bin").mkdir(exist_ok=True)
        for name, script in scripts.items():
            program = tmp_path / "bin" / name.replace("_", "-")
            program.write_text(f"#!/bin/sh\n{script}\n")
            program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    return only_programs
