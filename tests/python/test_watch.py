"""`clearway run --watch`, and `clearway check` on what it writes. The jobs are real: two processes, with gloo groups.

Importing PyTorch takes seconds, so one process imports it and forks every job, each with a folder of its own.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import CLEARWAY, ROOT, command, since

JOBS = Path(__file__).with_name("stuck_jobs.py")


def check(folder):
    result = subprocess.run([CLEARWAY, "check", folder, "--json"], capture_output=True, text=True, check=False)
    return json.loads(result.stdout) if result.stdout else None


def site(mark):
    """The place of the line of `stuck_jobs.py` that ends with this comment."""
    (number,) = (n for n, line in enumerate(JOBS.read_text().splitlines(), 1) if line.endswith(f"# {mark}"))
    return f"{JOBS}:{number} in"


def shows(folder, mark):
    """Whether a dump has a thread at the marked line, and stuck unless that line polls."""
    with contextlib.suppress(FileNotFoundError):
        waits = [wait for dump in folder.glob("*.json") for wait in json.loads(dump.read_text())["waits"]]
        return any(site(mark) in str(wait["stack"]) and wait.get("stuck", True) == (mark != "polls") for wait in waits)


class Jobs:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [ROOT / "nullgpu/run", CLEARWAY, "run", "--fixes-only", "--watch", "0.5", JOBS],
                cwd=folder,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def ask(self, request):
        print(request, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n", self.log.read_text()

    def diagnose(self, name, *marks):
        """Start a job, and return the diagnosis once its dumps show all the marked lines."""
        dumps = self.folder / name / "clearway-dumps"
        self.ask(name)
        try:
            deadline = time.monotonic() + 60
            while not all(shows(dumps, mark) for mark in marks):
                assert time.monotonic() < deadline, self.log.read_text()
                time.sleep(0.05)
        finally:
            self.ask("kill")
        return check(dumps), dumps


def only_finding(diagnosis, kind, ranks):
    assert (diagnosis["verdict"], diagnosis["suspect_ranks"]) == ("problems", ranks), diagnosis
    (finding,) = diagnosis["findings"]
    assert finding["kind"] == kind, finding
    return finding["message"]


def a_cycle_names_both_ranks_lines_and_collectives(jobs):
    diagnosis, dumps = jobs.diagnose("cycle", "waits for first", "waits for second")
    message = only_finding(diagnosis, "cycle", [0, 1])
    assert f"Rank 0 is in `work.wait()` at {site('waits for first')}" in message
    assert f"Rank 1 is in torch.distributed.broadcast() at {site('waits for second')}" in message
    assert "all_reduce 1 of group 1" in message and "broadcast 1 of group 2" in message
    assert site("waits for first") in command(CLEARWAY, "check", dumps, status=1)
    assert f"To see why, run: clearway check {dumps}" in jobs.log.read_text()


def a_rank_that_is_busy_elsewhere_is_the_root_and_its_loader_is_no_rank(jobs):
    diagnosis, dumps = jobs.diagnose("busy", "waits for the busy rank", "polls")
    assert site("polls") in only_finding(diagnosis, "never-arrived", [1])
    assert len(list(dumps.glob("*.json"))) == 2


def a_wait_for_the_device_on_another_thread_is_named(jobs):
    diagnosis, _ = jobs.diagnose("device", "waits for the device", "waits for the device's rank")
    message = only_finding(diagnosis, "never-arrived", [0])
    assert f"torch.cuda.synchronize() at {site('waits for the device')}" in message


def a_wait_at_a_line_that_calls_no_sync_closes_a_cycle_too(jobs):
    diagnosis, _ = jobs.diagnose("launch", "blocks unasked", "waits for the launch")
    assert site("blocks unasked") in only_finding(diagnosis, "cycle", [0, 1])
    assert "CUDA_MODULE_LOADING=EAGER" in diagnosis["findings"][0]["advice"]


def a_rank_that_keeps_the_gil_still_writes_its_line(jobs):
    diagnosis, _ = jobs.diagnose("gil", "keeps the GIL", "waits for the GIL's rank")
    assert f"with the GIL held at {site('keeps the GIL')}" in only_finding(diagnosis, "never-arrived", [1])


def a_stall_that_ended_is_no_problem(jobs):
    jobs.ask("slow")
    jobs.ask("join")
    diagnosis = check(jobs.folder / "slow/clearway-dumps")
    assert (diagnosis["findings"], diagnosis["suspect_ranks"]) == ([], []), diagnosis
    assert {note["kind"] for note in diagnosis["notes"]} == {"stall-ended"}


def a_dump_outlasts_the_error_that_ends_its_wait(jobs):
    jobs.ask("failure")
    jobs.ask("join")
    assert site("gives up") in json.dumps(check(jobs.folder / "failure/clearway-dumps")["hang"])


def a_loop_that_is_always_at_one_line_is_not_stuck(jobs):
    jobs.ask("loop")
    jobs.ask("join")
    assert not shows(jobs.folder / "loop/clearway-dumps", "loops")


def a_dump_that_is_slow_to_write_is_not_taken_for_a_held_gil(jobs):
    jobs.ask("disk")
    jobs.ask("join")
    assert not [dump for dump in jobs.folder.glob("disk/*/*.json") if "kept the GIL" in dump.read_text()]


def frames_that_cannot_be_read_cost_the_dump_its_stacks_and_the_job_nothing(jobs):
    jobs.ask("garbled")
    jobs.ask("join")
    dumps = [json.loads(dump.read_text()) for dump in jobs.folder.glob("garbled/*/*.json")]
    assert [(dump["reason"], dump["waits"][0]["stack"]) for dump in dumps] == [("a thread kept the GIL", [])] * 2


@since((2, 8), "flight recorder for gloo")
def test_stuck_jobs_are_explained_and_moving_ones_are_not_blamed(tmp_path):
    jobs = Jobs(tmp_path)
    try:
        a_cycle_names_both_ranks_lines_and_collectives(jobs)
        a_rank_that_is_busy_elsewhere_is_the_root_and_its_loader_is_no_rank(jobs)
        a_wait_for_the_device_on_another_thread_is_named(jobs)
        a_wait_at_a_line_that_calls_no_sync_closes_a_cycle_too(jobs)
        a_rank_that_keeps_the_gil_still_writes_its_line(jobs)
        frames_that_cannot_be_read_cost_the_dump_its_stacks_and_the_job_nothing(jobs)
        a_stall_that_ended_is_no_problem(jobs)
        a_dump_outlasts_the_error_that_ends_its_wait(jobs)
        a_loop_that_is_always_at_one_line_is_not_stuck(jobs)
        a_dump_that_is_slow_to_write_is_not_taken_for_a_held_gil(jobs)
    finally:
        os.killpg(jobs.process.pid, signal.SIGKILL)
        jobs.process.communicate()


def test_reading_the_recorder_leaves_another_threads_capture_whole(run):
    run(
        """
        from clearway._watch import job

        # There is no NCCL here. Its recorder queries the events of the entries that it dumps.
        event, asked = torch.cuda.current_stream().record_event(), []
        torch._C._distributed_c10d._dump_nccl_trace_json = lambda entries: asked.append(event.query()) or b"{}"
        job._has_joined = True
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            kept = block(1).zero_()
            (reader := threading.Thread(target=job.recorders, kwargs={"entries": True})).start()
            reader.join()
        assert asked and nullgpu.counters()["invalidated_captures"] == 0
        """,
        CLEARWAY_FIXES_ONLY="1",
        NULLGPU_REAL_GRAPHS="1",
    )


@pytest.mark.parametrize("options", [["--watch", "90", "--report"], ["--report", "--watch=90s"]])
def test_the_time_reaches_a_command_and_a_bad_one_is_refused(options):
    program = "import os; print(os.environ['CLEARWAY_WATCH'])"
    assert command(CLEARWAY, "run", *options, "--", sys.executable, "-c", program) == "90\n"
    assert "seconds above 0" in command(CLEARWAY, "run", "--watch", "0", "--", "true", status=2)
