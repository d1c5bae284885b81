"""The part of torch.cuda that limit_torch() uses, over a list of GPUs.

Like CUDA, it reads CUDA_VISIBLE_DEVICES at its first call and never again. Like PyTorch, it does
not count is_available() as initialising.
"""

import contextlib
import os
import uuid
from types import SimpleNamespace


class Cuda:
    def __init__(self, totals):
        """`totals` maps each GPU's UUID to its bytes, in CUDA's own order."""
        self.totals = totals
        self.current = None
        self.caps = {}
        self._visible = None
        self._initialized = False

    def _gpus(self):
        if self._visible is None:
            named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(self.totals)).split(",")
            self._visible = [name for name in named if name in self.totals]
        return self._visible

    def is_available(self):
        return bool(self._gpus())

    def is_initialized(self):
        return self._initialized

    def init(self):
        assert self._gpus()
        self._initialized = True

    def device_count(self):
        assert self._initialized, "until then, PyTorch counts by the variable's latest value"
        return len(self._gpus())

    def get_device_properties(self, index):
        name = self._gpus()[index]
        return SimpleNamespace(uuid=uuid.UUID(name[4:]), total_memory=self.totals[name])

    def set_device(self, index):
        self.current = self._gpus()[index]

    def device(self, index):
        return contextlib.nullcontext(self._gpus()[index])

    def set_per_process_memory_fraction(self, fraction, device):
        assert isinstance(fraction, float)
        assert 0 <= fraction <= 1
        name = self._gpus()[device]
        self.caps[name] = int(fraction * self.totals[name])
