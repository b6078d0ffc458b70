"""`mcore-fixes check` on made-up records. test_oracle.py has it on those of real jobs."""

import json
import math
import zlib

import pytest

from mcore_fixes.cli import main
from tools import made_up_records as records

LAYERS = [f"decoder.layers.{n}.mlp.linear_fc{fc}.weight" for n in range(61) for fc in (1, 2)]
FEW = LAYERS[:12]
ODD = FEW[5]
NAN = [math.nan] * 128


def record(folder, change=None, names=FEW, ranks=2, steps=(1, 2), **fields):
    """A right run at that DP size. `change(held, step, rank)` gives another shard, or None."""
    for step in steps:
        for rank in range(ranks):
            held = [records.replicated(name, rank, step) for name in names]
            held = [(change and change(each, step, rank)) or each for each in held]
            layout = {"TP": 1, "PP": 1, "DP": ranks}
            records.write(folder, step, rank, held, world_size=ranks, layout=layout, **fields)
    return folder


def with_gradient(held, gradient):
    shard = held.shard._replace(gradient_squares=sum(value * value for value in gradient))
    return held._replace(shard=shard, gradient=gradient)


def scaling(factor, names=(ODD,), noise=0.0):
    def change(held, step, rank):
        name = held.shard.name
        rounding = records.unit_vector(f"rounding {name} {step}", 128)
        scale = factor if name in names else 1
        return with_gradient(held, [scale * g + noise * r for g, r in zip(held.gradient, rounding)])

    return change


@pytest.fixture
def check(capsys):
    def run(folder, against=None, as_json=True):
        arguments = ["check", str(folder), *(["--against", str(against)] if against else [])]
        status = main([*arguments, "--json"] if as_json else arguments)
        output = capsys.readouterr().out
        return status, json.loads(output) if as_json else " ".join(output.split())

    return run


def kinds(result):
    return [(each["kind"], each["tensor"], each["step"]) for each in result["findings"]]


@pytest.mark.parametrize("noise, unchecked", [(0, []), (0.001, [ODD])])
def test_rounding_hides_a_tiny_gradient_unless_it_is_the_same(noise, unchecked, tmp_path, check):
    reference = record(tmp_path / "reference", scaling(0.01), precision="bf16")
    run = record(tmp_path / "run", scaling(0.01, noise=noise), precision="bf16")
    status, result = check(run, reference)
    assert (status, [each["tensor"] for each in result["not_checked"]]) == (0, unchecked)


def test_a_right_run_passes_and_is_told_what_one_run_cannot_show(tmp_path, check):
    status, result = check(record(tmp_path))
    assert (status, result["ok"], result["findings"], result["not_checked"]) == (0, True, [], [])
    assert "One run cannot show" in check(tmp_path, as_json=False)[1]


def test_it_needs_no_framework(tmp_path, sandbox):
    sandbox.write("torch.py", "raise SystemExit('torch was imported')")
    done = sandbox.python("-m", "mcore_fixes", "check", record(tmp_path / "run"))
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("quantity", ["weights", "gradient"])
def test_copies_that_differ(tmp_path, check, quantity):
    def change(held, step, rank):
        if (held.shard.name, step, rank) == (ODD, 2, 3):
            return held._replace(**{quantity: [1.01 * each for each in getattr(held, quantity)]})

    status, result = check(record(tmp_path, change, ranks=4))
    assert (status, result["ok"], kinds(result)) == (1, False, [("replicas", ODD, 2)])
    assert "on rank 3 is not that on ranks 0-2" in check(tmp_path, as_json=False)[1]


def test_a_wrong_norm_names_the_fix_that_was_off(tmp_path, check):
    settings = {"clip_grad": 1, "perform_initialization": False, "tensor_model_parallel_size": 2}
    fields = {"norm": math.sqrt(len(FEW)) / 2, "settings": settings}
    record(tmp_path / "off", fixes_off={"uninitialized-grad-norm": False}, **fields)
    status, result = check(tmp_path / "off")
    assert (status, kinds(result)) == (1, [("norm", None, 1), ("norm", None, 2)])
    assert result["findings"][0]["fixes"] == ["uninitialized-grad-norm"]
    assert "0.500\N{MULTIPLICATION SIGN}" in check(tmp_path / "off", as_json=False)[1]
    assert "No fix of mcore-fixes explains" in check(record(tmp_path, **fields), as_json=False)[1]


def test_norms_that_differ_between_ranks(tmp_path, check):
    held = [records.replicated(name, rank=1) for name in FEW]
    record(tmp_path, steps=[1])
    records.write(tmp_path, 1, 1, held, world_size=2, layout={"TP": 1, "PP": 1, "DP": 2}, norm=9)
    [finding] = check(tmp_path)[1]["findings"]
    assert (finding["kind"], finding["ranks"]) == ("norm", [1])


def test_a_tensor_without_a_gradient(tmp_path, check):
    assert kinds(check(record(tmp_path, scaling(0)))[1]) == [("no-gradient", ODD, 1)]


