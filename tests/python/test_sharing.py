"""Tensors shared with `torch.multiprocessing`."""

from pathlib import Path

import pytest
from conftest import CLEARWAY, command

SHARING = {"NULLGPU_SHARING": "1", "NULLGPU_REAL_MEMORY": "1", "NULLGPU_MEMORY_MIB": "512"}


@pytest.mark.parametrize("mode", ["mapped", "segment"])
def test_two_processes_see_one_memory_and_both_let_go_of_it(mode):
    program = Path(__file__).with_name("shared_tensors.py")
    assert "shared under clearway" in command(CLEARWAY, "run", program, CLEARWAY_MEMORY_MODE=mode, **SHARING)


def test_a_handle_that_is_damaged_or_out_of_date_is_an_error_with_the_cause(run):
    run(
        """
        device, handle, *rest = block(32 * MIB).untyped_storage()._share_cuda_()
        torch.UntypedStorage._release_ipc_counter_cuda(*rest[2:4])
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        for wrong, cause in [
            (handle, "was freed and released"),
            (handle[:-1], "name no shared memory"),
            (handle[:8] + bytes(16) + handle[24:], "must be alive"),
            (handle[:24] + bytes(16) + handle[40:], "did not hand it over"),
        ]:
            with pytest.raises(RuntimeError, match=cause):
                torch.UntypedStorage._new_shared_cuda(device, wrong, *rest[:-1], False)
        """,
        **SHARING,
    )
