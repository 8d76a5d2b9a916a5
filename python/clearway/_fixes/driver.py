"""The few driver calls that PyTorch does not offer, through ctypes, which frees the GIL for each."""

import abc
import contextlib
import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

_NOT_SUPPORTED, _NOT_READY = 801, 600
_STREAM_NON_BLOCKING, _DEFAULT_PRIORITY, _EVENT_DISABLE_TIMING = 1, 0, 2
_CAPTURE_MODE_RELAXED = 2


class DriverError(Exception):
    """The driver could not be loaded, or refused a call."""


class Driver(abc.ABC):
    """What CUDA and HIP have in common. Streams and events are kept for the life of the process."""

    _create_stream: str
    _exchange_capture_mode: str

    def __init__(self, library: str) -> None:
        try:
            self._library = ctypes.CDLL(library)
        except OSError as error:
            raise DriverError(str(error)) from error

    def _call(self, name: str, *arguments: object, allow: int = 0) -> bool:
        """Return whether the call succeeded, rather than giving the status `allow`."""
        if not hasattr(self._library, name):
            raise DriverError(f"the driver has no {name}")
        status: int = getattr(self._library, name)(*arguments)
        if status not in (0, allow):
            raise DriverError(f"{name} failed with status {status}")
        return status == 0

    @abc.abstractmethod
    def _on(self, device: int) -> contextlib.AbstractContextManager[None]:
        """Make the device current in this thread for a while."""

    def create_stream(self, device: int) -> int:
        """Return a new stream that has no implicit order with the default one."""
        stream = ctypes.c_void_p()
        with self._on(device):
            self._call(self._create_stream, ctypes.byref(stream), _STREAM_NON_BLOCKING, _DEFAULT_PRIORITY)
        return stream.value or 0

    @contextlib.contextmanager
    def relaxed(self) -> Iterator[None]:
        """Within it, this thread's queries and frees do not invalidate captures on other devices."""
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        self._call(self._exchange_capture_mode, ctypes.byref(mode))
        try:
            yield
        finally:
            self._call(self._exchange_capture_mode, ctypes.byref(mode))


class Cuda(Driver):
    _create_stream, _exchange_capture_mode = "cuStreamCreateWithPriority", "cuThreadExchangeStreamCaptureMode"

    def __init__(self) -> None:
        super().__init__("libcuda.so.1")
        self._contexts: dict[int, ctypes.c_void_p] = {}
        self._fences: dict[int, ctypes.c_void_p] = {}

    @contextlib.contextmanager
    def _on(self, device: int) -> Iterator[None]:
        if device not in self._contexts:
            handle, context = ctypes.c_int(), ctypes.c_void_p()
            self._call("cuDeviceGet", ctypes.byref(handle), device)
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
            self._contexts[device] = context
        self._call("cuCtxPushCurrent_v2", self._contexts[device])
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def record_fence(self, device: int) -> bool:
        """Mark the work of all the device's streams. Return `False` if the driver cannot, as before CUDA 12.5."""
        if not hasattr(self._library, "cuCtxRecordEvent"):
            return False
        with self._on(device):
            if device not in self._fences:
                event = ctypes.c_void_p()
                self._call("cuEventCreate", ctypes.byref(event), _EVENT_DISABLE_TIMING)
                self._fences[device] = event
            return self._call("cuCtxRecordEvent", self._contexts[device], self._fences[device], allow=_NOT_SUPPORTED)

    def has_passed_fence(self, device: int) -> bool:
        with self._on(device):
            return self._call("cuEventQuery", self._fences[device], allow=_NOT_READY)


class Hip(Driver):
    _create_stream, _exchange_capture_mode = "hipStreamCreateWithPriority", "hipThreadExchangeStreamCaptureMode"

    def _call(self, name: str, *arguments: object, allow: int = 0) -> bool:
        try:
            return super()._call(name, *arguments, allow=allow)
        except DriverError:
            # ROCm 7 keeps a thread's last error through later calls, and PyTorch would blame its next kernel launch.
            if take_last_error := getattr(self._library, "hipGetLastError", None):
                take_last_error()
            raise

    @contextlib.contextmanager
    def _on(self, device: int) -> Iterator[None]:
        before = ctypes.c_int()
        self._call("hipGetDevice", ctypes.byref(before))
        self._call("hipSetDevice", device)
        try:
            yield
        finally:
            self._call("hipSetDevice", before)


@functools.cache
def load() -> Driver:
    """The driver that PyTorch uses, once PyTorch has started it."""
    torch.cuda.init()
    if torch.version.hip:
        # A lookup covers a library's dependencies, so this finds the very copy of HIP that the wheel uses.
        return Hip(str(Path(torch.__file__).with_name("lib") / "libc10_hip.so"))
    return Cuda()


def has_fences() -> bool:
    """Whether the driver has an event over a whole device. Asking does not start it."""
    try:
        return not torch.version.hip and hasattr(ctypes.CDLL("libcuda.so.1"), "cuCtxRecordEvent")
    except OSError:
        return False


def devices_in_use() -> list[int]:
    """The devices on which this process has a context. Asking creates none."""
    if not torch.cuda.is_initialized():
        return []
    return [device for device in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(device)]
