"""The CUDA back end against NVIDIA's headers, and on the stand-ins for their libraries."""

import ctypes
import os
import re
import shutil
from pathlib import Path

import pytest

from harness import BUILD, ROOT, SIMULATE_GPU, assert_close, run
from tiny_model import SEQ, VOCAB, compile_tiny

PROGRAMS = BUILD / "tests" / "gpu"
CONFORMANCE = PROGRAMS / "conformance"


def conformance(*arguments, status=0, **settings):
    return run(SIMULATE_GPU, CONFORMANCE, *arguments, status=status, env=settings).stdout


def standin_folder():
    return Path(run(SIMULATE_GPU, "printenv", "LD_LIBRARY_PATH").stdout.strip().split(":")[0])


@pytest.fixture(scope="module")
def nvidia_prefixes():
    """Where the real headers are, and so the real libraries."""
    paths = run(ROOT / "tests/standins/find-cuda").stdout.splitlines()
    return [Path(folder).parent for folder in paths[1:]]


def test_declarations_match_the_real_headers():
    declared = run(PROGRAMS / "abi_declared").stdout
    assert "function DRIVER cuMemAlloc_v2\n" in declared
    assert declared == run(PROGRAMS / "abi_real").stdout


def test_real_libraries_export_every_symbol(nvidia_prefixes):
    files = {"NVRTC": "libnvrtc.so.1?", "BLAS": "libcublasLt.so.1?", "NCCL": "libnccl.so.2"}
    files["CUDNN"] = "libcudnn.so.9"
    # Only a toolkit has a stub of the driver; pip's packages give its header alone.
    if any(any(prefix.glob("lib*/stubs/libcuda.so")) for prefix in nvidia_prefixes):
        files["DRIVER"] = "stubs/libcuda.so"
    declared = run(PROGRAMS / "abi_declared").stdout
    for library, file in files.items():
        path = next(path for prefix in nvidia_prefixes for path in prefix.glob(f"lib*/**/{file}"))
        real = ctypes.CDLL(str(path), mode=os.RTLD_LAZY)
        symbols = re.findall(rf"^function {library} (\w+)$", declared, re.MULTILINE)
        assert symbols
        assert [symbol for symbol in symbols if not hasattr(real, symbol)] == []


@pytest.mark.sanitized
@pytest.mark.parametrize("priority", ["forward", "reverse"])
@pytest.mark.parametrize("group", ["driver", "kernels", "products", "nccl", "graphs"])
def test_conformance(group, priority):
    assert "FAIL" not in conformance(group, MLC_STANDIN_PRIORITY=priority)


@pytest.mark.sanitized
def test_cudnn_conformance():
    assert "FAIL" not in conformance("attention")
    assert "1 of 1" in conformance("attention", "deterministic", MLC_STANDIN_CUDNN="ordered")
    for case in ("segments", "on both sides"):  # these expect a refusal from that version
        assert "1 of 1" in conformance("attention", case, MLC_STANDIN_CUDNN="9.14")
    assert "no engine" in conformance("attention", "capped", status=1, MLC_STANDIN_CUDNN="none")


def test_cudnn_gets_the_nvrtc_of_its_own_cuda(tmp_path):
    """pip's cuDNN for CUDA 12, beside a toolkit of CUDA 13."""
    packages = tmp_path / "lib/python3.12/site-packages/nvidia"
    for folder in ("cudnn", "cuda_nvrtc"):
        (packages / folder / "lib").mkdir(parents=True)
    shutil.copy(standin_folder() / "libcudnn.so.9", packages / "cudnn/lib")
    env = dict.fromkeys(["CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV", "PATH", "HOME"], "")
    env |= {"LD_LIBRARY_PATH": f"{packages}/cudnn/lib:{standin_folder()}"}
    env |= {"MLC_STANDIN_CUDNN_CUDA": "12"}
    alone = run(CONFORMANCE, "attention", "capped", status=None, env=env)
    # This machine's own toolkit may be of CUDA 12.
    assert not alone.returncode or "`pip install nvidia-cuda-nvrtc-cu12`" in alone.stdout

    source = tmp_path / "nvrtc.c"
    source.write_text("int nvrtcVersion(int *a, int *b) { *a = 12, *b = 8; return 0; }")
    nvrtc = packages / "cuda_nvrtc/lib/libnvrtc.so.12"
    run("cc", "-shared", "-Wl,-soname,libnvrtc.so.12", "-o", nvrtc, source)
    assert "1 of 1" in run(CONFORMANCE, "attention", "capped", env=env).stdout


@pytest.mark.sanitized
def test_planted_faults_are_caught():
    assert "FAIL" not in conformance("planted")


@pytest.mark.parametrize("mode", ["aligned", "unfused", "none"])
def test_matmuls_are_right_where_cublas_has_no_algorithm(mode):
    assert "4 of 4" in conformance("products", "results", MLC_STANDIN_BLAS=mode)
    status = int(mode != "aligned")
    conformance("products", "all get an algorithm", status=status, MLC_STANDIN_BLAS=mode)


def test_the_fastest_method_is_found_once_and_kept(tmp_path):
    """On the stand-in's made-up clock, the second method is the fastest. An entry that is cut
    short counts for nothing."""

    def chosen():
        output = conformance("products", "timing", MLC_CACHE_DIR=str(tmp_path / "cache"))
        return int(re.search(r"method (\d+) of 6", output)[1])

    assert chosen() == 1
    (entry,) = tmp_path.glob("cache/*.verdict")
    for text, method in [("right 2\n" * 4 + "right 1\nwrong\n", 4), ("right 1\n", 1)]:
        entry.write_text(f"a product\n{text}")
        assert chosen() == method


