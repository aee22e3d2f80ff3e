"""Calibrations and measured builds, judged by stock llama.cpp."""

import re

import numpy as np
import pytest
from conftest import LLAMA, Reader

PROGRAMS = {"LLAMA_PPL": str(LLAMA / "llama-perplexity"), "LLAMA_IMATRIX": str(LLAMA / "llama-imatrix")}


@pytest.fixture(scope="module")
def calibrated(repo):
    """Three layers of GPT-2, whose rows take K-quants."""
    (repo / "cut.yml").write_text(
        "merge_method: passthrough\nslices: [{sources: [{model: gpt2, layer_range: [0, 3]}]}]"
    )
    repo.scruple("merge cut.yml -o cut")
    repo.scruple("convert cut -o cut.gguf")
    repo.scruple("calibrate cut.gguf --chunks 8 -o calibration")


def test_the_imatrix_is_that_of_llama_imatrix(repo, calibrated):
    repo.scruple("calibrate cut.gguf --chunks 8 --runtime llama.cpp -o theirs", **PROGRAMS)
    ours, theirs = (
        {tensor.name: tensor.data for tensor in Reader(repo / name / "imatrix.gguf").tensors}
        for name in ("calibration", "theirs")
    )
    assert theirs.keys() <= ours.keys() and len(theirs) == 3 * 4 * 2
    for name, expected in theirs.items():
        # Calibration multiplies in bf16 where the processor can.
        assert np.linalg.norm(ours[name] - expected) < 0.02 * np.linalg.norm(expected), name


def test_a_measured_build_beats_the_stock_one_of_its_size(repo, calibrated):
    repo.llama("quantize", "--imatrix calibration/imatrix.gguf cut.gguf cut-stock.gguf Q4_K_M")
    size = (repo / "cut-stock.gguf").stat().st_size
    repo.scruple(f"quantize cut.gguf --calibration calibration --size {size}B -o cut-measured.gguf")
    assert (repo / "cut-measured.gguf").stat().st_size <= size
    repo.llama("perplexity", "-m cut.gguf -f text --chunks 2 --kl-divergence-base cut.logits")
    stock, measured = (
        float(
            re.search(
                r"Mean\s+KLD:\s*(\S+)",
                repo.llama("perplexity", f"-m cut-{name}.gguf --kl-divergence-base cut.logits --kl-divergence"),
            )[1]
        )
        for name in ("stock", "measured")
    )
    assert measured < 0.65 * stock

    score = repo.scruple(
        "eval cut-measured.gguf --battery text --chunks 2 --runtime llama.cpp --against cut.gguf", **PROGRAMS
    )
    assert score["kld"] == pytest.approx(measured, rel=0.05) and "llama-perplexity" in score["conditions"]["runtime"]
    damage = "damage cut.gguf --imatrix calibration --runtime llama.cpp --chunks 1 --units ffn_down@0 --drop Q2_K"
    assert repo.scruple(damage, **PROGRAMS)["labels"][0]["damage_kld"] > 0


def test_the_protocol_says_where_llama_cpp_ran(repo, calibrated):
    with_gpu = repo / "with-gpu"
    with_gpu.write_text(
        f"""#!/bin/sh
        case $1 in
          --version) echo 'version: 0.1.0 (build 12, commit abc)' ;;
          --list-devices) printf 'Available devices:\\n  CUDA0: A card (8192 MiB, 8000 MiB free)\\n' ;;
          *) echo "$@" > '{repo / "arguments"}'; exec '{PROGRAMS["LLAMA_PPL"]}' "$@" ;;
        esac"""
    )
    with_gpu.chmod(0o755)
    repo.scruple("battery add text -o sample")

    def runtime(program, options=""):
        command = f"eval cut.gguf --battery sample --chunks 1 --no-kld --runtime llama.cpp {options}"
        return repo.scruple(command, LLAMA_PPL=str(program))["conditions"]["runtime"]

    assert re.fullmatch(r"llama-perplexity b\d+-\w+, flash attention", runtime(PROGRAMS["LLAMA_PPL"], "--ngl 99"))
    assert runtime(with_gpu) == "llama-perplexity b12-abc, GPU, flash attention"
    assert runtime(with_gpu, "--ngl 0") == "llama-perplexity b12-abc, flash attention"
    assert "--device none" in (repo / "arguments").read_text()
