"""Stored certificates whose plant or controller has changed, and those in format 1."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import compose, parser

import ctrl_rl
from ctrl_rl import InputError, System
from ctrl_rl.compilation.tracing.tape import Op, Tape
from ctrl_rl.runs.outputs import RECORD_DIRECTORY
from ctrl_rl.verification.certificate import Certificate
from ctrl_rl.verification.loop import TracedLoop
from ctrl_rl.verification.storage import StoredCertificate, format_certificate, read_certificate
from fixtures import double_integrator, quick_solve, quick_train

PLANT_SOURCE = """
import ctrl_rl

system = ctrl_rl.System(dynamics=lambda x: x * (x * x / {radius}**2 - 1), state_bounds=([-3], [3]))
"""


def sum_squares(x):
    return x.square().sum(-1)


def compute_riccati_value(x):
    return 3**0.5 * sum_squares(x) + 2 * x.prod(-1)


def read_result(directory):
    return read_certificate(directory / "certificate.json").certificate


def check_directory(directory, **arguments):
    return ctrl_rl.check_certificate(directory, threads=1, **arguments)


def test_a_check_traces_the_recorded_file_again_revokes_and_restores(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "plant.py").write_text(PLANT_SOURCE.format(radius=2))
    ctrl_rl.certify(f"{project}/plant.py:system", lyapunov=sum_squares, level=3, out=project / "proof")
    copy = shutil.copytree(project, tmp_path / "copy")
    (copy / "plant.py").write_text(PLANT_SOURCE.format(radius=1))
    for _ in range(2):
        result = check_directory(copy / "proof")
        assert result.status == read_result(copy / "proof").status == "refuted"
        assert "traced again" in result.reason
    assert not read_result(copy / "proof").contains([1.5])
    page = (copy / "proof" / "certificate.html").read_text("utf-8")
    assert ">refuted<" in page
    assert ">proven<" not in page

    (copy / "plant.py").write_text(PLANT_SOURCE.format(radius=2))
    assert check_directory(copy / "proof").proven
    assert read_result(copy / "proof").proven
    assert read_result(copy / "proof").level == 3


def test_a_check_says_when_it_has_only_the_stored_program(tmp_path):
    system = double_integrator()
    arguments = {"lyapunov": compute_riccati_value, "out": tmp_path, "threads": 1}
    ctrl_rl.certify(system, policy=lambda x: -x[..., :1] - 3**0.5 * x[..., 1:], **arguments)
    result = check_directory(tmp_path)
    assert result.proven
    assert "only the stored program was checked" in result.reason
    with pytest.raises(InputError, match="also needs policy"):
        check_directory(tmp_path, system=system)
    assert read_result(tmp_path).proven
    assert check_directory(tmp_path, system=system, policy=lambda x: x[..., :1]).status == "refuted"
    assert read_result(tmp_path).level == 0
    assert not check_directory(tmp_path).proven


def write_format_1_certificate(directory, build_drift, level):
    """Write a certificate for V = x² on [−1, 1] that states `level` without a proof."""
    tape = Tape(1)
    ones = np.ones(1)
    loop = TracedLoop(tape, tape.power(0, 2), [build_drift(tape)], -ones, ones, 0 * ones, np.zeros(1, bool))
    record = json.loads(
        format_certificate(StoredCertificate(Certificate("proven", "", level, 1.0, loop=loop), None))
    )
    for key in ("sources", "is_trace_verified", "revoked_level"):
        del record[key]
    (directory / "certificate.json").write_text(json.dumps(record | {"format_version": 1}))


def test_a_format_1_program_is_not_trusted_at_ties(tmp_path):
    def build_drift(tape):
        """x·(1 − 2·sign(relu(0.5 − x))²), with format 1's sign of two values."""
        sign = tape.scale(2, tape.apply(Op.STEP, tape.apply(Op.RELU, tape.scale(-1, 0, 0.5))), -1)
        return tape.multiply(0, tape.scale(-2, tape.power(sign, 2), 1))

    write_format_1_certificate(tmp_path, build_drift, 0.81)
    assert not check_directory(tmp_path).proven
    assert not read_result(tmp_path).proven
    assert read_result(tmp_path).level <= 0.25


