"""TensorFlow's digits and the two ResNet-50 benchmarks, started as their docstrings say."""

import re

import pytest
from test_examples import ON_TWO_RANKS, run_example

SMALLEST = ("--batch-size", "2", "--image-size", "32", "--num-warmup-batches", "1")
TWO_STEPS = ("--num-batches-per-iter", "1", "--num-iters", "2")


def test_tensorflow_learns_digits_on_two_ranks():
    done = run_example("tensorflow_digits.py", "--epochs", "8", launcher=ON_TWO_RANKS)
    (accuracy,) = re.findall(r"Accuracy: ([\d.]+)%", done.stdout)
    assert float(accuracy) > 95
    assert done.stdout.count("Epoch 8/8") == 1


@pytest.mark.parametrize(
    ("framework", "options", "parameters", "types"),
    [
        ("pytorch", "", "25,557,032", "float32, sending float32"),
        (
            "pytorch",
            "--mixed-precision float16 --fp16-allreduce",
            "25,557,032",
            "float16, sending float16",
        ),
        # Keras gives its convolutions biases.
        (
            "tensorflow",
            "--mixed-precision float16 --fp16-allreduce",
            "25,583,592",
            "float16, sending float16",
        ),
    ],
)
def test_benchmark_reports_the_rate_of_a_rank_and_of_both(framework, options, parameters, types):
    script = f"{framework}_synthetic_benchmark.py"
    done = run_example(script, *SMALLEST, *TWO_STEPS, *options.split(), launcher=ON_TWO_RANKS)
    assert f"ResNet-50: {parameters} parameters" in done.stdout
    assert f"Computing in {types}" in done.stdout
    (per_rank,) = re.findall(r"per rank: ([\d.]+) \+- [\d.]+", done.stdout)
    (in_total,) = re.findall(r"in total: ([\d.]+) \+- [\d.]+", done.stdout)
    assert float(per_rank) > 0
    assert float(in_total) == pytest.approx(2 * float(per_rank), abs=0.02)
