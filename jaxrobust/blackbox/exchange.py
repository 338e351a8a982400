"""The only way to the teacher. With a log, it sends only what has not been answered before."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxrobust.blackbox.answers import Answers, Reader
from jaxrobust.blackbox.log import Key, QueryLog
from jaxrobust.blackbox.teacher import call


def exchange(
    teacher: Callable[[np.ndarray], Any],
    reader: Reader,
    log: QueryLog | None,
    keys: Sequence[Key],
    x: np.ndarray,
    charge: Callable[[], None],
) -> tuple[np.ndarray, Answers]:
    """Returns the inputs that were answered, and the answers. `charge` comes just before the call.

    A logged input takes the place of the one proposed, so a run resumes even where a search rounds
    differently: on another machine, or in a later release.
    """
    if log is None:
        charge()
        return x, reader(call(teacher, x))
    x, rows = x.copy(), dict[int, Any]()
    for index, key in enumerate(keys):
        if (known := log.recall(key)) is not None:
            x[index], rows[index] = known
    new = [index for index in range(len(x)) if index not in rows]
    ids = log.add_queries([keys[index] for index in new], x[new])
    charge()
    fresh = call(teacher, x[new]) if new else []
    rows.update(zip(new, fresh, strict=True))
    answers = reader([rows[index] for index in range(len(x))])
    log.add_answers(dict(compress(zip(ids, fresh, strict=True), answers.usable[new])))
    return x, answers