@pytest.mark.parametrize("tokens, status", [(0, 0), (5, 0), (500, 1)])
def test_an_expert_needs_a_gradient_only_if_it_got_a_token(tmp_path, check, tokens, status):
    experts = [f"decoder.layers.0.mlp.experts.{n}.linear_fc1.weight" for n in (0, 1)]
    routing = {"decoder.layers.0.mlp.router.weight": [7, tokens]}
    record(tmp_path, scaling(0, experts[1:]), [*FEW, *experts], routing=routing)
    found, result = check(tmp_path)
    assert found == status and ("few tokens are masked" in str(result)) == (tokens == 5)


def test_nan_is_a_finding_unless_the_loss_scaler_skipped_the_step(tmp_path, check):
    def change(held, step, rank):
        return with_gradient(held, NAN) if (held.shard.name, step) == (ODD, 1) else None

    assert kinds(check(record(tmp_path / "bf16", change))[1]) == [("not-finite", ODD, 1)]
    record(tmp_path, change, steps=[1], has_loss_scale=True, was_skipped=True)
    assert check(tmp_path)[0] == 2
    assert check(record(tmp_path, steps=[2], has_loss_scale=True))[0] == 0


@pytest.mark.parametrize(
    "precision, noise, factor, status",
    [("fp32", 1e-5, 1, 0), ("fp32", 1e-5, 1.1, 1), ("bf16", 0.02, 1, 0), ("bf16", 0.02, 1.25, 1)],
)
def test_one_scaled_gradient(tmp_path, check, precision, noise, factor, status):
    run = record(tmp_path / "run", scaling(factor, noise=noise), precision=precision)
    found, result = check(run, record(tmp_path / "reference", ranks=1, precision=precision))
    assert (found, kinds(result)) == (status, [("differs", ODD, 1)] * status)
    for finding in result["findings"]:
        assert finding["scale"] == pytest.approx(factor, abs=0.01)


@pytest.mark.parametrize("noise", [0.07, 0.2])
def test_noise_that_would_hide_a_bug_is_no_all_clear(tmp_path, check, noise):
    run = record(tmp_path / "run", scaling(1, noise=noise), precision="bf16")
    status, text = check(run, record(tmp_path / "reference", precision="bf16"), as_json=False)
    assert status == 2 and "in fp32" in text


@pytest.mark.parametrize(
    "noise, factor, status", [(0.02, 0.7, 1), (0.17, 0.7, 2), (0.1, 0.8, 2), (0.17, 0.25, 1)]
)
def test_where_all_gradients_scatter_a_scale_must_be_further_off(
    tmp_path, check, noise, factor, status
):
    """A right hybrid model in bf16 scatters by 17%, and has one gradient at 0.69 of one rank's."""
    run = record(tmp_path / "run", scaling(factor, noise=noise), precision="bf16")
    assert check(run, record(tmp_path / "reference", precision="bf16"))[0] == status


def test_sixty_one_layers_make_one_line(tmp_path, check):
    run = record(tmp_path / "run", scaling(0.5, LAYERS[::2]), LAYERS)
    status, text = check(run, record(tmp_path / "reference", names=LAYERS), as_json=False)
    assert status == 1 and text.startswith("FOUND")
    assert "starts at decoder.layers.60.mlp.linear_fc1.weight" in text
    sizes = "50.0% off, 0.50\N{MULTIPLICATION SIGN} the reference"
    assert f"decoder.layers.[0-60].mlp.linear_fc1.weight: {sizes}" in text


def test_a_resumed_run_with_another_learning_rate(tmp_path, check):
    def change(held, step, rank):
        return held._replace(update=[10 * each for each in held.update])

    whole = record(tmp_path / "whole", steps=[1, 2, 3, 4])
    assert check(record(tmp_path / "right", steps=[3, 4]), whole)[0] == 0
    status, text = check(record(tmp_path / "wrong", change, steps=[3, 4], lr=0.01), whole, False)
    assert status == 1 and "The learning rate is 0.01, and 0.001 in the reference" in text


def test_clipping_by_a_noisy_norm_is_no_wrong_update(tmp_path, check):
    """In bf16 one large, noisy gradient makes the norm smaller, and so every update larger."""

    def change(size, update_scale):
        def changed(held, step, rank):
            scale, scatter = (size, size / 4) if held.shard.name == ODD else (1, 0.055)
            noise = records.unit_vector(f"noise {held.shard.name} {size} {step}", 128)
            gradient = [scale * g + scatter * n for g, n in zip(held.gradient, noise)]
            held = with_gradient(held, gradient)
            return held._replace(update=[update_scale * each for each in held.update])

        return changed

    reference = record(tmp_path / "reference", change(100, 1), precision="bf16")
    for update_scale, is_wrong in [(1.3, False), (2, True)]:
        run = record(tmp_path / str(is_wrong), change(75, update_scale), precision="bf16")
        assert bool(check(run, reference)[1]["findings"]) == is_wrong


