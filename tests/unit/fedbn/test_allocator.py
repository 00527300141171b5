import platform
import subprocess
import sys

import pytest

PAGE_FAULT_RATIO_SCRIPT = """
import resource, numpy as np
from fedbn.allocator import raise_mmap_threshold
def count_page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        [np.ones(1 << 20, np.uint8) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
baseline = count_page_faults()
raise_mmap_threshold()
print(count_page_faults() / baseline)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="M_MMAP_THRESHOLD is specific to glibc")
def test_raise_mmap_threshold_reduces_page_faults():
    assert float(subprocess.check_output([sys.executable, "-c", PAGE_FAULT_RATIO_SCRIPT])) < 0.2
