import atexit
import gc
import sys

# A launched rank lives for seconds, and would spend a third of them searching torch's objects.
if sys.argv[:1] == ["-m"]:
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