def test_an_expert_whose_first_token_comes_in_one_run_only_is_not_checked(tmp_path, check):
    """Rounding rerouted that token. Adam takes a whole step where the reference only decays."""
    expert = "decoder.layers.0.mlp.experts.2.linear_fc1.weight"

    def change(first_step_with_a_token):
        def changed(held, step, rank):
            if held.shard.name != expert:
                return held
            if step == first_step_with_a_token:
                return with_gradient(held, [0.02 * each for each in held.gradient])
            idle = with_gradient(held, [0.0] * 128)
            return idle._replace(update=[each / 50 for each in held.update])

        return changed

    fields = {"names": [*FEW, expert], "precision": "bf16"}
    routing = {"decoder.layers.0.mlp.router.weight": [50, 50, 0]}
    run = record(tmp_path / "run", change(2), routing=routing, **fields)
    reference = record(tmp_path / "reference", change(None), routing=routing, **fields)
    status, result = check(run, reference)
    assert (status, kinds(result)) == (0, [])
    assert expert in [each["tensor"] for each in result["not_checked"]]


def other_weights(held, step, rank):
    return held._replace(weights=held.weights[::-1])


@pytest.mark.parametrize(
    "difference, way_out",
    [
        ({"change": other_weights}, "load one checkpoint"),
        ({"batch": {"tokens": [5, 8], "labels": [6, 8]}}, "--global-batch-size"),
        ({"dropout": [0.1]}, "--hidden-dropout 0"),
        ({"steps": [7, 8]}, "MCORE_FIXES_RECORD_STEPS=7,8"),
        ({"names": ["another.weight"]}, "the same model"),
    ],
)
def test_runs_that_cannot_be_compared(tmp_path, check, difference, way_out):
    run, reference = record(tmp_path / "run", **difference), record(tmp_path / "reference")
    status, result = check(run, reference)
    assert (status, result["ok"], result["findings"]) == (2, False, [])
    assert way_out in result["cannot_judge"][0]


def test_a_resumed_run_that_reads_its_data_from_the_start_is_told_so(tmp_path, check):
    reference = record(tmp_path / "reference", steps=(1, 2, 3))
    first_batch = records.make_header([], step=1).batch
    status, result = check(record(tmp_path / "run", steps=[3], batch=first_batch), reference)
    assert status == 2 and "resume its data loader" in result["cannot_judge"][0]


def test_a_resumed_run_that_counts_its_steps_anew_is_paired_by_batch(tmp_path, check):
    def third_step(held, step, rank):
        return records.replicated(held.shard.name, rank, step=3)

    reference = record(tmp_path / "reference", steps=(1, 2, 3))
    third_batch = records.make_header([], step=3).batch
    assert (
        check(record(tmp_path / "run", third_step, steps=[1], batch=third_batch), reference)[0] == 0
    )


def sealed(content):
    return content + zlib.crc32(content).to_bytes(4, "little")


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda content: b"", "cut short"),
        (lambda content: content[:-100], "cut short"),
        (lambda content: content.replace(b"\n", b"\r\n"), "not as text"),
        (lambda content: content.replace(b'"format":1', b'"format":2'), "format 2"),
        (lambda content: sealed(content[:-8]), "one sketch for each"),
        (lambda content: sealed(b'{"format":1,"a":1}\n'), "its header"),
    ],
)
def test_a_damaged_file(tmp_path, check, damage, cause):
    path = record(tmp_path) / "model0-step2-rank1.record"
    path.write_bytes(damage(path.read_bytes()))
    status, text = check(tmp_path, as_json=False)
    assert status == 2 and path.name in text and cause in text


def test_missing_ranks_mixed_runs_and_no_records(tmp_path, check):
    assert "holds no record" in check(tmp_path, as_json=False)[1]
    assert "is not a folder" in check(tmp_path / "typo", as_json=False)[1]
    record(tmp_path, ranks=4)
    (tmp_path / "model0-step1-rank2.record").unlink()
    status, text = check(tmp_path, as_json=False)
    assert status == 2 and "from rank 2" in text
    status, text = check(record(tmp_path, ranks=2), as_json=False)
    assert status == 2 and "more than one run" in text


def test_what_was_not_recorded_is_listed(tmp_path, check):
    status, result = check(record(tmp_path, unplaced={"it is odd": ["vision.weight"]}))
    assert status == 0 and [each["tensor"] for each in result["not_checked"]] == [
        "vision.weight",
        None,  # the norm
    ]
    assert "in what was checked" in check(tmp_path, as_json=False)[1]


def test_without_the_variable_nothing_is_loaded_for_recording(sandbox):
    code = "import sys, mcore_fixes; assert ('mcore_fixes.record' in sys.modules) is {}"
    sandbox.run(code.format(False))
    sandbox.run(code.format(True) + " and 'torch' not in sys.modules", MCORE_FIXES_RECORD="run")
