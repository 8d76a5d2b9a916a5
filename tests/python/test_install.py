"""`clearway.install()` and `clearway run`."""

import sys

from conftest import CLEARWAY, command

BACKEND = "import sys, torch; print('backend', torch.cuda.get_allocator_backend(), sys.argv[1:])"


def test_install_is_idempotent_and_starts_neither_cuda_nor_a_thread():
    program = """if True:
        import os, clearway, nullgpu, torch
        threads = os.listdir("/proc/self/task")
        clearway.install()
        clearway.install()
        assert os.listdir("/proc/self/task") == threads and os.environ["NCCL_GRAPH_REGISTER"] == "0"
        assert not torch.cuda.is_initialized() and nullgpu.counters()["context_retains"] == 0
        kept = torch.empty(1, device="cuda")
        clearway.install()
        assert torch.cuda.get_allocator_backend() == "clearway"
    """
    command(sys.executable, "-c", program)


def test_install_says_why_it_cannot_and_leaves_pytorch_as_it_was(tmp_path):
    program = """if True:
        import os, sys, clearway, pytest, torch

        def refused(cause, **variables):
            with pytest.MonkeyPatch.context() as patch, pytest.raises(clearway.InstallError, match=cause):
                for name, value in variables.items():
                    patch.setenv(name, value)
                clearway.install()

        refused("CLEARWAY_MEMORY_LIMIT is", CLEARWAY_MEMORY_LIMIT="plenty")
        refused("install g", CLEARWAY_CACHE_DIR=sys.argv[1], CXX="no-such-compiler")
        refused("does not compile", CLEARWAY_CACHE_DIR=sys.argv[1], CXX="false")
        refused("set CLEARWAY_CACHE_DIR", CLEARWAY_CACHE_DIR="/dev/null/cache")
        kept = torch.empty(1, device="cuda")
        refused("before anything uses a GPU")
        assert torch.cuda.get_allocator_backend() == "native"
    """
    command(sys.executable, "-c", program, tmp_path)


def test_run_takes_a_script_a_module_or_a_command_and_reaches_its_children(tmp_path):
    (tmp_path / "job.py").write_text(BACKEND)
    expected = "backend clearway ['--help', '--', 'a b']"
    for program in (["job.py"], ["-m", "job"], ["--", "sh", "-c", f'{sys.executable} job.py "$@"', "sh"]):
        assert expected in command(CLEARWAY, "run", *program, "--help", "--", "a b", cwd=tmp_path)


def test_run_keeps_the_exit_status_and_the_users_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('their hook ran')")
    (tmp_path / "job.py").write_text("import sys; assert 'torch' not in sys.modules; print('job'); sys.exit(7)")
    output = command(CLEARWAY, "run", tmp_path / "job.py", status=7, PYTHONPATH=str(tmp_path))
    assert output.endswith("their hook ran\njob\n")


def test_run_refuses_bad_usage_with_status_2_and_the_cause():
    for arguments, variables, cause in [
        (["missing.py"], {}, "no script missing.py"),
        (["-m"], {}, "needs a name"),
        (["--", "no-such-command"], {}, "cannot run no-such-command"),
        (["--", "true"], {"CLEARWAY_OOM_WAIT": "soon"}, "CLEARWAY_OOM_WAIT"),
        (["--", "true"], {"CLEARWAY_PYTHON": "/no/python"}, "CLEARWAY_PYTHON"),
    ]:
        assert cause in command(CLEARWAY, "run", *arguments, status=2, **variables)
