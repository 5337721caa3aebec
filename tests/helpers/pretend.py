"""Running on the pretend GPU, in a forked process."""

from tools import pretend_gpu

from . import launch


def install(then=None):
    """A `before` for `launch.script`. Returns the device's counters, which come back at the end."""
    pretend_gpu.install()
    if then:
        then()
    return pretend_gpu.USAGE


def _call(function, arguments):
    install()
    return function(*arguments)


def alone(function, *arguments):
    return launch.alone(_call, function, arguments)
