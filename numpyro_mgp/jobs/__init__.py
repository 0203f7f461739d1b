"""Where work runs, and what is kept of it: threads, devices, executors and checkpoints."""

from numpyro_mgp.jobs.job import Job, by_draw
from numpyro_mgp.jobs.tasks import Placement, Tasks

__all__ = ["Job", "Placement", "Tasks", "by_draw"]
