"""Winners as NumPy functions in a package, which compile their C at the first call."""

from autoresearch.packages.flavour import Flavour


class CFlavour(Flavour):
    rig = "autoresearch.backends.cpu_c.runtime"
    framework = "numpy"
