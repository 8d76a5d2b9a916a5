"""Prints as JSON what the installed PyTorch has and can do, or a string that says why it can use no GPU."""

import importlib.util
import json
from pathlib import Path


def libraries(torch: Path) -> list[str]:
    """The folders in which wheels keep the vendor's libraries."""
    beside = [*torch.parent.glob("nvidia/*/lib"), *torch.parent.glob("_rocm_sdk_*/lib")]
    return [str(folder) for folder in [*sorted(beside), torch / "lib"]]


def describe() -> object:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    import torch

    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} finds no GPU"
    return {
        "summary": f"PyTorch {torch.__version__}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}",
        "is_cuda": torch.version.hip is None,
        "computes": (torch.ones(1).cuda() + 1).item() == 2,
        "libraries": libraries(Path(torch.__file__).parent),
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
