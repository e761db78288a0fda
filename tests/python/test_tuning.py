import csv
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import VARIANTS, assert_same, threads
from typer.testing import CliRunner

import nybble
from nybble import tuning
from nybble.cli import app

pytestmark = pytest.mark.cpu_only
ROOT = Path(__file__).parents[2]
SOLUTION = "blocked,strip=32,threads=1"
QUICK = ["--seconds", "0", "--rotate", "0"]


@pytest.fixture(autouse=True)
def _no_records():
    yield
    tuning.unload()


@pytest.fixture
def operands():
    return torch.randn(64, 256), torch.randn(256, 64)


@pytest.fixture
def record(operands, tmp_path):
    """The fields of a usable line."""
    tuning.save(tmp_path / "made", tuning.Record(tuning.explain(*operands).problem, SOLUTION, 1e-5))
    return json.loads((tmp_path / "made").read_text())


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def python(code, **variables):
    environment = (
        os.environ | {"OMP_NUM_THREADS": str(nybble.cpu.threads())} | {k: str(v) for k, v in variables.items()}
    )
    preamble = "import numpy as np, nybble; a, b = np.ones((64, 256), 'f'), np.ones((256, 64), 'f')\n"
    return subprocess.run([sys.executable, "-c", preamble + code], env=environment, capture_output=True, text=True)


def test_a_logged_problem_is_tuned_and_then_used_by_a_new_process(tmp_path):
    log, records = tmp_path / "a log é.jsonl", tmp_path / "my records"
    python("for _ in range(3): nybble.matmul(a, b)\nnybble.linear(a, a)", NYBBLE_GEMM_LOG=log)

    tuned = command("tune", log, "-o", records, *QUICK)
    used = python(
        "print(nybble.tuning.explain(a, b)); assert (nybble.matmul(a, b) == 256).all()", NYBBLE_TUNING_FILE=records
    )

    assert [json.loads(line)["count"] for line in log.read_text().splitlines()] == [3, 1]
    assert tuned.exit_code == 0, tuned.output
    assert (used.returncode, used.stderr) == (0, "")
    assert f"{tuning.read_records(records)[0].solution} (tuned): it is the record at {records}, line 1" in used.stdout
    assert "Tuned 0; 2 had a record already" in command("tune", log, "-o", records, *QUICK).output


def test_the_order_is_forced_then_tuned_then_the_model(operands, tmp_path, record):
    untuned, before = tuning.explain(*operands), nybble.matmul(*operands)

    tuning.load(tmp_path / "made")

    assert (untuned.origin, untuned.solution) == ("model", untuned.candidates[0])
    assert (tuning.explain(*operands).origin, tuning.explain(*operands).solution) == ("tuned", SOLUTION)
    assert tuning.explain(*operands, solution="Stream_A, threads=1").solution == "stream_a,threads=1"
    assert tuning.explain(*operands, solution="stream_a").origin == "forced"
    assert tuning.explain(operands[0][:63], operands[1]).origin == "model"
    assert tuning.explain(*operands, activation="relu").origin == "model"
    assert_same(nybble.matmul(*operands), before)


