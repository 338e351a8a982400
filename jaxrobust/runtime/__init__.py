"""The host side: checks, tasks, batches, devices and the files of a run."""

from jaxrobust.runtime.batching import map_batches, progress_bar
from jaxrobust.runtime.checks import chance_hint, check_model
from jaxrobust.runtime.eight_bits import round_to_8_bits
from jaxrobust.runtime.evaluate import accuracy, predict, run_attack
from jaxrobust.runtime.files import PathLike, write_atomically
from jaxrobust.runtime.tasks import Batch, Task, placed_model
