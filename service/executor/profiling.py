"""The profile of one call: the time of each kernel, with the source lines that it came from."""

import weakref

from compiler import pipeline
from compiler.plan import Form, Plan
from kernelmill.profiles import KernelTime, Profile, Source
from service.devices.base import Executable, KernelTimes
from service.system.deadline import Deadline
from service.system.planning import planning

# Finding kernels' sources takes as long as planning, and they hold for all the plans of a form.
_sources = weakref.WeakKeyDictionary[Form, dict[str, tuple[Source, ...]]]()


class Profiler:
    def __init__(self) -> None:
        # A program that is cut may go through several plans before its sizes are all known.
        self._times: dict[Plan, KernelTimes] = {}

    def timed(self, executable: Executable, plan: Plan) -> Executable:
        """The executable of a plan or of one of its parts, with its times noted under that plan."""
        return executable.timed(self._times.setdefault(plan, KernelTimes()))

    def profile(self, deadline: Deadline) -> Profile:
        profile = Profile()
        for plan, times in self._times.items():
            if (sources := _sources.get(plan.form)) is None:
                with planning(deadline):
                    places = pipeline.sources(plan)
                sources = {entry: tuple(Source(*x) for x in own) for entry, own in places.items()}
                _sources[plan.form] = sources
            profile.add(
                KernelTime(entry, calls, times.ms[entry], sources.get(entry, ()))
                for entry, calls in times.calls.items()
            )
        return profile
