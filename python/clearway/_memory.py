"""The memory lines of `clearway run --report`, at the full level."""


def start_report() -> None:
    """Start following what `report_lines` tells. The allocator keeps its peaks unasked."""


def report_lines() -> list[str]:
    """A line for each device that was used."""
    import torch

    peaks = {device: torch.cuda.max_memory_allocated(device) for device in range(torch.cuda.device_count())}
    return [f"cuda:{device}: peak {peak / 2**20:,.1f} MiB allocated" for device, peak in peaks.items() if peak]