def test_shipped_records_are_usable_and_yield_to_the_users(tmp_path, record):
    lines = [json.loads(line) for line in (ROOT / "src/ops/gemm/shipped_records.jsonl").read_text().splitlines()]
    (tmp_path / "here").write_text("".join(json.dumps(line | {"device": record["device"]}) + "\n" for line in lines))
    assert len(tuning.read_records(tmp_path / "here")) == len(lines) > 0
    if record["device"] != lines[0]["device"]:
        pytest.skip("none is for this processor")
    problem = lines[0]["problem"]
    assert problem.keys() <= {"m", "n", "k", "threads", "a_dtype", "b_dtype", "out_dtype", "b_transposed"}
    dtype = getattr(torch, problem.get("a_dtype", "float32"))
    a, b = (torch.empty(problem[x], problem["k"], dtype=dtype) for x in "mn")
    b = b.T if "b_transposed" in problem else b.T.contiguous()

    with threads(problem["threads"]):
        shipped = tuning.explain(a, b)
        tuning.load(tmp_path / "here")
        assert (shipped.origin, shipped.solution) == ("shipped", lines[0]["solution"])
        assert tuning.explain(a, b).origin == "tuned"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"device": "Other CPU, avx2"}, "it is for the device 'Other CPU, avx2'"),
        ({"solution": "warp_speed"}, "unknown solution 'warp_speed'"),
        ({"solution": "blocked,unroll=4"}, "unknown parameter of a solution 'unroll'"),
        ({"solution": "blocked,strip=0"}, "strip=0, expected 16 to"),
        ({"solution": "blocked,threads=4000"}, "more threads than"),
        ({"solution": "stream_b"}, "does not support this problem"),
        ({"solution": "dot"}, "does not support this problem"),
        ({"solution": "blocked,family=fp32"}, "only a call can ask for it"),
        ({"solution": 7}, "solution is 7, expected a string"),
        ({"version": 2}, "version is 2, expected 1"),
        ({"problem": {"m": 1, "n": 1}}, "it has no 'k'"),
        ({"problem": {"m": -1, "n": 1, "k": 1}}, "m is -1, expected a size"),
        ({"problem": {"m": 1, "n": 1, "k": 1, "colour": 1}}, "unknown field 'colour'"),
        ({"problem": {"m": 1, "n": 1, "k": 1, "b_scheme": {"block_along": 3}}}, "block is"),
        ({"problem": {"m": 1, "n": 1, "k": 1, "device": "cuda"}}, "it is for the device"),
        (b'{"version": 1, "problem": {"m": 6', "not a whole JSON object"),
        (b"\xff\x00\xfe", "not a whole JSON object"),
        (b"[" * 5000, "nests more than"),
        (b" " * 20000 + b"1", "longer than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unusable_record_is_skipped_with_a_warning_that_names_its_line(operands, tmp_path, record, change, reason):
    bad = change if isinstance(change, bytes) else json.dumps(record | change).encode()
    other_build = json.dumps(record | {"nybble": "9.9.9"}).encode()
    (tmp_path / "records").write_bytes(other_build + b"\n\n" + bad)

    with pytest.warns(tuning.TuningWarning, match=f"records, line 3 is skipped: .*{reason}"):
        loaded = tuning.load(tmp_path / "records")

    assert [entry.solution for entry in loaded] == [tuning.explain(*operands).solution] == [SOLUTION]
    torch.testing.assert_close(nybble.matmul(*operands), operands[0] @ operands[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("read", [tuning.read_records, tuning.read_log])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, record, read):
    lines = [json.dumps(record | {"problem": record["problem"] | {"m": m}}) for m in (1, 2)]
    (tmp_path / "clean").write_text("\n".join(lines) + "\n")
    (tmp_path / "saved").write_bytes(f"\ufeff\r\n{lines[0]}\r\n \t\r\n\ufeff{lines[1]}".encode())
    (tmp_path / "wide").write_text(lines[0], "utf-16")

    assert read(tmp_path / "saved") == read(tmp_path / "clean")
    assert len(read(tmp_path / "clean")) == 2
    for name, reason in [("wide", "it is UTF-16"), ("absent", "No such file"), (".", "Is a directory")]:
        with pytest.raises(nybble.ArgumentError, match=reason):
            read(tmp_path / name)


def test_a_record_that_names_no_threads_is_for_the_default(operands, tmp_path):
    tuning.save(tmp_path / "records", tuning.Record({"m": np.int64(64), "n": 64, "k": 256}, SOLUTION))
    tuning.load(tmp_path / "records")

    assert tuning.explain(*operands).origin == "tuned"


def test_the_stored_sample_opens(tmp_path, record):
    sample = (ROOT / "tests/samples/tuning_records_v1.jsonl").read_text().splitlines()
    here = "".join(json.dumps(json.loads(line) | {"device": record["device"]}) + "\n" for line in sample)
    (tmp_path / "here").write_text(here)

    assert [entry.problem for entry in tuning.load(tmp_path / "here")] == [json.loads(x)["problem"] for x in sample]


def test_bad_files_in_the_environment_cost_only_a_warning(tmp_path):
    ran = python(
        "assert (nybble.matmul(a, b) == 256).all()", NYBBLE_TUNING_FILE=tmp_path / "x", NYBBLE_GEMM_LOG=tmp_path
    )

    assert ran.returncode == 0
    assert "No such file" in ran.stderr
    assert "Is a directory" in ran.stderr


def test_a_log_adds_up_runs_keeps_other_lines_and_outlives_a_kill(tmp_path, operands):
    log = tmp_path / "log"
    log.write_text("my notes")
    python("import os; nybble.matmul(a, b); os.kill(os.getpid(), 9)", NYBBLE_GEMM_LOG=log)
    with tuning.log(log):
        with tuning.log(os.devnull):
            nybble.matmul(*operands)
        nybble.matmul(*operands)
    nybble.matmul(*operands)

    notes, line = log.read_text().splitlines()
    assert (notes, json.loads(line)["count"]) == ("my notes", 3)
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


def test_an_interrupted_tuner_loses_no_record_and_resumes(tmp_path, record):
    log, records = tmp_path / "log", tmp_path / "records"
    log.write_text("".join(json.dumps({"m": m, "n": 16, "k": 16}) + "\n" for m in range(1, 30)))
    earlier = json.dumps(record) + '\n{"version": 1, "pro'
    records.write_text(earlier)
    arguments = [sys.executable, "-m", "nybble", "tune", log, "-o", records, "--rotate", "0", "--seconds", "0.02"]

    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as tuner:
        while records.read_text().count("\n") < 3 and tuner.poll() is None:
            time.sleep(0.005)
        tuner.send_signal(signal.SIGINT)
    resumed = command("tune", log, "-o", records, *QUICK)

    assert records.read_text().startswith(earlier)
    assert "line 2 is skipped" in resumed.output
    with pytest.warns(tuning.TuningWarning):
        assert sorted(entry.problem["m"] for entry in tuning.read_records(records)) == [*range(1, 30), 64]


def calls():
    x, w, stack = torch.randn(40, 96), torch.randn(50, 96), torch.randn(3, 96, 50)
    wide = {"c": torch.randn(40, 50), "beta": 1, "aux": torch.randn(40, 50).half(), "amax": torch.zeros(1)}
    yield x.T.contiguous().T, w.T, {"precision": "bf16x3", "alpha": 2.0, "activation": "silu"} | wide
    yield x.bfloat16(), w.T, {"activation": "gelu", "backward": True, "aux": wide["c"], "bias_grad": w[:, 0].clone()}
    yield x.half(), stack.half(), {"group_sizes": [30, 0, 10], "bias": w[:, 0]}
    yield x.expand(3, -1, -1), stack, {"out_scheme": "mxfp8"}
    yield x[:0], nybble.quantize(w, "nvfp4"), {"transpose_b": True}
    yield nybble.quantize(x, "mxfp4"), nybble.quantize(w * 1e-36, "mxfp4"), {"transpose_b": True}
    yield x[:2], nybble.quantize(w, "nvfp4"), {"transpose_b": True, "out_scheme": "nvfp4"}
    yield nybble.quantize(x, VARIANTS["mxfp6_e3m2"]), nybble.quantize(w.T, "mxfp4"), {}
    yield nybble.quantize(x, VARIANTS["nvfp4_rht"]), nybble.quantize(w.T, VARIANTS["nvfp4_rht"], axis="column"), {}


@pytest.mark.parametrize("index", range(9))
def test_the_tuner_replays_the_problem_of_a_call_and_every_candidate_is_right(index):
    a, b, options = list(calls())[index]
    explanation = tuning.explain(a, b, **options)

    result = tuning.tune(explanation.problem, seconds=0, rotating_bytes=0)

    assert result.problem == explanation.problem
    assert [timing.failure for timing in result.timings] == [""] * len(result.timings)
    assert result.best.seconds > 0
    nybble.matmul(a, b, solution=explanation.solution, **options)


def test_bench_gives_a_table_csv_json_and_a_plot(tmp_path):
    flags = ["bench", "-m", 20, "-n", 48, "-k", 64, "--a", "BF16", "--b", "MXFP4", "--transpose-b", "--bias", *QUICK]

    rows = json.loads(command(*flags, "--all", "--json", "--plot", tmp_path / "plot.png").stdout)
    sheet = list(csv.DictReader(io.StringIO(command(*flags, "--csv", "--solution", SOLUTION).stdout)))

    assert len({row["solution"] for row in rows}) > 1
    assert all(row["error"] < 0.01 and row["problem"]["b_scheme"] == "mxfp4" for row in rows)
    assert [(row["m"], row["solution"]) for row in sheet] == [("20", SOLUTION)]
    assert "20 x 64 x 48 bfloat16 @ mxfp4.T" in command(*flags).stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench -m 4 -n 4", "-k is missing"),
        ("bench -m 4 -n 4 -k 4 --a int8", "unknown scheme 'int8'"),
        ("bench -m 4 -n 4 -k 4 --solution best", "unknown solution 'best'"),
        ("bench -m 4 -n 4 -k 4 --a bf16 --precision tf32", "neither is one"),
        ("bench -m 4 -n 4 -k 4 --plot plot.txt", "--plot is plot.txt"),
        ("bench -m 9999999 -n 9999999 -k 4", "the problem needs about"),
        ("bench empty -m 4", "exclude each other"),
        ("bench bytes", "is uint8, expected float32"),
        ("tune empty", "holds no problem"),
        ("tune absent", "No such file"),
    ],
)
def test_a_command_names_the_cause_of_a_failure(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").touch()
    Path("bytes").write_text('{"m": 256, "n": 256, "k": 256, "bias": "uint8"}')

    result = command(*arguments.split(), *QUICK)

    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert message in result.stderr


def test_explaining_changes_nothing():
    out, state = np.zeros((4, 4), np.float32), torch.get_rng_state()

    tuning.explain(np.ones((4, 4), np.float32), np.ones((4, 4), np.float32), out=out)
    tuning.explain(torch.ones(4, 4), torch.ones(4, 4), out_scheme=nybble.scheme("mxfp4", rounding="stochastic"))

    assert not out.any()
    assert torch.equal(torch.get_rng_state(), state)