def test_timing_passes_over_a_method_that_cublas_will_not_launch(tmp_path):
    settings = dict(MLC_STANDIN_BLAS="fickle", MLC_CACHE_DIR=str(tmp_path / "cache"))
    assert "method 1 of 6" in conformance("products", "timing", **settings)
    assert "NOT_SUPPORTED" in conformance("products", "every method", status=1, **settings)


@pytest.mark.parametrize("stages", [2, 3])
def test_a_pipeline_of_one_microbatch_keeps_nccls_groups_matched(work, stages):
    """A stage's run then holds its forward send, and the receive that answers it."""
    trainer = compile_tiny(work, f"--pp {stages} --microbatch 3")
    data = work.tokens(examples=9, length=SEQ, vocab=VOCAB)
    run = trainer.train(data, steps=3, device="cuda", env={"MLC_STANDIN_PRIORITY": "reverse"})
    assert_close(run.losses, compile_tiny(work).train(data, steps=3).losses, 1e-5)


def test_a_deterministic_run_keeps_its_sums_out_of_the_switch(work):
    trainer, data = compile_tiny(work, "--dp 3 --microbatch 1"), work.tokens(9, SEQ, VOCAB)

    def weights(*options, **settings):
        run = trainer.train(data, *options, steps=3, device="cuda", env=settings)
        return run.export.read_bytes()

    expected = weights("--deterministic")
    assert weights("--deterministic", MLC_STANDIN_NCCL="switch") == expected
    assert weights("--deterministic", MLC_STANDIN_NCCL="switch", NCCL_NVLS_ENABLE="1") != expected

    conf = work.new_path("nccl", ".conf")
    conf.write_text(
        "#NCCL_NVLS_ENABLE=0\nNCCL_NVLS_ENABLED=0\nNCCL_NVLS_ENABLE=1\nNCCL_NVLS_ENABLE=0"
    )
    site = dict(MLC_STANDIN_NCCL="switch", NCCL_CONF_FILE=str(conf))
    assert weights("--deterministic", **site, NCCL_NVLS_ENABLE="0") == expected
    run = trainer.train(data, "--deterministic", steps=3, device="cuda", env=site)
    assert run.export.read_bytes() != expected
    assert run.stderr.count("nccl.conf lets an NVSwitch do sums") == 1


def test_ranks_share_a_gpu_only_when_told_to():
    refusal = conformance("nccl", "in place", status=1, MLC_STANDIN_GPUS="1")
    assert "2 ranks need a GPU each, but this machine has 1" in refusal
    conformance("nccl", MLC_STANDIN_GPUS="1", MLC_SHARE_GPUS="1")


def test_a_driver_with_no_gpu_is_named():
    assert "sees no GPU" in conformance("describe", status=1, MLC_STANDIN_GPUS="0")


def test_a_missing_driver_is_named(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # hides a real one
    output = run(CONFORMANCE, "describe", status=1, env={"LD_LIBRARY_PATH": str(tmp_path)}).stdout
    assert re.search("cannot load the NVIDIA driver .* or use --device cpu", output)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("0", "is the toolkit's stub, and no driver"),
        ("12000", "the NVIDIA driver is for CUDA 12.0; update it"),
        ("12040", "cannot load NVRTC .* `pip install nvidia-cuda-nvrtc-cu12`"),
    ],
)
def test_an_older_driver_is_told_what_suits_it(tmp_path, version, message):
    (tmp_path / "libnvrtc.so.12").touch()  # hides a real one
    env = dict.fromkeys(["CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV", "PATH", "HOME"], "")
    env |= {"LD_LIBRARY_PATH": f"{tmp_path}:{standin_folder()}", "MLC_STANDIN_DRIVER": version}
    if version == "12040" and any(Path("/usr/local/cuda").glob("lib*/libnvrtc.so.12")):
        pytest.skip("the toolkit of this machine has that NVRTC")
    assert re.search(message, run(CONFORMANCE, "describe", status=1, env=env).stdout)


def test_simulate_gpu_refuses_wrong_settings():
    assert "usage" in run(SIMULATE_GPU, status=2).stderr
    env = {"MLC_STANDIN_PRIORITY": "backward"}
    assert "forward or reverse" in run(SIMULATE_GPU, "true", status=2, env=env).stderr
    run(SIMULATE_GPU, "sh", "-c", "exit 7", status=7)


@pytest.mark.parametrize(
    ("variable", "suffix", "folder"),
    [
        ("CUDA_HOME", "", "lib64"),
        ("CONDA_PREFIX", "", "lib"),
        ("VIRTUAL_ENV", "", "lib/python3.12/site-packages/nvidia/cu13/lib"),
        ("PATH", "/bin", "lib/python3.9/site-packages/nvidia/nccl/lib"),
    ],
)
def test_libraries_are_found_off_the_loader_path(tmp_path, variable, suffix, folder):
    """An empty file hides this machine's own NCCL, if it has one. It is no library."""
    standins = standin_folder()
    for name in ("bin", "hide", folder):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "hide/libnccl.so.2").touch()
    (tmp_path / folder / "libnccl.so.2").symlink_to(standins / "libnccl.so.2")
    env = dict.fromkeys(["CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV", "PATH"], "")
    env |= {"LD_LIBRARY_PATH": f"{tmp_path}/hide:{standins}", variable: f"{tmp_path}{suffix}"}
    assert re.search(f"NCCL: .*{folder}/libnccl", run(CONFORMANCE, "describe", env=env).stdout)
