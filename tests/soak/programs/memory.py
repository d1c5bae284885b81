"""How a soak's jobs and engines use their grant, through the stand-in CUDA driver."""

import os
import time

from cuda_program import Failed, MiB, check, cu, get, info, use

from soak.evidence import note

NO_MEMORY_STATUS = 3
GRANT = os.environ["GPUADMIT_GRANT_ID"]
GPUS = os.environ["GPUADMIT_DEVICES"].split(",")
BYTES = int(os.environ["GPUADMIT_BYTES"])
STEPS = 4


class Memory:
    """The grant's bytes on one of its GPUs. A failure is noted, and ends the process."""

    def __init__(self, name, place=0):
        self.name, self.place, self.blocks = name, place, []

    def take_step(self):
        """A quarter of the grant, so that the last step ends at its last byte."""
        began, free = time.time(), 0
        try:
            use(self.place)
            free = info()[0]
            self.blocks.append(get.MemAlloc_v2(BYTES // STEPS))
        except Failed as failure:
            # Neighbours come and go meanwhile, so it goes by the worse of two readings.
            free = free and min(free, info()[0])
            rest = BYTES - len(self.blocks) * BYTES // STEPS
            facts = {"began": began, "status": failure.args[0], "lacks": rest - free}
            note("allocation failed", name=self.name, grant=GRANT, gpu=GPUS[self.place], **facts)
            os._exit(NO_MEMORY_STATUS)

    def fill(self):
        while len(self.blocks) < STEPS:
            self.take_step()
        note("filled", name=self.name, grant=GRANT)

    def empty(self):
        use(self.place)
        while self.blocks:
            check(cu.MemFree_v2(self.blocks.pop()))

    def try_to_exceed(self):
        """By so little that the GPU itself would hardly ever refuse."""
        try:
            get.MemAlloc_v2(2 * MiB)
        except Failed:
            note("held to its grant", name=self.name)
        else:
            note("exceeded its grant", name=self.name, grant=GRANT)
