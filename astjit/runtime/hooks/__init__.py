"""What rewritten code knows as `rt`. With no recording under way, each hook does just what the syntax did."""

from astjit.runtime.hooks.concurrency import caught, polled, polling, protects, updates
from astjit.runtime.hooks.expressions import OPERATORS, chosen, formatted
from astjit.runtime.hooks.forks import fork, join, joined, left, parted
from astjit.runtime.hooks.frames import annotates, imported, imports, leave, local, reads, result, unconverted, writes
from astjit.runtime.hooks.loops import carried, collect, collected, collecting, counted, head, loop, rounds
from astjit.runtime.hooks.managers import context
from astjit.runtime.hooks.matching import Subject as subject
from astjit.runtime.hooks.matching import equal_to, instance_of, mapping_of, named, one_of, same_as, sequence_of
from astjit.runtime.hooks.patterns import each, mapping, shared, sharing, unpacked
from astjit.runtime.hooks.places import on, updating
from astjit.runtime.hooks.places import on as numpy
from astjit.runtime.hooks.places import view as __call__
from astjit.runtime.kinds import UNBOUND
from astjit.runtime.models.dispatch import callee as call
from astjit.runtime.models.dispatch import callee as call_numpy
from astjit.runtime.models.dispatch import truth
from astjit.runtime.models.iteration import as_key as key
from astjit.runtime.models.iteration import iterable, keys
from astjit.runtime.models.operators import Link as link
from astjit.runtime.models.operators import Tested as tested

globals().update(OPERATORS)