@pytest.mark.parametrize(("rate", "status"), [(-1, "proven"), (1, "refuted")])
def test_a_format_1_program_is_replaced_by_a_trace_of_the_given_system(tmp_path, rate, status):
    write_format_1_certificate(tmp_path, lambda tape: tape.scale(-1, 0), 0.81)
    assert "no proof about your System" in check_directory(tmp_path).reason
    system = System(dynamics=lambda x: rate * x, state_bounds=([-1], [1]))
    assert check_directory(tmp_path, system=system).status == status
    stored = read_certificate(tmp_path / "certificate.json")
    assert stored.certificate.status == status
    assert stored.is_trace_verified


@pytest.fixture(scope="module")
def certified_run(tmp_path_factory):
    run = quick_train(double_integrator(), tmp_path_factory.mktemp("runs") / "lqr", algo="lqr")
    assert ctrl_rl.certify(run, system=double_integrator(), lyapunov=compute_riccati_value, threads=1).proven
    return run.path


@pytest.mark.slow
@pytest.mark.parametrize(
    "lyapunov", [compute_riccati_value, lambda x: sum_squares(x) * (3 + x[..., 0]).lgamma()]
)
def test_certifying_a_run_again_revokes_a_certificate_of_another_plant(certified_run, tmp_path, lyapunov):
    directory = shutil.copytree(certified_run, tmp_path / "run")
    with pytest.raises(InputError, match="Pass it again as system="):
        ctrl_rl.certify(directory)
    assert read_result(directory).proven
    original = double_integrator()
    changed = original.replace(dynamics=lambda x, u: original.dynamics(x, u) + 50 * x**3)
    ctrl_rl.certify(directory, system=changed, lyapunov=lyapunov, threads=1)
    assert read_result(directory).volume < 0.2 * read_result(certified_run).volume


@pytest.mark.slow
@pytest.mark.parametrize(("has_recorded_hash", "cause"), [(True, "edited or replaced"), (False, "at x = ")])
def test_a_controller_that_differs_only_near_the_goal_is_refused(
    certified_run, tmp_path, has_recorded_hash, cause
):
    directory = shutil.copytree(certified_run, tmp_path / "run")
    if not has_recorded_hash:
        shutil.rmtree(directory / RECORD_DIRECTORY)
    model = onnx.load(directory / "controller.onnx")
    dead_zone = parser.parse_graph("""dead_zone (float[N, 1] command) => (float[N, 1] shrunk) {
        shrunk = Shrink <lambd = 0.01, bias = 0.0> (command)
    }""")
    graph = compose.merge_graphs(model.graph, dead_zone, [("action", "command")])
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [{"action": "command", "shrunk": "action"}.get(name, name) for name in names]
    graph.output[0].name = "action"
    model.graph.CopyFrom(graph)
    onnx.save(model, directory / "controller.onnx")
    with pytest.raises(InputError, match=cause):
        ctrl_rl.certify(directory, system=double_integrator(), lyapunov=compute_riccati_value, threads=1)
    assert read_result(directory).level == 0


@pytest.mark.slow
def test_a_region_runs_summary_and_report_follow_its_certificate(tmp_path):
    plant_file = tmp_path / "plant.py"
    plant_file.write_text(PLANT_SOURCE.format(radius=2))
    run = tmp_path / "run"
    quick_solve(f"{plant_file}:system", objective="region", region={"effort": 0.005, "width": 8}, out=run)
    plant_file.write_text(PLANT_SOURCE.format(radius=1))
    with pytest.raises(InputError, match="has changed"):
        check_directory(run)
    summary = json.loads((run / "summary.json").read_bytes())
    assert (summary["status"], summary["level"], summary["volume"]) == ("unknown", 0, 0)
    assert ">proven<" not in (run / "report.html").read_text("utf-8")
    plant_file.write_text(PLANT_SOURCE.format(radius=2))
    assert check_directory(run).proven
    assert json.loads((run / "summary.json").read_bytes())["status"] == "proven"
